"""A Keras optimizer as the outer one of `mode="local"`."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kps.engine.arrays import Array
from kps.local.outer import Recipe, check_rate


def recipe_for(given: Any) -> Recipe:
    """It is only a pattern: each part of the model gets a copy."""
    optimizer = keras.optimizers.get(given) if isinstance(given, str) else given
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            "outer_optimizer must be a Keras or torch optimizer, such as keras.optimizers.SGD(0.7, "
            f"momentum=0.9, nesterov=True), but is {given!r}."
        )
    kind, config = type(optimizer), optimizer.get_config()
    check_rate(kind, config.get("learning_rate"))
    told = {key: value for key, value in config.items() if key != "name" and value is not None}
    return Recipe(f"{kind.__name__} {told}", functools.partial(_Outer, kind, config))


class _Outer:
    def __init__(self, kind: Any, config: dict[str, Any], values: Sequence[Array]) -> None:
        self._weights = [keras.Variable(value, dtype=value.dtype.name) for value in values]
        self._optimizer = kind.from_config(dict(config))
        self._optimizer.build(self._weights)

    def step(self, values: Sequence[Array], gradients: Sequence[Array]) -> list[Array]:
        _assign(self._weights, values)
        self._optimizer.apply(list(map(keras.ops.convert_to_tensor, gradients)), self._weights)
        return _values(self._weights)

    def state(self) -> list[Array]:
        return _values(self._optimizer.variables)

    def set_state(self, arrays: Sequence[Array]) -> None:
        _assign(self._optimizer.variables, arrays)


def _values(variables: Sequence[Any]) -> list[Array]:
    return [np.array(variable.numpy()) for variable in variables]


def _assign(variables: Sequence[Any], arrays: Sequence[Array]) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array.copy())
