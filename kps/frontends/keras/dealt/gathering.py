"""Divides a step that cannot run on one worker's rows alone, such as a custom one.

The script's code sees the whole batch on every worker, and so does what it does in one process.
Only its calls of models are divided: each worker computes its rows, and all get the whole outputs.
The gradient of a whole tensor is then the true one, and that of a worker's rows is as many times
too large as there are workers. So the workers' mean is the true gradient of a weight.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import keras
from keras import ops

from kps.collectives import tensors
from kps.collectives.backend import not_rewritten
from kps.collectives.gradients import Options
from kps.collectives.request import Request, Tensor
from kps.engine.library import Op
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native as keras_native
from kps.frontends.keras.dealt import probing
from kps.frontends.keras.dealt.backends import native
from kps.frontends.keras.dealt.regions import Region
from kps.frontends.keras.replica import has_plain_step, replica_of
from kps.runtime import session
from kps.training import strategies

backend = keras_native.backend
_DRAWS_IN_A_CALL = 1024
_UNDIVIDED = (
    "Every worker computes the whole of each batch in %s, since %s. The result is that of one "
    "process, but comes no sooner."
)


class _Rows(NamedTuple):
    """This worker's rows of a tensor. In a trace of TensorFlow's, these may be tensors."""

    start: Any
    stop: Any
    length: Any
    workers: Any

    def own(self, whole: Tensor) -> Tensor:
        def backward(upstream: list[Tensor]) -> list[Tensor]:
            return [self.joined(upstream[0]) / backend.cast(self.workers, _dtype(whole))]

        return _with_gradient(lambda x: x[self.start : self.stop], backward, whole)

    def joined(self, own: Tensor) -> Tensor:
        def backward(upstream: list[Tensor]) -> list[Tensor]:
            return [self.own(upstream[0]) * backend.cast(self.workers, _dtype(own))]

        return _with_gradient(self._gathered, backward, own)

    def _gathered(self, own: Tensor) -> Tensor:
        """Sums the parts, padded with zeros. Unlike a gather, that fixes no worker in a trace."""
        dtype, rest = _dtype(own), ops.shape(own)[1:]
        own = own if "float" in dtype or dtype == "int64" else backend.cast(own, "int32")
        before, after = (
            backend.cast(ops.zeros((count, *rest)), _dtype(own))
            for count in (self.start, self.length - self.stop)
        )
        padded = ops.reshape(native.concatenated([before, own, after]), (self.length, *rest))
        (whole,) = tensors.run(backend, Request(Op.SUM, [padded], "the outputs of a model"))
        return backend.cast(whole, dtype)


class Gathering:
    """Runs one model's steps in that way."""

    def __init__(self, model: Any, trains: bool) -> None:
        self._model, self._name = model, "train_step" if trains else "test_step"
        self._is_custom = trains and not has_plain_step(model)
        self._verdicts: dict[str, Region | str] = {}  # For each kind of call: how, or why not.
        self._strategy = strategies.averaging(backend, Options())
        # These are of the step that is running or being traced.
        self._place: Any = None
        self._salt: Tensor = None
        self._calls, self._is_inside, self._averages = 0, False, False

    @not_rewritten
    def attach(self, place: Tensor, salt: Tensor, stack: contextlib.ExitStack) -> None:
        """Surrounds one step. The shape of `place` has its start, stop, rows and workers."""
        replica = replica_of(self._model)
        self._place, self._salt, self._calls = tuple(ops.shape(place))[:4], salt, 0
        for layer in replica.layers():
            if isinstance(layer, keras.Model):
                handler = functools.partial(self._call, layer)
                stack.enter_context(hooks.around(layer, "call", handler))
        # The script may clip or read its gradients, so they are averaged before it gets them.
        distributors = replica.distributors()
        self._averages = self._is_custom and all(each.strategy.is_exact for each in distributors)
        if self._averages:
            weights = [weight for weight in self._model.weights if "float" in weight.dtype]
            stack.enter_context(native.averaging_in_step(weights, self._average))
            for each in distributors:
                stack.enter_context(hooks.replaced(each, "is_averaged", True))
        stack.callback(self._finish)

    def _finish(self) -> None:
        obstacles = [verdict for verdict in self._verdicts.values() if isinstance(verdict, str)]
        if not self._calls and session.rank() == 0:
            cause = obstacles[0] if obstacles else "it calls no keras.Model on the batch"
            session.warn_once(_UNDIVIDED % (self._name, cause))
        self._place = self._salt = None

    def _average(self, gradients: list[Tensor], variables: list[Any]) -> list[Tensor]:
        return self._strategy.average(gradients, variables)[0]

    @not_rewritten
    def _call(self, model: Any, plain: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or not (region := self._region_for(model, plain, args, kwargs)):
            return plain(*args, **kwargs)
        leaves, known = keras.tree.flatten((args, kwargs)), probing.rows_of((args, kwargs))
        length = next(ops.shape(leaf)[0] for leaf in leaves if probing.has_rows(leaf, known))
        start, stop, whole, workers = self._place
        rows = _Rows(length * start // whole, length * stop // whole, length, workers)

        def own(leaf: Any) -> Any:
            return _with_mask(rows.own, leaf) if probing.has_rows(leaf, known) else leaf

        def joined(leaf: Any) -> Any:
            return _with_mask(rows.joined, leaf) if ops.is_tensor(leaf) else leaf

        self._calls += 1
        args, kwargs = keras.tree.map_structure(own, (args, kwargs))
        with hooks.replaced(self, "_is_inside", True), contextlib.ExitStack() as stack:
            stack.enter_context(region.drawing_apart(self._salt + self._calls, _DRAWS_IN_A_CALL))
            region.join_statistics(stack)
            if self._averages:
                weights = [weight for weight in model.trainable_weights if "float" in weight.dtype]
                stack.enter_context(native.averaging_in_call(weights, self._average))
            outputs = plain(*args, **kwargs)
        return keras.tree.map_structure(joined, outputs)

    def _region_for(self, model: Any, plain: Any, args: Any, kwargs: Any) -> Region | None:
        rows, whole = probing.rows_of((args, kwargs)), self._place[2]
        if internals.is_symbolic() or (rows is not None and rows < _known(whole)):
            return None  # Some worker could be left with no row.
        leaves = keras.tree.flatten((args, kwargs))
        forms = [len(x.shape) if ops.is_tensor(x) else isinstance(x, bool) and x for x in leaves]
        if (key := f"{id(model)} {forms}") not in self._verdicts:
            with hooks.replaced(self, "_is_inside", True):
                obstacle = probing.of_call(model, plain, args, kwargs)
            with native.concretely():
                self._verdicts[key] = (
                    f"in {model.name!r}, {obstacle}" if obstacle else Region(model)
                )
        return verdict if isinstance(verdict := self._verdicts[key], Region) else None


def _known(number: Any) -> int:
    return number if isinstance(number, int) else 2


def _dtype(tensor: Tensor) -> str:
    return backend.spec(tensor).dtype


def _with_gradient(forward: Any, backward: Any, tensor: Tensor) -> Tensor:
    if "float" not in keras.backend.standardize_dtype(tensor.dtype):
        return forward(tensor)
    assert backend.autodiff
    return backend.autodiff.with_gradient(lambda given: [forward(given[0])], backward, [tensor])[0]


def _with_mask(change: Any, tensor: Tensor) -> Tensor:
    changed = change(tensor)
    if (mask := internals.mask_of(tensor)) is not None:
        internals.set_mask(changed, change(mask))
    return changed
