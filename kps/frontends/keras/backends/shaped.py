"""What JAX and torch have in common: every shape is known, and Keras builds before it trains."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kps.collectives import tensors
from kps.collectives.request import IN_FULL, Tensor
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.frontends import hooks, reductions
from kps.frontends.keras import internals
from kps.frontends.reductions import Form, Kind, Mark, Node, Reached, Role
from kps.log import logger


def refuse_replicas(model: Any) -> None:
    if (found := keras.distribution.distribution()) is not None:
        raise ConfigError(
            f"kps cannot work under keras.distribution.{type(found).__name__}.\n  Remove it, and "
            "start one process for each GPU, as `kps run -n N` does."
        )


def spec_of(source: Any, x: Any) -> None:
    return None


def build(*_: Any) -> None:
    pass


watch_build = build


def signature(data: Any) -> Any:
    return [(tuple(leaf.shape), str(leaf.dtype)) for leaf in _tensors_in(data)]


def rows_in(batch: Any) -> float:
    return float(next((len(x) for x in _tensors_in(batch) if len(x.shape)), 1))


def size(tensor: Tensor) -> float:
    return float(math.prod(tensor.shape))


def sample(variables: list[Any], strides: list[int]) -> Tensor:
    parts = (v.value.reshape(-1)[::n] for v, n in zip(variables, strides, strict=True))
    return keras.ops.concatenate([keras.ops.cast(part, "float32") for part in parts])


def piece(weight: Any, count: int) -> Any:
    made = keras.Variable("zeros", (0,), weight.dtype, trainable=False, name=weight.name)
    internals.held_shape.set(made, (count,))
    return made


def drop_pieces(pieces: list[Any]) -> None:
    for each in pieces:
        internals.held_value.set(each, None)


@contextlib.contextmanager
def scratch(variables: Sequence[Any] = ()) -> Iterator[Any]:
    """Opens a scope that takes all assignments, and is then dropped."""
    scope = keras.StatelessScope(collect_losses=True, initialize_variables=False)
    scope.state_mapping = {id(variable): variable.value for variable in variables}
    if outer := internals.stateless_scope():
        scope.state_mapping |= outer.state_mapping
    with scope:
        yield scope


def isolate(model: Any, stack: contextlib.ExitStack) -> None:
    """Keeps a trial from changing the model."""
    stack.enter_context(scratch([*model.variables, *model.metrics_variables]))
    for layer in internals.layers_of(model):
        for losses in (internals.losses_override, internals.added_losses):
            stack.enter_context(hooks.replaced(layer, losses.name, []))
        stack.enter_context(hooks.replaced(layer, internals.added_ids.name, set()))
        if isinstance(layer, keras.layers.BatchNormalization):  # Or no row would be its own.
            moments = layer.moving_mean.value, layer.moving_variance.value
            stack.enter_context(internals.moments.around(layer, lambda *_, m=moments: m))


def updated(model: Any, data: Any, variables: list[Any], values: list[Tensor]) -> Tensor:
    """Returns the sum of what a trial forward pass makes of the variables, from `values`."""
    with scratch() as scope, tensors.pretending(lambda _, tensor: tensor):
        for pair in zip(variables, values, strict=True):
            scope.add_update(pair)
        model(keras.utils.unpack_x_y_sample_weight(data)[0], training=True)
        return sum(variable.value.sum() for variable in variables)


class Analysis:
    """Finds out how a step's values add up over the rows, by recording the step twice.

    Attributes:
        recording: The framework's module of that name.
        isolate: The function of that name, or one that does more.
    """

    recording: Any
    isolate: Any

    def __init__(self, step: Callable[..., None], data: Any, length: int, model: Any) -> None:
        self._step, self._model, self._kinds = step, model, [Kind(Form.UNKNOWN)] * length
        self._rows = max(int(rows_in(data)), 2)  # A length of 1 is a special case to many ops.
        try:
            once, twice = (self._record(data, times * self._rows) for times in (1, 2))
            with self.recording.concretely():
                kinds = reductions.kinds_of_terms(once, twice)
        except Exception:
            logger.debug("The step cannot be recorded for batches of other lengths.", exc_info=True)
            return
        self._kinds = kinds if len(kinds) == length else self._kinds
        self._data = [node for node in once if node.role == Role.DATA]

    def counts(self, data: Any, rows: float) -> Iterator[tuple[Tensor, bool]]:
        known: dict[Node, Any] = {}
        for form, count in ((kind.form, kind.count) for kind in self._kinds):
            if form in (Form.FIXED, Form.SUM):
                yield (IN_FULL if form == Form.SUM else None), True
            elif form != Form.MEAN or count is None:
                yield reductions.positive(rows), form == Form.MEAN
            else:
                known = known or dict(zip(self._data, _repeated(data, self._rows), strict=True))
                found = keras.ops.cast(reductions.value_of(count, known), "float32").reshape(())
                yield reductions.positive(keras.ops.stop_gradient(found) * rows / self._rows), True

    def _record(self, data: Any, rows: int) -> list[Node]:
        def function(mark: Mark, *leaves: Tensor) -> None:
            def stand_in(op: Op, tensor: Tensor) -> Tensor:
                return mark(Role.GATHERED if op == Op.GATHER else Role.SHARED, tensor)

            def reach(values: Sequence[Tensor]) -> None:
                for value in values:
                    mark(Role.TERM, value)
                raise Reached

            given = iter(leaves)
            batch = keras.tree.map_structure(lambda x: x if x is None else next(given), data)
            with contextlib.ExitStack() as stack:
                stack.enter_context(contextlib.suppress(Reached))
                stack.enter_context(tensors.pretending(stand_in))
                type(self).isolate(self._model, stack)
                self._step(batch, reach)

        return list(self.recording.record(function, _repeated(data, rows)))


def _tensors_in(data: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(data) if leaf is not None]


def _repeated(data: Any, rows: int) -> list[Tensor]:
    leaves = map(keras.ops.convert_to_tensor, _tensors_in(data))
    return [leaf[np.arange(rows) % len(leaf)] if leaf.ndim else leaf for leaf in leaves]
