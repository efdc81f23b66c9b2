"""The optimizer that applies the workers' mean change to the shared model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from kps.engine.arrays import Array
from kps.log import logger

RATE, MOMENTUM = 0.7, 0.7
_TINY_RATE = 0.05


class Outer(Protocol):
    def step(self, values: Sequence[Array], gradients: Sequence[Array]) -> list[Array]:
        """The new values. It leaves its arguments as they are."""

    def state(self) -> list[Array]: ...

    def set_state(self, arrays: Sequence[Array]) -> None: ...


class Recipe(NamedTuple):
    """
    Attributes:
        description: Equal on workers whose optimizers are.
        make: One for a part of the model, from its values.
    """

    description: str
    make: Callable[[Sequence[Array]], Outer]


def check_rate(kind: type, rate: object) -> None:
    """SGD's usual rates, and so the frameworks' defaults, are for gradients."""
    if kind.__name__ == "SGD" and isinstance(rate, float) and rate < _TINY_RATE:
        logger.warning(
            "The outer SGD has a rate of %.2g, so the shared model takes only that part of what "
            "the workers learn. Its rate should be near 1.",
            rate,
        )


class Nesterov:
    """Keras's SGD with `nesterov=True`. In NumPy, its bits are the same on any hardware."""

    def __init__(self, values: Sequence[Array]) -> None:
        self._velocities = list(map(np.zeros_like, values))

    def step(self, values: Sequence[Array], gradients: Sequence[Array]) -> list[Array]:
        pairs = zip(self._velocities, gradients, strict=True)
        self._velocities = [MOMENTUM * velocity - RATE * gradient for velocity, gradient in pairs]
        rows = zip(values, self._velocities, gradients, strict=True)
        return [value + MOMENTUM * velocity - RATE * gradient for value, velocity, gradient in rows]

    def state(self) -> list[Array]:
        return list(map(np.asarray, self._velocities))

    def set_state(self, arrays: Sequence[Array]) -> None:
        self._velocities = list(arrays)


DEFAULT = Recipe("the default outer optimizer", Nesterov)
