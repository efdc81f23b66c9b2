"""One call of `loop.epochs`: where each worker is in it, and what happens after a loss.

The script's body cannot be interrupted. So under `KPS_MIN_WORKERS`, an exchange that fails within
it only returns this worker's own values. The meeting that follows the body then fails too, and the
step is undone. A meeting that any worker has completed shows that all had made the whole step.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from kps.collectives import objects
from kps.dealing import chance
from kps.dealing.speeds import Speeds
from kps.dealing.walk import Batch
from kps.elastic.preemption import UNSAVED, Preemption, ShutdownRequest
from kps.engine.library import Absence
from kps.errors import ConfigError, KpsError, MismatchError, PeerLostError
from kps.own_loop import feed, steps
from kps.own_loop.backup import LoopBackup
from kps.own_loop.progress import AFTER, CLOSING, EPOCH_END, OPENING, StepReport, Where
from kps.own_loop.state import LoopState
from kps.own_loop.trees import Flat
from kps.runtime import encoding, session
from kps.runtime.own_step import OwnStep
from kps.runtime.replay import ReplayLog

T = TypeVar("T")

_OTHER_DATA = (
    "The job is in the middle of a pass over other data than this worker has, or over another "
    "order of it, so going on would miss some examples and repeat others.\n  Pass the same data "
    "and batch size, and seed whatever splits or shuffles it. Or use another backup."
)
_NESTED = (
    "loop.batches cannot go on after a later one has begun.\n  To validate within a pass, go "
    "through the validation loader itself. Each worker then computes all of it, and gets the same."
)
_LEFT_TOO_SOON = (
    "A worker was lost in the step at which the script left its loop over the batches, so that "
    "step cannot be made again.\n  Start the job again. To be safe from this, break at the top of "
    "the body, or pass loop.batches only the batches that are wanted."
)


class _Again(Exception):
    """The workers have changed, and none has completed the step."""


@encoding.message
class _Standing(NamedTuple):
    has_started: bool
    lacks_state: bool
    shutdown: ShutdownRequest


class _Open(NamedTuple):
    """The step whose body the script is in, or has just left."""

    steps: steps.Steps
    batch: Batch
    own: OwnStep


class Run:
    """It is the `Fit` of `kps.runtime.replay`.

    Attributes:
        values: What the script has logged in the present step, with any count that it gave.
        latest_pass: The number within its epoch of the pass that has begun last.
    """

    def __init__(self, state: LoopState, backup: LoopBackup | None, number: int) -> None:
        self._job, self._state, self._backup = session.current(), state, backup
        self._log = log if isinstance(log := self._job.replay, ReplayLog) else None
        self._preemption: Preemption | None = None
        self._speeds = collections.defaultdict[int, Speeds](Speeds)  # By pass.
        self.at, self.latest_pass, self.is_over = Where(number, -1), -1, False
        self.values: dict[str, tuple[float, float | None]] = {}
        # For a worker that has resumed or come late: where it is to go on, and with what.
        self._ahead: tuple[Where, Flat] | None = None
        self._open: _Open | None = None
        self._data: Any = None  # That of the open pass.
        self._has_started = self._is_left = self._leaves = False
        self._is_behind = self._has_holders = False
        self._wants_regrouping = 0

    def epochs(self, count: int) -> Iterator[int]:
        try:
            self._begin()
            goal = self._ahead[0] if self._ahead else self.at
            for epoch in range(max(goal.epoch, 0) if goal.run == self.at.run else count, count):
                self._move(epoch, 0)
                self.latest_pass, first_step = -1, self._state.progress.step
                is_resumed = bool(self._ahead) and goal.phase > 0
                self._arrive()
                yield epoch
                self._catch_up()
                self._end_epoch(is_resumed or self._state.progress.step > first_step)
            self._end()
        except GeneratorExit:  # That may also be an exception, which is about to end the job.
            self._is_left, self._job.abandoned_fit = True, self._catch_up
            raise

    def batches(self, data: Any) -> Iterator[Any]:
        self._catch_up()
        self.latest_pass += 1
        epoch, phase = self.at.epoch, 2 * self.latest_pass + 1
        if self._ahead and (epoch, phase) < self._ahead[0][1:3]:
            return self._move(epoch, phase + 1)
        first = self._ahead[0].step if self._ahead and self._ahead[0].phase == phase else OPENING
        self._move(epoch, phase, first)
        self._arrive()
        own, batches = self._open_pass(data, first)
        self._data = data
        for number, batch in enumerate(batches, max(first, 0)):
            reports = None
            while reports is None:
                part = self._begin_step(own, batch, number)
                if (made := self._open) and made.own.rows:
                    try:
                        yield part
                    except GeneratorExit:
                        if self._open is made:
                            self._job.abandoned_fit = self._job.abandoned_fit or self._catch_up
                        raise
                    if self._open is not made:
                        raise ConfigError(_NESTED)
                reports = self._commit(has_left=False)
            if reports[0].has_left:  # This worker had no part of that batch.
                break
        self._close_pass()

    def report(self) -> _Standing:
        had_no_part = bool(self._open and not self._open.own.rows)
        return _Standing(self._has_started, had_no_part or not self._has_started, self._shutdown())

    def reconcile(self, reports: dict[int, _Standing], leader: int, behind: bool) -> None:
        job, state = self._job, self._state
        self._is_behind, self._has_holders = behind, reports[leader].has_started
        if self._open and not behind:
            state.undo()
        if reports[leader].has_started and any(theirs.lacks_state for theirs in reports.values()):
            own = (self._ahead or (self.at, state.whole())) if job.rank == leader else None
            ahead = objects.broadcast_object(own, leader)
            if reports[job.rank].lacks_state:
                self._head_for(ahead)
        if state.torch:
            state.torch.restart()
        assert self._preemption
        self._preemption.decide(theirs.shutdown for theirs in reports.values())
        self._leaves = reports[job.rank].shutdown.leaves

    def regrouped(self) -> None:
        self._state.end_step(commits=self._is_behind)
        if self._has_holders:
            self._state.shards.spread()

    def resume(self) -> None:
        self._arrive()
        if self._leaves and self._preemption:
            self._preemption.leave_if_asked()

    def land(self) -> None:
        """Called as the script ends, which may still hold the iterators."""
        if not self._job.failure_raised:
            self._is_left = True
            self._catch_up()

    def _begin(self) -> None:
        job, log, backup, state = self._job, self._log, self._backup, self._state
        job.unfinished.add(self)
        if backup or log:
            self._preemption = Preemption(saves=bool(backup))
        if backup:
            backup.begin(state)
        if log:
            job.termination.watch_own_handler()
            log.enter(self)

        def start() -> None:
            state.shards.spread()
            if backup and not backup.has_looked:
                backup.found = backup.restore(state)
            if backup and backup.found:
                self._head_for(backup.found)
            state.align(strictly=False)
            self._has_started = True

        self._together("the start of kps.Loop", start)
        if backup:
            backup.has_looked = True
            backup.found = self._ahead if self._ahead and self._ahead[0].run > self.at.run else None
        if log and (outcome := log.outcome()):  # The others are past these epochs.
            self._ahead = Where(self.at.run, AFTER), outcome[1] or state.whole()
            for shards in state.shards.find().values():
                shards.forget()

    def _head_for(self, ahead: tuple[Where, Flat]) -> None:
        """The script may change the state on its way there, and so that is loaded twice."""
        try:
            self._state.load(ahead[1])
        except ValueError as error:
            problem = f"The state of {self._job.name} does not fit that of the job: {error}."
            raise ConfigError(f"{problem}\n  Every worker must run the same script.") from None
        self._ahead, self._has_started = ahead, True
        self._state.shards.hold()

    def _arrive(self) -> None:
        if self._ahead and (self.at >= self._ahead[0] or self.at.epoch == AFTER):
            (_, flat), self._ahead = self._ahead, None
            self._state.load(flat)
            self._state.shards.put_back()

    def _open_pass(self, data: Any, first: int) -> tuple[steps.Steps, Iterator[Batch]]:
        state, generators = self._state, feed.generators_of(data)
        if first == OPENING:
            for generator in generators:
                if (lost := state.lost_generators.pop(generator.initial_seed(), None)) is not None:
                    generator.set_state(lost)
            own = chance.states(), [generator.get_state() for generator in generators]
            # As an object, so that tensors come back as such if the result is handed on.
            data_of = functools.partial(encoding.dumps, own, keeps_tensors=True)

            def share() -> Any:
                self._job.attend()  # One worker may have saved sharded state after the last pass.
                return objects.broadcast_object(data_of())

            sent = self._together("the order", share)
            assert sent
            self._state.progress.begin_pass(self.latest_pass, encoding.loads(sent))
        progress = self._state.progress
        chance.set_states(progress.opening[0])
        for generator, saved in zip(generators, progress.opening[1], strict=False):
            generator.set_state(saved)
            state.lost_generators.pop(generator.initial_seed(), None)
        seed = chance.derived(encoding.digest(progress.opening[0][2:]), *self.at[:3])
        own_steps = steps.Steps(state, self._speeds[self.latest_pass], seed)
        if first == CLOSING:
            return own_steps, iter(())
        batches = feed.open_pass(data, seed, max(first - 1, 0), own_steps.share)
        progress.closing = chance.states()
        if first > 0:
            last = next(batches, None)
            if not (last and steps.look_alike(progress.trail, steps.looks_of(last))):
                raise ConfigError(_OTHER_DATA)
        return own_steps, batches

    def _begin_step(self, own_steps: steps.Steps, batch: Batch, number: int) -> Any:
        job, log, backup, preemption = self._job, self._log, self._backup, self._preemption
        self._move(self.at.epoch, self.at.phase, number)
        if log:
            log.run_alone(self._admit_and_dismiss, is_step=True)
        if backup:
            backup.check()
            if preemption and preemption.halting:
                preemption.halt(functools.partial(self._save_now, backup))
        own, part = own_steps.begin(batch, number)
        if log:
            self._state.keep_for_undo()
            log.suspend(True)
        self._open, self.values, job.own_step = _Open(own_steps, batch, own), {}, own
        return part

    def _admit_and_dismiss(self) -> None:
        job = self._job
        if job.generation and self._wants_regrouping == job.generation.number:
            raise job.fail(PeerLostError("A task has come to join, or has been told to end."))
        job.check()

    def _commit(self, has_left: bool) -> dict[int, StepReport] | None:
        """Returns None if the step has been undone."""
        job, log, state, preemption = self._job, self._log, self._state, self._preemption
        assert self._open
        (own_steps, batch, own), generation = self._open, job.generation
        job.settle()
        if state.torch and own.rows:
            state.torch.finish_step()
        job.own_step = None
        own_steps.require_update(own)
        if log:
            log.suspend(False)
        is_due = job.presence and (job.termination.requested or job.presence.has_candidates)
        is_due = is_due and (job.rank == 0 or job.termination.requested)
        report = StepReport(
            steps.looks_of(batch),
            own.trains,
            own.terms,
            own.divides_by_all_rows,
            own.divisors,
            sorted(own.stepped),
            {
                name: [value, own.count_for(name, value) if count is None else count]
                for name, (value, count) in self.values.items()
            },
            own_steps.before,
            own_steps.busy_seconds(),
            has_left,
            self._shutdown(),
            generation.number if generation and is_due else 0,
        )

        def meet() -> dict[int, StepReport]:
            if job.generation is not generation:
                raise _Again
            return own_steps.meet(report, batch.rows)

        try:
            reports = log.run("a step", meet) if log else meet()
        except _Again:
            assert log
            log.repeat()
            if has_left and (own.trains or self.values):
                raise job.fail(KpsError(_LEFT_TOO_SOON)) from None
            return None
        finally:
            self._open = None
        state.end_step(commits=True)
        before = state.progress.step
        own_steps.conclude(reports, self.at.step, batch.rows)
        self._wants_regrouping = max(theirs.wants_regrouping for theirs in reports.values())
        if preemption and not log:
            preemption.decide(theirs.shutdown for theirs in reports.values())
        backup, step = self._backup, state.progress.step
        saves = backup and backup.every and step > before and step % backup.every == 0
        if backup and saves and not reports[0].has_left:
            self._save(backup, self.at._replace(step=self.at.step + 1))
        return reports

    def _close_pass(self) -> None:
        state, data, self._data = self._state, self._data, None
        self._move(self.at.epoch, self.at.phase, CLOSING)

        def close() -> None:
            self._barrier("the end of its batches")
            state.align(strictly=True)

        self._together("the end of a pass", close)
        state.drop_undo()
        chance.set_states(state.progress.closing)
        state.progress.generators |= {
            g.initial_seed(): g.get_state() for g in feed.generators_of(data)
        }
        self._job.has_dealt_rows = True
        self._move(self.at.epoch, self.at.phase + 1)

    def _end_epoch(self, has_trained: bool) -> None:
        self._move(self.at.epoch, EPOCH_END)
        self._arrive()
        self._together("the end of an epoch", lambda: self._barrier("the end of an epoch"))
        if self._backup:
            self._save(self._backup, Where(self.at.run, self.at.epoch + 1) if has_trained else None)

    def _save(self, backup: LoopBackup, where: Where | None) -> None:
        if where:
            backup.save(self._state, where)
        if self._state.shards.find():
            self._together("the parts of a checkpoint", self._job.attend)

    def _end(self) -> None:
        log, state, self.is_over = self._log, self._state, True
        self._move(AFTER, 0)
        self._arrive()
        if self._backup:  # Before the others can take the job for done.
            self._backup.finish_saving()
        self._together("the end of kps.Loop", lambda: self._barrier("the end of its epochs"))
        if self._backup:
            self._backup.end()
        if log:
            log.exit(None, None if log.outcome() else state.whole(), owner=state)
        if self._preemption:
            self._preemption.end()

    def _catch_up(self) -> None:
        """Ends what the script has left by `break`, at its next call of kps."""
        if self._job.abandoned_fit == self._catch_up:
            self._job.abandoned_fit = None
        if self._open:
            self._commit(has_left=True)
            self._close_pass()
        if self._is_left and not self.is_over:
            self._end()

    def _barrier(self, title: str) -> None:
        titles = objects.end_round(title, title, Absence.FORBID)
        if len(set(titles.values())) > 1:
            where = "".join(f"\n  rank {rank}: {theirs}" for rank, theirs in titles.items())
            advice = "Decide when to stop by loop.step, loop.logs or a value from kps.push_pull."
            raise self._job.fail(MismatchError(f"The workers' loops differ.{where}\n  {advice}"))

    def _save_now(self, backup: LoopBackup) -> str:
        backup.save(self._state, self.at)
        return backup.finish_saving(UNSAVED)

    def _shutdown(self) -> ShutdownRequest:
        return self._preemption.request() if self._preemption else ShutdownRequest()

    def _move(self, epoch: int, phase: int, step: int = 0) -> None:
        self.at = Where(self.at.run, epoch, phase, step)
        if self._log:
            self._log.move(epoch, phase, step, lasting=phase % 2 == 0)

    def _together(self, title: str, action: Callable[[], T]) -> T | None:
        """Returns None if the others have done that without this worker."""
        return self._log.run(title, action, otherwise=lambda: None) if self._log else action()
