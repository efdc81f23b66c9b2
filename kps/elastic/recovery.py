"""Brings the workers' state together after each change of membership in a `fit`.

A step commits on all workers or on none. If any survivor has applied it, the others take that
survivor's state and skip the step. If none has, all make it again. A newcomer takes the state in
the same way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kps.elastic.preemption import Preemption, ShutdownRequest
from kps.errors import PeerLostError
from kps.owners.moving import StateLostError
from kps.replica import sync
from kps.replica.interface import Phase, Shards
from kps.replica.state import DEALT, Kind, Saved, State, spread_shards
from kps.runtime import encoding, session
from kps.runtime.replay import Position, ReplayLog

# At other points all workers hold the same weights, and callbacks may have changed them on purpose.
_TAKES_STATE = (Phase.EPOCH_START, Phase.STEP, Phase.TRAINED, Phase.FIT_END)


@encoding.message
class Report(NamedTuple):
    started: bool
    known: Position
    seeds: list[int]
    shutdown: ShutdownRequest
    hosts_are_apart: bool  # As `Mode.is_running`.
    batches: int
    progress: list[int]  # As `Progress.report`.


class Recovery:
    """The `Fit` of `kps.runtime.replay`.

    Args:
        deals: Whether the workers share each batch, and so their metrics and seeds.
        batches: Tells how many batches this worker has had in the epoch.
        on_regroup: Called after each change, once the state is settled.
        on_resume: Called before this worker's first exchange with the new members.

    Attributes:
        started: Whether this worker holds the job's state.
        first_step: The batch with which a newcomer begins, if no step has a position yet.
    """

    def __init__(
        self,
        log: ReplayLog,
        state: State,
        preemption: Preemption,
        deals: bool,
        shards: Shards | None,
        batches: Callable[[], int],
        on_regroup: Callable[[], None],
        on_resume: Callable[[], None],
    ) -> None:
        self._job, self._log, self._preemption = session.current(), log, preemption
        self._state, self._replica = state, state.replica
        self._batches, self._on_regroup, self._on_resume = batches, on_regroup, on_resume
        self.started = self._leaves = self._is_behind = False
        self._lost: StateLostError | None = None
        self._deals, self._shards, self._held_entries = deals, shards, Saved()
        self._held: sync.Snapshot = []
        self.first_step = 0
        self._job.termination.watch_own_handler()

    def admit_and_dismiss(self) -> None:
        """Has all workers regroup, if a task wants to join or this one has to leave."""
        job = self._job
        if job.termination.requested and not self._preemption.halting:
            raise job.fail(PeerLostError(f"{job.engine.who} has been told to end (SIGTERM)."))
        if job.rank == 0 and job.presence and job.presence.has_candidates:
            raise job.fail(PeerLostError("A task has come to join."))

    def report(self) -> Report:
        return Report(
            self.started,
            self._log.known,
            sync.seed_values(self._replica),
            self._preemption.request(),
            self._replica.mode().is_running,
            self._batches(),
            self._shards.progress.report() if self._shards else [],
        )

    def reconcile(self, reports: dict[int, Report], leader: int, behind: bool) -> None:
        if reports[leader].started:
            takes = not self.started or self._log.at.phase in _TAKES_STATE
            self._share_state(reports, leader, takes)
            # On its way to where the leader is, callbacks may change again what they changed there.
            trained = self._state.only(Kind.TRAINED)
            self._held = sync.snapshot(trained.variables()) if takes and behind else []
            own = ["callbacks"] if not self.started or "callbacks" in self._held_entries else []
            holds = self._deals and takes and behind
            self._held_entries = self._state.only(*DEALT, *own).save() if holds else {}
            self.started = True
        self._preemption.decide(theirs.shutdown for theirs in reports.values())
        self._leaves = reports[self._job.rank].shutdown.leaves
        self._is_behind = behind
        self._on_regroup()

    def regrouped(self) -> None:
        for shards in self._replica.sharded().values():
            shards.end_step(commits=self._is_behind)
        try:
            if self.started:
                spread_shards(self._replica)
        except StateLostError as error:
            self._lost = error

    def resume(self) -> None:
        if self._lost:
            raise self._lost
        sync.restore(self._held)
        self._state.load(self._held_entries)
        self._held, self._held_entries = [], {}
        if self._leaves:
            self._preemption.leave_if_asked()
        self._on_resume()

    def end(self, raised: Any = None, final: Saved | None = None) -> Any:
        """Leaves the state for workers that come too late for this fit, or takes the others'.

        Args:
            raised: Describes the exception that has ended the fit, if one has.
            final: The trained entries and the layout, as they were at that exception.

        Returns:
            The `raised` with which the job's workers ended it.
        """
        state, history = self._state, self._replica.history
        if outcome := self._log.outcome():
            (raised, light), final = outcome
            state.load({} if self.started else light | (final or {}))
            for shards in () if self.started else self._replica.sharded().values():
                shards.forget()
                self._replica.retrace()
        else:
            light = state.only("callbacks").save()
            final = final or state.only(Kind.TRAINED, "layout").save()
        history.lacks_weights = not self.started and final is None
        self._log.exit((raised, light), final, owner=history)
        return raised

    def _share_state(self, reports: dict[int, Report], leader: int, takes: bool) -> None:
        state, replica, is_new = self._state, self._replica, not self.started
        holders = [rank for rank, theirs in reports.items() if theirs.started]
        has_newcomers, are_apart = len(holders) < len(reports), reports[leader].hosts_are_apart
        if has_newcomers or not are_apart:  # Hosts that are apart keep the steps that they made.
            state.only(Kind.REPLICATED).sync_from(leader, is_new or (takes and not are_apart))
        if has_newcomers:
            state.only(Kind.PER_HOST, "callbacks", "best weights").sync_from(holders[0], is_new)
        if self._deals:
            state.only(*DEALT).sync_from(leader, takes)
        elif is_new:
            sync.part_seeds(replica, {rank: theirs.seeds for rank, theirs in reports.items()})
        replica.mode().regroup(leader, replica.optimizer_state(), replica.updates())
        if self._shards:
            state.only("order").sync_from(leader)
            progress = {rank: theirs.progress for rank, theirs in reports.items()}
            self._shards.progress.regroup(progress, leader, replica.mode())
        is_known = not are_apart and reports[leader].known.phase >= Phase.STEP
        self.first_step = 0 if is_known else max(theirs.batches for theirs in reports.values())
        is_level = self.started and reports[self._job.rank].known == reports[leader].known
        sync.weighted_mean(state.only(Kind.AVERAGED).variables(), weight=is_level)
