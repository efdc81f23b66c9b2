"""What the workers settle with each other at each boundary of `fit` and `evaluate`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from kps.collectives import objects
from kps.elastic.preemption import ShutdownRequest
from kps.engine.library import Absence
from kps.errors import MismatchError
from kps.log import logger
from kps.replica import sync
from kps.replica.interface import Phase, Replica
from kps.replica.mode import require_same
from kps.replica.state import Kind, Saved, State
from kps.runtime import encoding, session
from kps.training import drift, exceptions

T = TypeVar("T")

_NAMES = {
    Phase.EPOCH_START: "the start of an epoch",
    Phase.STEP: "a step for which some workers have no rows",
    Phase.TRAINED: "the end of its training batches",
    Phase.VALIDATED: "the end of validation",
    Phase.EPOCH_END: "the end of an epoch",
    Phase.EPOCH_OVER: "the end of an epoch's callbacks",
    Phase.FIT_END: "the end of fit",
    Phase.EVALUATE: "the start of evaluate",
    Phase.EVALUATED: "the end of evaluate",
}
_MODEL, _OPTIMIZERS = ("weights", "statistics"), ("optimizer", "accumulators", "outer state")


@encoding.message
class _Comparison(NamedTuple):
    """One worker's report in `agree`. Each pair is of the model, and of its optimizers."""

    checksums: tuple[str, str]
    changed: list[bool]
    updates: int
    mode: str
    report: Any


@encoding.message
class Plan(NamedTuple):
    """A worker's plan for an epoch. Only the first epoch's has `seeds` and `data`."""

    length: int | None
    saves: list[tuple[int, int]]  # As `Callbacks.batch_saves`.
    seeds: list[int] | None = None
    data: tuple[list[str], ...] = ()  # Each is equal on workers that read the same, or is empty.


@encoding.message
class Trained(NamedTuple):
    """A worker's report after its last batch of an epoch."""

    exchanges: int
    stop: bool
    updates: int
    batches: int
    checksum: str
    shutdown: ShutdownRequest

    @property
    def progress(self) -> tuple[int, bool, int]:
        """Sorts the workers, so that the greatest has the state to go on with."""
        return self.exchanges, self.stop, self.updates


def barrier(
    phase: Phase,
    report: T,
    absence: Absence = Absence.FORBID,
    meanwhile: Callable[[], None] | None = None,
) -> dict[int, T]:
    """Returns the reports of the workers that reach this phase.

    Only validation may be skipped. A worker that skips it waits for the rest to catch up.
    """
    while True:
        phases, reports = _meet(_NAMES[phase], phase, report, absence, meanwhile)
        if origins := _origins(phases, reports):
            raise exceptions.relayed(reports[origins[0]], origins[0])
        if set(phases.values()) not in ({phase}, {Phase.VALIDATED, Phase.EPOCH_END}):
            where = "".join(f"\n  rank {rank}: {_NAMES[at]}" for rank, at in phases.items())
            advice = "Every worker must make the same calls of fit and evaluate with kps callbacks."
            raise session.current().fail(
                MismatchError(f"The workers are at different points.{where}\n  {advice}")
            )
        if phase == min(phases.values()):
            return {rank: reports[rank] for rank in _ranks_at(phase, phases)}


def abandon(raised: exceptions.Raised, saved: Saved, absence: Absence) -> None:
    """Waits until every worker has left a `fit` or `evaluate` that has raised an exception here.

    A worker that is still in that call raises the exception at its next `barrier`, and then
    receives `saved`.
    """
    title = f"its next kps call, since it alone has caught {raised.name} from fit or evaluate"
    while origins := _origins(*_meet(title, Phase.ABANDONED, raised, absence)):
        objects.broadcast_object(saved, origins[0])


def agree(state: State, phase: Phase, root: int, report: T) -> dict[int, T]:
    """Meets the other workers, and spreads what a callback or the script has changed on any.

    New weights count before a new learning rate, and the root before the other workers.
    """
    replica, trains = state.replica, phase != Phase.EVALUATE
    sums, before = _checksums(state, trains), replica.history.agreed
    has_a_say = not session.current().is_junior
    changed = [now != then and has_a_say for now, then in zip(sums, before, strict=True)]
    updates, mode = (replica.updates(), replica.mode().description) if trains else (0, "")
    found = barrier(phase, _Comparison(sums, changed, updates, mode, report))
    require_same({rank: theirs.mode for rank, theirs in found.items()})
    if len({theirs.checksums for theirs in found.values()}) > 1:
        source = max(found, key=lambda rank: (found[rank].changed, rank == root, -rank))
        # Hosts that have made the same updates keep their own moments, which are large.
        is_level = len({theirs.updates for theirs in found.values()}) == 1
        kinds = Kind.REPLICATED | Kind.AVERAGED if is_level else Kind.TRAINED
        (state.only(kinds) if trains else state.only(*_MODEL)).sync_from(source)
        sums = _checksums(state, trains)
    replica.history.agreed = (sums[0], sums[1] if trains else before[1])
    return {rank: theirs.report for rank, theirs in found.items()}


