"""One worker's state in a `fit`, after each change of membership."""

from collections.abc import Callable
from typing import NamedTuple

from kps.collectives import objects
from kps.elastic.preemption import Preemption, Wish
from kps.errors import ConfigError, PeerLostError
from kps.local.rounds import Rounds, rounds_of
from kps.replica import sync
from kps.replica.interface import Callbacks, CallbackStates, Layout, Phase, Replica, Trainer
from kps.runtime import encoding, replay, session
from kps.runtime.replay import Position, ReplayLog

# At other points all workers hold the same weights, and callbacks may have changed them on purpose.
_TAKES_STATE = (Phase.EPOCH_START, Phase.STEP, Phase.TRAINED, Phase.FIT_END)


@encoding.message
class Report(NamedTuple):
    started: bool
    known: Position
    layout: Layout
    seeds: list[int]
    callbacks: CallbackStates
    wish: Wish
    batches: int


@encoding.message
class _Outcome(NamedTuple):
    layout: Layout
    callbacks: CallbackStates
    values: list[object] | None  # None if the model is too large.


class Recovery:
    """The `Fit` of `kps.runtime.replay`.

    Attributes:
        started: Whether this worker holds the job's state.
        batches: Tells how many this worker has had in the epoch.
        first_step: In local mode, the batch with which a newcomer is to begin.
    """

    def __init__(
        self,
        log: ReplayLog,
        replica: Replica,
        callbacks: Callbacks,
        trainer: Trainer,
        preemption: Preemption,
        on_regroup: Callable[[], None],
    ) -> None:
        self._job, self._log, self._replica = session.current(), log, replica
        self._callbacks, self._trainer = callbacks, trainer
        self._preemption, self._on_regroup = preemption, on_regroup
        self.started = self._leaves = False
        self._held: sync.Snapshot = []
        self.batches: Callable[[], int] = lambda: 0
        self.first_step = 0
        self._job.termination.watch_own_handler()

    def admit_and_dismiss(self) -> None:
        """Has all workers regroup, if a task wants to come or this one to go."""
        job = self._job
        if job.termination.requested and not self._preemption.halting:
            raise job.fail(PeerLostError(f"{job.engine.who} has been told to end (SIGTERM)."))
        if job.rank == 0 and job.presence and job.presence.has_candidates:
            raise job.fail(PeerLostError("A task has come to join."))

    def report(self) -> Report:
        return Report(
            self.started,
            self._log.known,
            self._replica.optimizer_layout(),
            sync.seed_values(self._replica),
            self._callbacks.states(),
            self._preemption.wish(),
            self.batches(),
        )

    def reconcile(self, reports: dict[int, Report], leader: int, behind: bool) -> None:
        replica, callbacks, own = self._replica, self._callbacks, reports[self._job.rank]
        if reports[leader].started:
            takes = not self.started or self._log.at.phase in _TAKES_STATE
            replica.build_optimizers(reports[rank].layout for rank in [leader, *reports])
            if rounds := rounds_of(replica):
                self._regroup_local(rounds, reports, leader, takes)
            else:
                sync.spread(sync.in_step(replica), leader, assign=takes)
            level = self.started and own.known == reports[leader].known
            sync.weighted_mean(replica.statistics() + replica.accumulators(), weight=level)
            oldest = min(rank for rank, theirs in reports.items() if theirs.started)
            if not all(theirs.started for theirs in reports.values()):
                best = callbacks.best_weights() if self._job.rank == oldest else {}
                best = objects.survey("the best weights", best)[oldest]
            if not self.started:
                callbacks.set_states(reports[oldest].callbacks)
                callbacks.set_best_weights(best)
                sync.part_seeds(replica, {rank: theirs.seeds for rank, theirs in reports.items()})
            # On its way to where the leader is, callbacks may change again what they changed there.
            self._held = sync.snapshot(sync.state(replica)) if takes and behind else []
            self.started = True
        self._preemption.decide(theirs.wish for theirs in reports.values())
        self._leaves = own.wish.leaves
        self._on_regroup()

    def _regroup_local(
        self, rounds: Rounds, reports: dict[int, Report], leader: int, takes: bool
    ) -> None:
        replica = self._replica
        if not all(theirs.started for theirs in reports.values()):
            sync.spread(sync.state(replica), leader, assign=not self.started)
        if not rounds.regroup(leader, replica.optimizer_state(), replica.updates()):
            sync.spread(sync.in_step(replica), leader, assign=takes)
        self.first_step = max(theirs.batches for theirs in reports.values())

    def resume(self) -> None:
        self._trainer.rejoin()
        sync.restore(self._held)
        self._held = []
        if self._leaves:
            self._preemption.leave_if_asked()
        self._callbacks.take_over()

    def end(self) -> None:
        """Leaves the state for workers that come too late for this fit, or takes theirs."""
        log, replica, point = self._log, self._replica, self._log.at.point
        outcome = log.outcome()
        if outcome is None:
            size = sum(replica.backend.spec(variable).nbytes for variable in sync.state(replica))
            small = size < replay.MOST_JOURNAL_BYTES // 2
            values = [variable.numpy() for variable in sync.state(replica)] if small else None
            outcome = _Outcome(replica.optimizer_layout(), self._callbacks.states(), values)
        elif outcome and not self.started:
            if outcome.values is None:
                raise ConfigError(
                    f"{self._job.name} has come after this fit has ended, and the model is too "
                    "large for the others to have kept its state."
                )
            replica.build_optimizers([outcome.layout])
            sync.restore(list(zip(sync.state(replica), outcome.values, strict=True)))
            self._callbacks.set_states(outcome.callbacks)
        elif not self.started:
            raise ConfigError(
                f"{self._job.name} cannot catch up with the job: the others no longer keep the "
                "weights that this fit ended with, since those of earlier fits come to over "
                f"{replay.MOST_SUPERSEDED_BYTES >> 20} MiB.\n  The job goes on without it. To take "
                "workers back, train with fewer calls of fit, each of more epochs."
            )
        log.exit(outcome)
        if (earlier := replica.history.last_fit) and earlier[0] is log:
            log.supersede(earlier[1])
        replica.history.last_fit = (log, point)
