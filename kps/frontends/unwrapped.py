"""Fails a job whose workers have trained one Keras model apart, with an optimizer left unwrapped.

Such a script uses no other part of the Keras front end, so this module stands outside that package
and loads no ops. Importing it puts its one hook in place. The verdict waits for the end of the
script, because a plain optimizer is right wherever the script brings the weights together itself.
"""

import contextlib
import hashlib
import weakref
from collections import defaultdict
from typing import Any

import keras

from kps.collectives import objects
from kps.errors import MismatchError, PeerLostError
from kps.frontends import hooks
from kps.runtime import session
from kps.runtime.job import Job
from kps.status.picture import listed

_TITLE = "the comparison of weights at the end of the script"


class _PlainTraining:
    """The plain optimizer that this worker has used last."""

    def __init__(self, optimizer: Any, variables: Any, steps: int) -> None:
        self.optimizer, self._variables, self._steps = optimizer, list(variables), steps

    def land(self) -> None:
        job = session.current()
        if _latest.pop(job, None) is not self or job.failure_raised:
            return
        # A distributed tape counts steps, and a stateless loop leaves the variables untouched.
        if job.counters().steps != self._steps or not int(self.optimizer.iterations.numpy()):
            return
        shapes, values = hashlib.sha256(), hashlib.sha256()
        for variable in self._variables:
            shapes.update(repr(tuple(variable.shape)).encode())
            values.update(keras.ops.convert_to_numpy(variable).tobytes())
        reports: dict[int, str] = {}
        with contextlib.suppress(*([PeerLostError] if job.presence else [])):
            own = f"{shapes.hexdigest()} {values.hexdigest()}"
            reports = objects.last_words(_TITLE, own, "keras")
        by_model: dict[str, dict[int, str]] = defaultdict(dict)
        for rank, report in reports.items():
            model, _, weights = report.partition(" ")
            by_model[model][rank] = weights
        for by_rank in by_model.values():
            if len(set(by_rank.values())) > 1:
                raise job.fail(_apart([job.task_names[rank] for rank in by_rank]))


def _apart(names: list[str]) -> MismatchError:
    return MismatchError(
        f"{listed(names)} have each trained the model alone, so their weights differ, and any that "
        "was saved has seen only one worker's batches.\n  Wrap the optimizer in "
        "kps.DistributedOptimizer, and load models with kps.load_model. To train a model for each "
        "worker on purpose, call kps.shutdown() before training."
    )


_latest: weakref.WeakKeyDictionary[Job, _PlainTraining] = weakref.WeakKeyDictionary()


def _note(optimizer: Any, variables: Any) -> None:
    job = session.current()
    if "apply" in vars(optimizer):  # DistributedOptimizer has put its own in that place.
        _latest.pop(job, None)
    elif job not in _latest or _latest[job].optimizer is not optimizer:
        variables = optimizer._trainable_variables if variables is None else variables
        _latest[job] = _PlainTraining(optimizer, variables, job.counters().steps)
        job.unfinished.add(_latest[job])


def _apply(plain: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    result = plain(optimizer, grads, trainable_variables)
    if session.has_peers() and optimizer.built:
        _note(optimizer, trainable_variables)
    return result


hooks.patch(keras.optimizers.Optimizer, "apply", _apply)
