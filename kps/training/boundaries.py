"""What the workers settle with each other at each boundary of `fit` and `evaluate`."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kps.collectives import objects
from kps.collectives.tensors import label_of
from kps.elastic.preemption import Wish
from kps.engine.library import Absence
from kps.errors import MismatchError
from kps.local.rounds import Outset, check_methods, rounds_of
from kps.log import logger
from kps.replica import sync
from kps.replica.interface import Layout, Phase, Replica, Variable
from kps.runtime import encoding, session

T = TypeVar("T")

_NAMES = {
    Phase.EPOCH_START: "the start of an epoch",
    Phase.TRAINED: "the end of its training batches",
    Phase.VALIDATED: "the end of validation",
    Phase.EPOCH_END: "the end of an epoch",
    Phase.EPOCH_OVER: "the end of an epoch's callbacks",
    Phase.FIT_END: "the end of fit",
    Phase.EVALUATE: "the start of evaluate",
    Phase.EVALUATED: "the end of evaluate",
}
# The drift in one epoch that rounding may explain, relative to a variable's largest value.
_MOST_DRIFT, _MOST_DRIFT_IN_16_BITS, _LEAST_SCALE = 1e-3, 5e-2, 1e-2
_DRIFTED = (
    "The workers have not trained one model. Wrap every optimizer in kps.DistributedOptimizer, "
    "give it the same learning rate everywhere, and run a callback that changes weights or rates "
    "within an epoch on every worker."
)
_NOT_COMBINED = (
    'Each worker has updated it from its own data. Pass aggregation="mean", "sum" or '
    '"only_first_replica" to its add_weight, and the values are combined after each step.'
)


@encoding.message
class _State(NamedTuple):
    """Each pair is of the weights, and of the optimizers."""

    checksums: tuple[bytes, bytes]
    changed: list[bool]
    layout: Layout
    updates: int
    method: str
    report: Any


@encoding.message
class Plan(NamedTuple):
    """A worker's plan for an epoch. Only the first epoch's has `seeds` and `data`."""

    length: int | None
    saves: list[tuple[int, int]]  # As `Callbacks.batch_saves`.
    seeds: list[int] | None = None
    data: tuple[list[str], ...] = ()  # Each is equal on workers that read the same, or is empty.
    outset: Outset | None = None  # Only in local mode.


@encoding.message
class Trained(NamedTuple):
    exchanges: int
    stop: bool
    updates: int
    batches: int
    checksum: bytes
    layout: Layout
    wish: Wish

    @property
    def progress(self) -> tuple[int, bool, int]:
        """Whoever stopped the rest has the last state that counts; else whoever got furthest."""
        return self.exchanges, self.stop, self.updates


def barrier(phase: Phase, report: T, absence: Absence = Absence.FORBID) -> dict[int, T]:
    """Returns the reports of the workers that reach this phase.

    Only validation may be skipped. Who skips it waits, absent, for the rest to catch up.
    """
    while True:
        arrivals = objects.end_round(_NAMES[phase], (int(phase), report), absence)
        phases = {rank: Phase(at) for rank, (at, _) in arrivals.items()}
        if set(phases.values()) not in ({phase}, {Phase.VALIDATED, Phase.EPOCH_END}):
            where = "".join(f"\n  rank {rank}: {_NAMES[at]}" for rank, at in phases.items())
            advice = "Every worker must make the same calls of fit and evaluate with kps callbacks."
            raise session.current().fail(
                MismatchError(f"The workers are at different points.{where}\n  {advice}")
            )
        if phase == min(phases.values()):
            return {rank: theirs for rank, (at, theirs) in arrivals.items() if at == phase}


def agree(replica: Replica, phase: Phase, root: int, report: T) -> dict[int, T]:
    """A barrier that spreads what a callback or the script has changed on some worker.

    New weights count before a new learning rate, and the root before the other workers.
    """
    trains, before = phase != Phase.EVALUATE, replica.history.agreed
    sums, has_a_say = _checksums(replica, trains), not session.current().is_junior
    changed = [now != then and has_a_say for now, then in zip(sums, before, strict=True)]
    layout = replica.optimizer_layout() if trains else []
    updates, rounds = (replica.updates(), rounds_of(replica)) if trains else (0, None)
    method = str(rounds.method) if rounds else "another mode"
    states = barrier(phase, _State(sums, changed, layout, updates, method, report))
    check_methods({rank: theirs.method for rank, theirs in states.items()})
    if len({theirs.checksums for theirs in states.values()}) > 1:
        source = max(states, key=lambda rank: (states[rank].changed, rank == root, -rank))
        replica.build_optimizers(states[rank].layout for rank in [source, *states])
        is_level = len({theirs.updates for theirs in states.values()}) == 1
        state = sync.without(sync.state(replica), sync.private(replica) if is_level else [])
        sync.spread(state if trains else replica.weights(), source)
        sums = _checksums(replica, trains)
    replica.history.agreed = (sums[0], sums[1] if trains else before[1])
    return {rank: theirs.report for rank, theirs in states.items()}


def start_epoch(replica: Replica, root: int, own: Plan) -> list[Plan]:
    plans = agree(replica, Phase.EPOCH_START, root, own)
    seeds = {rank: plan.seeds for rank, plan in plans.items() if plan.seeds is not None}
    if len(seeds) == len(plans):
        sync.part_seeds(replica, seeds)
        views = zip(*(plan.data for plan in plans.values()), strict=False)
        same = any(view[0] and view.count(view[0]) == len(view) for view in views)
        if same and len(plans) > 1 and session.rank() == 0:
            logger.warning(
                "All %d workers read the same data, so each epoch repeats it that many times. "
                "Give each worker its part with kps.shard(data).",
                len(plans),
            )
    return list(plans.values())


def hand_over(replica: Replica, goes_on: bool) -> None:
    """Between two batches: workers that have no more give the rest what they have accumulated."""
    if any(replica.accumulated_batches()):
        answers = objects.survey("the question of who has another batch", goes_on)
        if len(set(answers.values())) > 1:
            sync.average(replica.accumulators())


def finish_training(
    replica: Replica, batches: int, exchanges: int, was_stopped: bool, hands_over: bool, wish: Wish
) -> dict[int, Trained]:
    """Lets the others train on, or stops them, and then leaves all with the same state.

    Args:
        hands_over: Whether the workers call `hand_over` before each batch that may be one's last.
    """
    if hands_over and not replica.stop:
        hand_over(replica, goes_on=False)
    stop = replica.stop and not was_stopped and not session.current().is_junior
    checksum, layout = sync.checksum(sync.in_step(replica)), replica.optimizer_layout()
    own = Trained(exchanges, stop, replica.updates(), batches, checksum, layout, wish)
    reports = barrier(Phase.TRAINED, own, Absence.CANCEL if stop else Absence.GO_ON)
    in_step = all(strategy.in_step for strategy in replica.strategies())
    has_servers = not in_step and not any(strategy.method for strategy in replica.strategies())
    if has_servers or len({theirs.checksum for theirs in reports.values()}) > 1:
        leader = max(reports, key=lambda rank: (reports[rank].progress, -rank))
        for strategy in replica.strategies() if session.rank() == leader else ():
            strategy.pull()
        replica.build_optimizers(reports[rank].layout for rank in [leader, *reports])
        best = reports[leader]
        drifted = [
            rank
            for rank, theirs in reports.items()
            if in_step and theirs.progress == best.progress and theirs.checksum != best.checksum
        ]
        kept = replica.weights() if session.rank() in drifted else []
        before = {id(weight): np.array(weight.numpy()) for weight in kept}
        differing = sync.spread(sync.in_step(replica), leader)
        if drifted:
            _judge_drift(replica, differing, leader, before)
    most = max(theirs.batches for theirs in reports.values())
    holders = sum(theirs.batches == most for theirs in reports.values())
    settle(replica, batches, len(reports) / holders * (batches == most) if hands_over else 1)
    replica.history.agreed = _checksums(replica, True)
    return reports


def settle(replica: Replica, batches: int, share: float = 1) -> None:
    """Averages what each worker gathers alone, so that any one of them can save all of it."""
    sync.weighted_mean(replica.statistics(), weight=batches)
    sync.average(replica.accumulators(), share)


def _checksums(replica: Replica, trains: bool) -> tuple[bytes, bytes]:
    optimizers = sync.without(replica.optimizer_state(), sync.private(replica)) if trains else []
    return sync.checksum(replica.weights()), sync.checksum(optimizers)


def _judge_drift(
    replica: Replica, differing: Mapping[int, list[Variable]], leader: int, before: dict[int, Any]
) -> None:
    """Ends the job if workers that made the same steps came to differ by more than rounding.

    Args:
        differing: By rank, the variables that have just been replaced with the leader's.
        before: By id, this worker's values of its weights until then.
    """
    job, trainable = session.current(), set(map(id, replica.trainable_weights()))
    own = [
        (label_of(v), id(v) in trainable, _is_rounding(before[id(v)], np.asarray(v.numpy())))
        for v in differing.get(job.rank, ())
        if id(v) in before
    ]
    reports = objects.survey("the comparison of drifts", own)
    drifts = [(rank, *drift) for rank, theirs in reports.items() for drift in theirs]
    for rank, label, trains, is_rounding in drifts:
        # A step that was made again after a loss may have changed such a weight twice.
        may_differ = not trains and job.generation and job.generation.number > 1
        if not (is_rounding or may_differ):
            problem = f"{label} differs between rank {leader} and rank {rank} after this epoch."
            raise job.fail(MismatchError(f"{problem}\n  {_DRIFTED if trains else _NOT_COMBINED}"))
    if drifts and job.rank == 0:
        logger.warning(
            "The weights of rank %s drifted from those of rank %d in this epoch (first in %s), and "
            "were reset to them. Different hardware or thread counts round differently.",
            ", ".join(str(rank) for rank, theirs in reports.items() if theirs),
            leader,
            drifts[0][1],
        )


def _is_rounding(own: Any, leaders: Any) -> bool:
    if "float" not in str(own.dtype):
        return False
    tolerance = _MOST_DRIFT if own.itemsize > 2 else _MOST_DRIFT_IN_16_BITS
    own, leaders = own.astype("float64"), leaders.astype("float64")
    scale = np.abs(leaders).max(initial=_LEAST_SCALE, where=np.isfinite(leaders))
    return bool(np.allclose(own, leaders, rtol=0, atol=tolerance * scale, equal_nan=True))
