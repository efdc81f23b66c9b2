"""Judges workers that have made the same steps, and yet hold different weights."""

from typing import Any

import numpy as np

from kps.collectives import objects
from kps.collectives.tensors import label_of
from kps.errors import MismatchError
from kps.log import logger
from kps.replica.state import State
from kps.runtime import session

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


def sync_from(state: State, leader: int, drifted: list[int]) -> None:
    """Gives all the leader's state. Ends the job if the `drifted` differ by more than rounding."""
    job, replica = session.current(), state.replica
    kept = replica.weights() if job.rank in drifted else []
    before = {id(weight): np.array(weight.numpy()) for weight in kept}
    differing = state.sync_from(leader)
    if not drifted:
        return
    trainable = set(map(id, replica.trainable_weights()))
    own = [
        (label_of(v), id(v) in trainable, is_rounding(before[id(v)], np.asarray(v.numpy())))
        for v in differing.get(job.rank, ())
        if id(v) in before
    ]
    reports = objects.survey("the comparison of drifts", own)
    drifts = [(rank, *drift) for rank, theirs in reports.items() for drift in theirs]
    for rank, label, trains, is_small in drifts:
        # A step that was made again after a loss may have changed such a weight twice.
        may_differ = not trains and job.generation and job.generation.number > 1
        if not (is_small or may_differ):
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


def is_rounding(own: Any, leaders: Any) -> bool:
    if "float" not in str(own.dtype):
        return False
    tolerance = _MOST_DRIFT if own.itemsize > 2 else _MOST_DRIFT_IN_16_BITS
    own, leaders = own.astype("float64"), leaders.astype("float64")
    scale = np.abs(leaders).max(initial=_LEAST_SCALE, where=np.isfinite(leaders))
    return bool(np.allclose(own, leaders, rtol=0, atol=tolerance * scale, equal_nan=True))
