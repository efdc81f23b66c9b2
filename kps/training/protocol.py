"""The fit protocol: what the workers settle with each other at each point of one `fit`.

`kps.training.loop` calls these methods in the order in which they stand here.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from kps.checkpoint.backup import Backup, Resumption
from kps.elastic.preemption import UNSAVED, Preemption, ShutdownRequest
from kps.elastic.recovery import Recovery
from kps.engine.library import Absence
from kps.owners.moving import StateLostError
from kps.replica import sync
from kps.replica.interface import Callbacks, CallbackStates, Logs, Phase, Replica, Trainer
from kps.replica.mode import Mode
from kps.replica.state import Kind, spread_shards, state_of
from kps.runtime import encoding, session
from kps.runtime.replay import ReplayLog
from kps.training import abandoning, boundaries, exceptions, summary
from kps.training.boundaries import Plan, Trained
from kps.training.owning import Owners, Turn

T = TypeVar("T")

_BEFORE, _AFTER = -1, sys.maxsize  # In place of an epoch.
_AGAIN = "again"  # In place of an exception: the workers have begun the fit anew.


class _ShardsMoved(Exception):
    """Takes a worker out of something that they do together, and leaves that undone."""


@encoding.message
class _EpochOver(NamedTuple):
    stop: bool
    is_last: bool
    callbacks: CallbackStates


@encoding.message
class _FitOver(NamedTuple):
    totals: summary.Totals
    shutdown: ShutdownRequest


def present_root(root: int) -> int:
    """Returns the root that the script has chosen, or rank 0 once the workers have changed."""
    generation = session.current().generation
    return root if not generation or generation.number == 1 else 0


def outside_fit(phase: Phase, action: Callable[[], T]) -> T | None:
    """Does what `FitProtocol.together` does, for an `evaluate` that the script has called."""
    if isinstance(log := session.current().replay, ReplayLog):
        return log.run(phase.name, action, otherwise=lambda: None)
    return action()


class FitProtocol:
    """Keeps the workers together through uneven data, stops, checkpoints and losses."""

    def __init__(
        self,
        replica: Replica,
        callbacks: Callbacks,
        trainer: Trainer,
        root: int,
        backup: Backup | None,
    ) -> None:
        self.replica, self._callbacks, self._trainer = replica, callbacks, trainer
        self._job, self._root, self._backup = session.current(), root, backup
        self._log = log if isinstance(log := self._job.replay, ReplayLog) else None
        self._job.end_abandoned_fit()
        self._shards, self._order = trainer.shards, trainer.deal or trainer.shards
        self._state, self._mode = state_of(replica, callbacks, self._order), Mode()
        self._owners = Owners(self._state, deals=bool(trainer.deal))
        self._is_sharded = self._may_have_saved = False
        self._is_open = False  # From `resume` until the workers have ended the fit together.
        self._has_started = False  # Whether the workers have passed their first boundary.
        self._in_epoch = False  # From `start_epoch` to `finish_training`.
        self._epoch = self._batches = self._exchanges = self._cancelled = 0
        self._saves: set[tuple[int, int]] = set()
        self._may_miscount = False  # After a resume or a take-over, a callback has missed batches.
        self._hands_over_from: int | None = None  # The first batch that some worker may lack.
        self._summary = summary.Summary()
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
    def batches(self) -> int:
        """How many steps of the epoch are over."""
        return self._batches

    def resume(self) -> int | None:
        """Returns the epoch to begin with, if not the script's. SIGTERM waits from here on."""
        self._is_open = True
        if not (self._backup or self._log):
            return None
        log, backup, deal = self._log, self._backup, self._trainer.deal
        self._preemption = Preemption(saves=backup is not None)
        if backup:
            backup.begin(self._order)
        if log:
            self._recovery = Recovery(
                log,
                self._state,
                self._preemption,
                deals=bool(deal),
                shards=self._shards,
                batches=lambda: self._batches if self._in_epoch else 0,
                on_regroup=self._count_afresh,
                on_resume=self._rejoin,
            )
            log.enter(self._recovery)

        def restore() -> Resumption | None:
            found = backup.restore(self._trainer.length) if backup else None
            if any(each.is_lost for each in self.replica.sharded().values()):
                raise StateLostError(is_final=True)
            if found and self._recovery:
                self._recovery.started = True
            return found

        epoch = None
        if found := self.together(Phase.EPOCH_START, restore, epoch=_BEFORE):
            epoch, self._first_step = found.epoch, found.step
            self._first_metrics = found.metrics if self._job.rank == 0 or deal else []
            if self._order:
                self._order.resume(found.order or {}, is_mid_epoch=found.step > 0)
            if (rank := 0 if deal else self._job.rank) < len(found.seeds):
                self._state.load({"seeds": found.seeds[rank]})
            self._resumed_logs = self._logs = (
                (found.logs or {}) if found.metrics or found.logs else None
            )
        if log and (known := log.known)[:2] > (log.at.point, _BEFORE):
            epoch = known.epoch if known.point == log.at.point else _AFTER
            step = self._recovery.first_step if self._recovery else 0
            self._first_step = max(known.step, step) if known.phase <= Phase.STEP else None
        return epoch

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._move(Phase.EPOCH_BEGIN)

    def start_epoch(self) -> int | None:
        """Gives all workers the same state, after the callbacks may have changed it.

        Returns:
            How many of the epoch's batches were done before this process began. None if all were.
        """
        replica, recovery, deal = self.replica, self._recovery, self._trainer.deal
        data = () if self._has_started else self._trainer.build()
        self._mode, self._is_sharded = replica.mode(), bool(replica.sharded())

        def agree() -> list[Plan]:
            if recovery and recovery.started:
                recovery.admit_and_dismiss()
            if self._shards:
                self._shards.start_epoch(self._epoch)
            own = Plan(self._trainer.length, self._callbacks.batch_saves())
            if not self._has_started and not deal:
                own = own._replace(seeds=sync.seed_values(replica), data=data)
            plans = boundaries.start_epoch(self._state, present_root(self._root), own)
            spread_shards(replica)
            if deal:
                self._state.only("seeds").sync_from(0)
            self._mode.start()
            if recovery:
                recovery.started = True
            return plans

        plans = self.together(Phase.EPOCH_START, agree) or []
        self._saves = {save for plan in plans for save in plan.saves}
        # After a loss a worker may hold other shards, so any batch may be the last.
        lengths = {plan.length for plan in plans} | ({None} if self._log else set())
        ends_apart = not self._job.alone and (None in lengths or len(lengths) > 1)
        hands_over = ends_apart and replica.accumulated_batches()
        shortest = min((length or 0 for length in lengths), default=0)
        self._hands_over_from = shortest if hands_over else None
        stands_in = self._is_sharded and ends_apart and not deal
        self._owners.uneven_from, self._owners.have_ended = shortest if stands_in else None, False
        self._has_started = self._in_epoch = True
        if self._first_metrics:
            self._state.load({"metrics": self._first_metrics})
        self._count_afresh()
        first, self._first_step, self._first_metrics = self._first_step, 0, []
        self._batches = first or 0
        return first

    def begin_step(self) -> None:
        self._move(Phase.STEP, self._batches)
        if self._backup:
            self._backup.check()

    def step(self, batches: Iterator[Any]) -> Logs | None:
        """Makes the steps of one call, as `Trainer.run` does.

        Returns:
            None if a batch that needs all workers was given up, because another has stopped.
            Or if this worker has no batch after all, because the workers have changed.
        """
        self._trainer.refresh()
        try:
            logs = self._step(batches)
        except _ShardsMoved:
            return None
        is_cancelled = self._job.counters().cancelled > self._cancelled
        if is_cancelled and (self._trainer.deal or self._is_sharded):
            return None
        if logs is None and self._owners.have_ended:
            return None
        return self._trainer.results() if logs is None else logs

    def stops(self) -> bool:
        """Returns whether this worker ends the epoch here."""
        if self._may_have_saved:
            self.together(Phase.STEP, self._job.attend, self._batches - 1)
        # A newcomer has no say, and the others cannot make a dealt step without it.
        if self._trainer.deal and self._job.is_junior:
            self.replica.stop = False
        return self.replica.stop

    def _step(self, batches: Iterator[Any]) -> Logs | None:
        job, trainer, preemption = self._job, self._trainer, self._preemption
        trainer.mark_logs(self._batches)
        may_end_apart = self._hands_over_from is not None or self._mode.has_own_pace
        may_end_apart |= self._owners.uneven_from is not None
        self._may_have_saved = False
        if self._recovery or may_end_apart or self._order:
            logs, made = self._one_at_a_time(batches)
        else:
            logs, made = trainer.run(batches), trainer.steps_per_call
        self._summary.run(made)
        if self._may_miscount and trainer.steps_per_call == 1:
            self._callbacks.keep_to(self._saves, self._batches)
            self._may_miscount = False
        self._is_settled = False
        if logs is not None:
            self._logs, self._resumed_logs = logs, None
        counters = job.counters()
        if counters.cancelled > self._cancelled:  # Another worker has stopped.
            self._batches += made if trainer.deal else 0
            self.replica.stop = True
            return logs
        self._batches += made
        # Versions of Keras count calls of several steps differently, so any of those may save.
        several = trainer.steps_per_call > 1
        saves = any(several or (seen + self._batches) % every == 0 for every, seen in self._saves)
        # A worker whose data has ended inside this call answers at the next meeting of the owners.
        is_whole = made == trainer.steps_per_call or not self._owners.meet_before(self._batches)
        if self._owners.have_ended:
            return logs
        self._may_have_saved = saves and is_whole and self._is_sharded
        if preemption and (preemption.halting if self._log else preemption.request().leaves):
            self.replica.stop = True
            return logs
        trainer.confirm(has_exchanged=counters.exchanges != self._exchanges)
        if saves:
            self.replica.finish_update()
            self._mode.show_shared()
            # A worker whose data ended inside this call is behind, and must not exchange.
            is_level = not several or self._batches <= (trainer.length or 0)
            if self._shards:
                is_level = self._batches % trainer.steps_per_call == 0
            if is_level and not self._mode.has_own_pace:
                self.together(Phase.STEP, self._settle, self._batches - 1)
        return logs

    def save(self) -> bool:
        """Makes a checkpoint after the batch that has just ended, or returns False if it must wait.

        It waits while other workers hold gradients or updates that rank 0 has not been given.
        """
        assert self._backup
        is_whole = self._is_settled or self._job.alone
        self._owes_a_save = not is_whole and (
            self._mode.servers_hold_weights or any(self.replica.accumulated_batches())
        )
        if self._owes_a_save:
            return False
        self._mode.show_shared()
        self._backup.save(self._epoch, self._batches, self._trainer.length, self._logs)
        return True

    def finish_training(self, last_logs: Logs) -> Logs | None:
        """Waits for the other workers' last batches, and returns the epoch's training logs.

        Returns:
            None if this worker may have more batches, because the workers have changed.
        """
        shards = self._shards
        if self._resumed_logs is not None:  # This worker had no batch left after the checkpoint.
            last_logs = self._resumed_logs or self._trainer.results()

        def finish() -> tuple[list[Trained], Logs | None]:
            if shards and shards.is_stale and not self.replica.stop:
                raise _ShardsMoved
            if self._owners.have_ended:
                self._job.attend()
            self._settle_mode(stops=self.replica.stop and not self._job.is_junior)
            self._summary.pause()
            counters = self._job.counters()
            was_stopped = counters.cancelled > self._cancelled
            reports = boundaries.finish_training(
                self._state,
                self._batches,
                0 if self._trainer.deal or stood_in else counters.exchanges - self._exchanges,
                was_stopped=was_stopped,
                hands_over=self._hands_over_from is not None,
                shutdown=self._shutdown_request(),
            )
            if self._backup and any(any(theirs.shutdown) for theirs in reports.values()):
                if self._trainer.deal:  # The others' callbacks have begun one more step.
                    first = max(reports, key=lambda rank: (reports[rank].stop, -rank))
                    self._state.only("callbacks").sync_from(first)
                self._collect(is_mid_epoch=False)
            if was_stopped:  # An overlapped step learns of that only in the next one.
                in_step = self._mode.in_step
                stops = (theirs.batches for theirs in reports.values() if theirs.stop and in_step)
                self._batches = min(self._batches, max(stops, default=self._batches))
                self._trainer.undo_logs(self._batches)
            return list(reports.values()), self._trainer.merged_results(last_logs, self._batches)

        self.replica.finish_update()
        if (stood_in := self._stand_in()) is None:
            return None
        try:
            reports, logs = self.together(Phase.TRAINED, finish) or ([], None)
        except _ShardsMoved:
            assert self._log
            self._log.repeat()  # A newcomer will look for this boundary's result at its first call.
            if (known := self._log.known)[1:3] == (self._epoch, Phase.STEP):
                self._batches = known.step + 1
            return None
        self._in_epoch, self._logs, self._resumed_logs = False, logs or self._logs, None
        if shards:
            shards.end_epoch()
        self._summary.pause()
        self._summary.add_late_steps(self._mode.end_epoch())
        self.replica.stop = any(theirs.stop for theirs in reports)
        _, batches = max(((r.progress, r.batches) for r in reports), default=((), 0))
        self._halt_if_agreed([theirs.shutdown for theirs in reports], self._epoch, batches)
        return logs or self._trainer.results(last_logs)

    def share_logs(self, logs: Logs) -> Logs:
        """Adds any values that this worker lacks, as a newcomer does, from another's logs."""
        numbers = self._trainer.numbers_in(logs)
        own = {k: v for k, v in numbers.items() if k.startswith("val_")}
        if self._backup and (self._backup.each_epoch or self._owes_a_save):
            self._backup.file.before_epoch_callbacks()
        phase = Phase.EPOCH_END
        with self._summary.timing_a_barrier():
            reports = self.together(phase, lambda: boundaries.barrier(phase, own, Absence.GO_ON))
        shared = {k: v for theirs in reversed((reports or {}).values()) for k, v in theirs.items()}
        return logs | {k: v for k, v in shared.items() if k not in own}

    def end_epoch(self, is_last: bool) -> None:
        """Decides together whether training goes on, after the callbacks have had their say."""
        job, replica, backup = self._job, self.replica, self._backup
        shares = self._log or self._trainer.deal

        def decide() -> tuple[bool, CallbackStates]:
            states = self._callbacks.states() if shares and job.rank == 0 else {}
            own = _EpochOver(replica.stop and not job.is_junior, is_last, states)
            reports = boundaries.barrier(Phase.EPOCH_OVER, own)
            stop = any(r.stop or (r.is_last and not is_last) for r in reports.values())
            if backup:
                backup.collect_seeds()
            return stop, reports[0].callbacks

        with self._summary.timing_a_barrier():
            replica.stop, states = self.together(Phase.EPOCH_OVER, decide) or (False, {})
        if shares:
            self._callbacks.set_states(states, idle_only=not job.is_junior)
            self._callbacks.end_epoch(self._epoch)
        if backup and (backup.each_epoch or self._owes_a_save):
            backup.save(self._epoch + 1, 0, None)
        if backup and self._is_sharded:
            self.together(Phase.EPOCH_OVER, job.attend)

    def finalize_weights(self) -> None:
        if self.replica.sharded():  # Then the workers do that together.
            self.together(Phase.FIT_END, self._trainer.finalize_weights)
        else:
            self._trainer.finalize_weights()

    def begin_end(self) -> None:
        self.begin_epoch(_AFTER)

    def end(self, epochs: int) -> None:
        """Gives all workers the same final state, after the callbacks may have changed it."""

        def agree() -> dict[int, _FitOver]:
            own = _FitOver(self._summary.totals(), self._shutdown_request())
            return boundaries.agree(self._state, Phase.FIT_END, present_root(self._root), own)

        if self._backup:  # Before any worker empties the directory.
            self._backup.conclude()
        reports = self.together(Phase.FIT_END, agree) or {}
        self._is_open = False
        summary.log(
            {rank: each.totals for rank, each in reports.items()}, self.replica.strategies()
        )
        self._halt_if_agreed([theirs.shutdown for theirs in reports.values()], epochs, 0)
        is_unfinished = self._log and (outcome := self._log.outcome()) and outcome[0][0]
        if self._backup:
            self._backup.end(keeps=bool(is_unfinished))
        raised = self._recovery.end() if self._recovery else None
        if self._preemption:
            self._preemption.end()
        if raised == _AGAIN:
            raise StateLostError
        if raised:  # This is a newcomer, and the others' scripts have caught that.
            raise exceptions.relayed(raised)

    def abandon(self, error: Exception) -> None:
        """Completes the model after an exception, and prepares for a script that catches it."""
        job, recovery = self._job, self._recovery
        if isinstance(error, StateLostError) and recovery and self._is_open:
            recovery.end(_AGAIN)
        if (
            job.alone
            or job.failure_raised
            or not self._is_open
            or isinstance(error, StateLostError)
        ):
            return
        with contextlib.suppress(Exception):  # The script is to see its own error, and no other.
            if self._in_epoch and not isinstance(error, exceptions.Relayed):
                self.replica.finish_update()
                self._settle_mode(stops=True)
            self._mode.end_epoch()
            raised, saved, action = abandoning.in_training(self._state, error)

            def end() -> None:
                self.together(Phase.ABANDONED, action, epoch=_AFTER)
                if recovery:
                    recovery.end(raised, saved)

            job.abandoned_fit = end

    def close(self) -> None:
        """Called last, also when an exception has ended the fit."""
        for strategy in self.replica.strategies():
            strategy.attend(False)
        if self._preemption:
            self._preemption.close()

    def _move(self, phase: Phase, step: int = 0, epoch: int | None = None) -> None:
        if self._recovery and self._log:
            epoch = self._epoch if epoch is None else epoch
            self._log.move(epoch, int(phase), step, lasting=phase != Phase.STEP)

    def together(
        self, phase: Phase, action: Callable[[], T], step: int = 0, epoch: int | None = None
    ) -> T | None:
        """Runs `action` on all workers. Returns None if the others did so without this one."""
        if not self._log:
            return action()
        self._move(phase, step, epoch)
        return self._log.run(phase.name, action, otherwise=lambda: None)

    def _count_afresh(self) -> None:
        counters = self._job.counters()
        self._exchanges, self._cancelled = counters.exchanges, counters.cancelled
        self._trainer.restart_logs()
        self._may_miscount = True

    def _rejoin(self) -> None:
        self._trainer.rejoin()
        self._callbacks.take_over()

    def _settle_mode(self, stops: bool) -> None:
        per_host = self._state.only(Kind.PER_HOST).variables()
        self._mode.settle(stops, per_host, self.replica.updates())

    def _settle(self) -> None:
        """Lets rank 0 save what all workers have gathered so far."""
        boundaries.average(self._state, self._batches)
        if self._backup and not self._backup.each_epoch:
            self._collect(is_mid_epoch=True)
            self._logs = self._trainer.collect_metrics(self._batches, self._logs)
        self._is_settled = True

    def _collect(self, is_mid_epoch: bool) -> None:
        assert self._backup
        if self._shards:
            self._shards.collect(is_mid_epoch)
        self._backup.collect_seeds()

    def _one_at_a_time(self, batches: Iterator[Any]) -> tuple[Logs | None, int]:
        """Makes single steps, so that a loss costs no batch and a worker may end after any."""
        logs, made, mode, deal = None, None, self._mode, self._trainer.deal
        shards = self._shards

        def run(batch: Any, number: int) -> int:
            if self._recovery and self._preemption:
                self._recovery.admit_and_dismiss()
                if self._preemption.halting and not deal:  # Its callbacks have begun this step.
                    return int(Turn.NOT_MADE)
            if shards and not shards.has_batch(number):
                raise _ShardsMoved
            if not self._is_sharded:
                return make(batch, number)
            self._trainer.refresh()
            return int(self._owners.step(number, functools.partial(make, batch, number)))

        def make(batch: Any, number: int) -> bool:
            nonlocal logs
            if self._hands_over_from is not None and number >= self._hands_over_from:
                boundaries.hand_over(self.replica, goes_on=True)
            if mode.before_step():
                self.replica.stop = True
            logs = self._trainer.run_one(batch)
            mode.after_step()
            if shards and self._job.counters().cancelled == self._cancelled:
                shards.count_step()
            return not deal or logs is not None  # Another worker has stopped.

        for i, batch in enumerate(self._trainer.take(batches)):
            made, number = i, self._batches + i
            action, log = functools.partial(run, batch, number), self._log
            try:
                # Where each host is at a step of its own, a step has no position.
                ran = (
                    log.run_alone(action, True)
                    if log and mode.has_own_pace
                    else self._take_turn(action, number)
                )
            except _ShardsMoved:
                if not i:
                    raise
                break
            if ran in (Turn.NOT_MADE, Turn.STOPPED):
                break
            made += 1
        if made is None:
            raise StopIteration
        return logs, made

    def _take_turn(self, action: Callable[[], int], number: int) -> int | None:
        if self._log and self._is_sharded:
            self._move(Phase.STEP, number)
            self._log.skip_calls()
        if (turn := self.together(Phase.STEP, action, number)) == Turn.STOPPED:
            self.replica.stop = self._owners.have_ended = True
        return turn

    def _stand_in(self) -> bool | None:
        """Takes part in the others' remaining steps, and returns whether there were any.

        Returns:
            None if this worker may have more batches, because the workers have changed.
        """
        number, shards, log = self._batches, self._shards, self._log

        def stand_in() -> int:
            if self._recovery and self._preemption:
                self._recovery.admit_and_dismiss()
                if self._preemption.halting:
                    return int(Turn.NOT_MADE)
            if shards and shards.is_stale and not self.replica.stop:
                raise _ShardsMoved
            return int(self._owners.step(number, None))

        while (
            self._owners.meet_before(number) and self._job.counters().cancelled == self._cancelled
        ):
            if log and log.known[:3] > (log.at.point, self._epoch, Phase.STEP):
                break
            try:
                turn = self._take_turn(stand_in, number)
            except _ShardsMoved:
                self._batches = number
                return None
            self._owners.have_ended |= turn == Turn.NOT_MADE
            number += not self._owners.have_ended
        return number > self._batches

    def _shutdown_request(self) -> ShutdownRequest:
        return self._preemption.request() if self._preemption else ShutdownRequest()

    def _halt_if_agreed(self, requests: list[ShutdownRequest], epoch: int, step: int) -> None:
        def save(backup: Backup) -> str:
            backup.save(epoch, step, self._trainer.length, self._logs)
            return backup.finish_saving(UNSAVED)

        if preemption := self._preemption:
            if requests:
                preemption.decide(requests)
            if preemption.halting and self._backup:
                preemption.halt(functools.partial(save, self._backup))