def start_epoch(state: State, root: int, own: Plan) -> list[Plan]:
    plans = agree(state, Phase.EPOCH_START, root, own)
    seeds = {rank: plan.seeds for rank, plan in plans.items() if plan.seeds is not None}
    if len(seeds) == len(plans):
        sync.part_seeds(state.replica, seeds)
        views = zip(*(plan.data for plan in plans.values()), strict=False)
        same = any(view[0] and view.count(view[0]) == len(view) for view in views)
        generation = session.current().generation  # After a change, the data is yet to be cut anew.
        if (
            same
            and len(plans) > 1
            and session.rank() == 0
            and generation
            and generation.number == 1
        ):
            logger.warning(
                "All %d workers read the same data, so each epoch repeats it that many times. "
                "Give each worker its part with kps.shard(data).",
                len(plans),
            )
    return list(plans.values())


def hand_over(replica: Replica, goes_on: bool) -> None:
    """Has workers with no more batches give the rest their accumulated gradients."""
    if any(replica.accumulated_batches()):
        answers = objects.survey("the question of who has another batch", goes_on)
        if len(set(answers.values())) > 1:
            sync.average(replica.accumulators())


def finish_training(
    state: State,
    batches: int,
    exchanges: int,
    was_stopped: bool,
    hands_over: bool,
    shutdown: ShutdownRequest,
) -> dict[int, Trained]:
    """Lets the other workers train on, or stops them, and then leaves all with the same state.

    Args:
        hands_over: Whether the workers call `hand_over` before each batch that may be one's last.
    """
    replica, mode, replicated = state.replica, state.replica.mode(), state.only(Kind.REPLICATED)
    if hands_over and not replica.stop:
        hand_over(replica, goes_on=False)
    stop = replica.stop and not was_stopped and not session.current().is_junior
    own = Trained(exchanges, stop, replica.updates(), batches, replicated.checksum(), shutdown)
    reports = barrier(Phase.TRAINED, own, Absence.CANCEL if stop else Absence.GO_ON)
    if mode.servers_hold_weights or len({theirs.checksum for theirs in reports.values()}) > 1:
        leader = max(reports, key=lambda rank: (reports[rank].progress, -rank))
        if session.rank() == leader:
            mode.pull()
        best = reports[leader]
        level = (
            rank for rank in reports if mode.in_step and reports[rank].progress == best.progress
        )
        drifted = [rank for rank in level if reports[rank].checksum != best.checksum]
        drift.sync_from(replicated, leader, drifted)
    most = max(theirs.batches for theirs in reports.values())
    holders = sum(theirs.batches == most for theirs in reports.values())
    average(state, batches, len(reports) / holders * (batches == most) if hands_over else 1)
    replica.history.agreed = _checksums(state, True)
    return reports


def average(state: State, batches: int, share: float = 1) -> None:
    """Averages what each worker gathers alone, so that any one of them can save all of it."""
    sync.weighted_mean(state.only("statistics").variables(), weight=batches)
    sync.average(state.only("accumulators").variables(), share)


def _origins(phases: dict[int, Phase], reports: dict[int, Any]) -> list[int]:
    """Returns the ranks that have caught an exception, unless all or none have."""
    if len(origins := _ranks_at(Phase.ABANDONED, phases)) == len(phases):
        return []
    for raised in (reports[rank] for rank in origins if not reports[rank].can_be_relayed):
        raise session.current().fail(
            MismatchError(
                f"{raised.task} has caught {raised.name} from fit or evaluate, which other workers "
                "are still in and cannot be taken out of.\n  Raise it on every worker, or let it "
                "end the script."
            )
        )
    return origins


def _meet(
    title: str, phase: Phase, report: Any, absence: Absence, meanwhile: Any = None
) -> tuple[dict[int, Phase], dict[int, Any]]:
    arrivals = objects.end_round(title, (int(phase), report), absence, meanwhile)
    phases = {rank: Phase(at) for rank, (at, _) in arrivals.items()}
    return phases, {rank: theirs for rank, (_, theirs) in arrivals.items()}


def _ranks_at(phase: Phase, phases: dict[int, Phase]) -> list[int]:
    return [rank for rank, at in phases.items() if at == phase]


def _checksums(state: State, trains: bool) -> tuple[str, str]:
    return state.only(*_MODEL).checksum(), state.only(*_OPTIMIZERS).checksum() if trains else ""
