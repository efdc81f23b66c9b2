"""The fit protocol: keeps the workers together through one `fit` or `evaluate`.

A front end calls these methods in the order in which they stand here.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from kps.checkpoint.backup import Backup, Resumption
from kps.elastic.preemption import UNSAVED, Preemption, Wish
from kps.elastic.recovery import Recovery
from kps.engine.library import Absence
from kps.local import host
from kps.local.rounds import Rounds, rounds_of
from kps.replica import sync
from kps.replica.interface import Callbacks, CallbackStates, Logs, Loop, Phase, Replica
from kps.runtime import encoding, session
from kps.runtime.replay import ReplayLog
from kps.training import boundaries, summary
from kps.training.boundaries import Plan, Trained

T = TypeVar("T")
Merge = Callable[[int], Logs | None]  # Merges the metrics of so many batches of this worker's.

_BEFORE, _AFTER = -1, sys.maxsize  # In place of an epoch.


@encoding.message
class _EpochOver(NamedTuple):
    stop: bool
    is_last: bool
    callbacks: CallbackStates


@encoding.message
class _FitOver(NamedTuple):
    totals: summary.Totals
    wish: Wish


def present_root(root: int) -> int:
    """The script's choice holds until the workers change."""
    generation = session.current().generation
    return root if not generation or generation.number == 1 else 0


class FitProtocol:
    """
    Attributes:
        started: Whether the workers have passed their first boundary.
        in_epoch: Whether this worker is between `start_epoch` and `finish_training`.
        has_trained: Whether this worker has run a batch of the latest epoch.
    """

    def __init__(
        self, replica: Replica, callbacks: Callbacks, loop: Loop, root: int, backup: Backup | None
    ) -> None:
        self._replica, self._callbacks, self._loop = replica, callbacks, loop
        self._job, self._root, self._backup = session.current(), root, backup
        self._log = log if isinstance(log := self._job.replay, ReplayLog) else None
        self.started = self.in_epoch = self.has_trained = False
        self._epoch = self._batches = self._exchanges = self._cancelled = 0
        self._saves: set[tuple[int, int]] = set()
        self._hands_over_from: int | None = None  # The first batch that some worker may lack.
        self._summary = summary.Summary()
        self._rounds: Rounds | None = None
        # These are for a fit that may be cut short or joined late.
        self._preemption: Preemption | None = None
        self._recovery: Recovery | None = None
        self._first_step: int | None = 0  # Of the next epoch. None if its steps are over.
        self._first_metrics: list[Any] = []
        self._resumed_logs: Logs | None = None  # Until a batch follows a mid-epoch checkpoint.
        # These are for a checkpoint in mid-epoch.
        self._logs: Logs | None = None
        self._is_settled = self._owes_a_save = False

    @property
    def may_resume(self) -> bool:
        """If so, the front end calls `resume`, `skipped_batches` and `begin_step`."""
        return bool(self._backup or self._log)

    def resume(self, fit: CodeType) -> int | None:
        """The epoch to begin with, if not the script's. SIGTERM waits while that function runs."""
        log, backup = self._log, self._backup
        self._preemption = Preemption(fit, saves=backup is not None)
        if backup:
            backup.begin()
        if log:
            parts = self._replica, self._callbacks, self._loop
            self._recovery = Recovery(log, *parts, self._preemption, self._count_afresh)
            self._recovery.batches = lambda: self._batches if self.in_epoch else 0
            log.enter(self._recovery)

        def restore() -> Resumption | None:
            found = backup.restore(self._loop.length) if backup else None
            if found and self._recovery:
                self._recovery.started = True
            return found

        epoch = None
        if found := self._together(Phase.EPOCH_START, restore, epoch=_BEFORE):
            epoch, self._first_step = found.epoch, found.step
            self._first_metrics = found.metrics if self._job.rank == 0 else []
            self._resumed_logs = self._logs = (
                (found.logs or {}) if found.metrics or found.logs else None
            )
        if log and (known := log.known)[:2] > (log.at.point, _BEFORE):
            epoch = known.epoch if known.point == log.at.point else _AFTER
            step = self._recovery.first_step if self._recovery else 0
            self._first_step = max(known.step, step) if known.phase <= Phase.STEP else None
        return epoch

    def begin_epoch(self, epoch: int) -> None:
        """Before the callbacks' turn."""
        self._epoch = epoch
        self._move(Phase.EPOCH_BEGIN)

    def start_epoch(self, identities: Callable[[], tuple[list[str], ...]]) -> None:
        """After the callbacks' turn. `identities` gives `Plan.data`."""
        replica, recovery = self._replica, self._recovery
        rounds = self._rounds = rounds_of(replica)

        def agree() -> list[Plan]:
            if recovery and recovery.started:
                recovery.admit_and_dismiss()
            own = Plan(self._loop.length, self._callbacks.batch_saves())
            own = own._replace(outset=rounds.outset() if rounds else None)
            if not self.started:
                own = own._replace(seeds=sync.seed_values(replica), data=identities())
            plans = boundaries.start_epoch(replica, present_root(self._root), own)
            if rounds:
                rounds.start(dict(enumerate(plan.outset for plan in plans if plan.outset)))
            if recovery:
                recovery.started = True
            return plans

        plans = self._together(Phase.EPOCH_START, agree) or []
        self._saves = {save for plan in plans for save in plan.saves}
        # An elastic job cuts its shards after this boundary, so any batch may be the last.
        lengths = {plan.length for plan in plans} | ({None} if self._log else set())
        ends_apart = not self._job.alone and (None in lengths or len(lengths) > 1)
        hands_over = ends_apart and replica.accumulated_batches()
        self._hands_over_from = min(length or 0 for length in lengths) if hands_over else None
        self.started = self.in_epoch = True
        self._batches, self.has_trained = 0, False
        self._count_afresh()

    def skipped_batches(self) -> int | None:
        """How many of this epoch's were done before this process began. None if all were."""
        metrics = zip(self._replica.metric_state(), self._first_metrics, strict=False)
        sync.restore(list(metrics))
        self._count_afresh()
        self.has_trained = bool(self._first_metrics)
        first, self._first_step, self._first_metrics = self._first_step, 0, []
        self._batches = (first or 0) - (first or 0) % self._loop.steps_per_call
        return first

    def begin_step(self) -> None:
        """Before the callbacks' turn."""
        self._move(Phase.STEP, self._batches)
        if self._backup:
            self._backup.check()

    def step(self, batches: Iterator[Any]) -> Logs | None:
        """As `Loop.run`."""
        job, loop, preemption = self._job, self._loop, self._preemption
        loop.mark_logs(self._batches)
        if self._recovery or self._hands_over_from is not None or self._rounds:
            logs, made = self._one_at_a_time(batches)
        else:
            logs, made = loop.run(batches), loop.steps_per_call
        self._summary.run(made)
        self._is_settled = False
        if logs is not None:
            self.has_trained, self._logs, self._resumed_logs = True, logs, None
        counters = job.counters()
        if counters.cancelled > self._cancelled:  # Another worker has stopped.
            self._replica.stop = True
            return logs
        self._batches += made
        if preemption and (preemption.halting if self._log else preemption.wish().leaves):
            self._replica.stop = True
            return logs
        loop.confirm(has_exchanged=counters.exchanges != self._exchanges)
        # Versions of Keras count calls of several steps differently, so any of those may save.
        several = loop.steps_per_call > 1
        if any(several or (seen + self._batches) % every == 0 for every, seen in self._saves):
            self._replica.finish_update()
            if self._rounds:
                self._rounds.show_shared()
            # A worker whose data ended inside this call is behind, and must not exchange.
            elif not several or self._batches <= (loop.length or 0):
                self._together(Phase.STEP, self._settle, self._batches - 1)
        return logs

    def save(self) -> bool:
        """Makes a checkpoint after the batch that has just ended, or returns False if it must wait.

        It waits while other workers hold accumulated gradients that rank 0 has not been given.
        """
        assert self._backup
        is_whole = self._is_settled or self._job.alone or self._rounds is not None
        self._owes_a_save = not is_whole and any(self._replica.accumulated_batches())
        if self._owes_a_save:
            return False
        if self._rounds:
            self._rounds.show_shared()
        self._backup.save(self._epoch, self._batches, self._loop.length, self._logs)
        return True

    def logs_before_resuming(self) -> Logs | None:
        """Returns the checkpoint's logs if this worker had no batch left in the resumed epoch."""
        logs, self._resumed_logs = self._resumed_logs, None
        return logs

    def finish_training(self, merge: Merge) -> Logs | None:
        """After this worker's last batch of the epoch."""

        def finish() -> tuple[list[Trained], Logs | None]:
            if self._rounds:
                self._rounds.settle(stops=self._replica.stop and not self._job.is_junior)
                own = sync.without(sync.private(self._replica), self._replica.accumulators())
                host.align(own, self._replica.updates())
                self._summary.pause()
            counters = self._job.counters()
            was_stopped = counters.cancelled > self._cancelled
            reports = boundaries.finish_training(
                self._replica,
                self._batches,
                counters.exchanges - self._exchanges,
                was_stopped=was_stopped,
                hands_over=self._hands_over_from is not None,
                wish=self._wish(),
            )
            if was_stopped:  # An overlapped step learns of that only in the next one.
                in_step = all(each.in_step for each in self._replica.strategies())
                stops = (theirs.batches for theirs in reports.values() if theirs.stop and in_step)
                self._batches = min(self._batches, max(stops, default=self._batches))
                self._loop.undo_logs(self._batches)
            return list(reports.values()), merge(self._batches)

        self._replica.finish_update()
        if not self._rounds:
            self._summary.pause()
        reports, logs = self._together(Phase.TRAINED, finish) or ([], None)
        self.in_epoch, self._logs = False, logs or self._logs
        if self._rounds:
            self._rounds.is_running = False
            self._summary.add_late_steps(self._rounds.late_steps)
            self._rounds.late_steps = 0
        self._replica.stop = any(theirs.stop for theirs in reports)
        _, batches = max(((r.progress, r.batches) for r in reports), default=((), 0))
        self._halt_if_agreed([theirs.wish for theirs in reports], self._epoch, batches)
        return logs

    def start_evaluation(self) -> None:
        """Only outside `fit`."""
        root, phase = self._root, Phase.EVALUATE
        self._together(
            phase, lambda: boundaries.agree(self._replica, phase, present_root(root), None)
        )
        self.started = True

    def finish_evaluation(self, phase: Phase, merge: Callable[[], Logs | None]) -> Logs | None:
        def finish() -> Logs | None:
            boundaries.barrier(phase, None, Absence.GO_ON)
            return merge()

        return self._together(phase, finish)

    def share_logs(self, own: Logs) -> Logs:
        """Before the callbacks' turn. For each name, the value of the first worker that has one."""
        if self._backup and (self._backup.each_epoch or self._owes_a_save):
            self._backup.file.before_epoch_callbacks()
        phase = Phase.EPOCH_END
        with self._summary.timing_a_barrier():
            reports = self._together(phase, lambda: boundaries.barrier(phase, own, Absence.GO_ON))
        return {k: v for theirs in reversed((reports or {}).values()) for k, v in theirs.items()}

    def end_epoch(self, is_last: bool) -> None:
        """After the callbacks' turn."""
        job, replica = self._job, self._replica

        def decide() -> tuple[bool, CallbackStates]:
            states = self._callbacks.states() if self._log and job.rank == 0 else {}
            own = _EpochOver(replica.stop and not job.is_junior, is_last, states)
            reports = boundaries.barrier(Phase.EPOCH_OVER, own)
            stop = any(r.stop or (r.is_last and not is_last) for r in reports.values())
            return stop, reports[0].callbacks

        with self._summary.timing_a_barrier():
            replica.stop, states = self._together(Phase.EPOCH_OVER, decide) or (False, {})
        if self._log:
            self._callbacks.set_states(states, idle_only=not job.is_junior)
            self._callbacks.end_epoch(self._epoch)
        if self._backup and (self._backup.each_epoch or self._owes_a_save):
            self._backup.save(self._epoch + 1, 0, None)

    def begin_end(self) -> None:
        """Before the callbacks' turn."""
        self.begin_epoch(_AFTER)

    def end(self, epochs: int) -> None:
        """After the callbacks' turn."""

        def agree() -> dict[int, _FitOver]:
            own = _FitOver(self._summary.totals(), self._wish())
            return boundaries.agree(self._replica, Phase.FIT_END, present_root(self._root), own)

        if self._backup:  # Before any worker empties the directory.
            self._backup.conclude()
        reports = self._together(Phase.FIT_END, agree) or {}
        summary.log(
            {rank: each.totals for rank, each in reports.items()}, self._replica.strategies()
        )
        self._halt_if_agreed([theirs.wish for theirs in reports.values()], epochs, 0)
        for strategy in self._replica.strategies():
            strategy.attend(False)
        for part in (self._backup, self._recovery, self._preemption):
            if part:
                part.end()

    def _move(self, phase: Phase, step: int = 0, epoch: int | None = None) -> None:
        if self._recovery and self._log:
            epoch = self._epoch if epoch is None else epoch
            self._log.move(epoch, int(phase), step, lasting=phase != Phase.STEP)

    def _together(
        self, phase: Phase, action: Callable[[], T], step: int = 0, epoch: int | None = None
    ) -> T | None:
        """Returns None where the others did this without us, and the result is gone."""
        if not self._log:
            return action()
        self._move(phase, step, epoch)
        return self._log.run(phase.name, action, otherwise=lambda: None)

    def _count_afresh(self) -> None:
        counters = self._job.counters()
        self._exchanges, self._cancelled = counters.exchanges, counters.cancelled
        self._loop.restart_logs()

    def _settle(self) -> None:
        """Lets rank 0 save what all workers have gathered so far."""
        boundaries.settle(self._replica, self._batches)
        if self._backup and not self._backup.each_epoch:
            self._logs = self._loop.collect_metrics(self._batches, self._logs)
        self._is_settled = True

    def _one_at_a_time(self, batches: Iterator[Any]) -> tuple[Logs | None, int]:
        """So that a failure costs no batch, and a worker may end between any two."""
        logs, made, rounds = None, None, self._rounds

        def run(batch: Any, number: int) -> bool:
            nonlocal logs
            if self._recovery and self._preemption:
                self._recovery.admit_and_dismiss()
                if self._preemption.halting:
                    return False
            if self._hands_over_from is not None and number >= self._hands_over_from:
                boundaries.hand_over(self._replica, goes_on=True)
            if rounds and rounds.advance():
                self._replica.stop = True
            logs = self._loop.run_one(batch)
            if rounds:
                rounds.count_steps(1)
            return True

        for i, batch in enumerate(self._loop.take(batches)):
            made, number = i, self._batches + i
            action, log = functools.partial(run, batch, number), self._log
            # In local mode each worker is at a step of its own, so a step has no position.
            ran = (
                log.run_alone(action, True)
                if log and rounds
                else self._together(Phase.STEP, action, number)
            )
            if ran is False:
                break
            made += 1
        if made is None:
            raise StopIteration
        return logs, made

    def _wish(self) -> Wish:
        return self._preemption.wish() if self._preemption else Wish()

    def _halt_if_agreed(self, wishes: list[Wish], epoch: int, step: int) -> None:
        def save(backup: Backup) -> str:
            backup.save(epoch, step, self._loop.length, self._logs)
            return backup.finish_saving(UNSAVED)

        if preemption := self._preemption:
            if wishes:
                preemption.decide(wishes)
            if preemption.halting and self._backup:
                preemption.halt(functools.partial(save, self._backup))
