"""What a dealt step needs from each of Keras's back ends. `native` is the one in use."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any, Protocol

from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.frontends.keras import internals

Context = contextlib.AbstractContextManager[object]
# Returns the workers' mean of some variables' gradients.
Average = Callable[[list[Tensor], list[Any]], list[Tensor]]


class Native(Protocol):
    def converted(self, leaf: Any) -> Tensor:
        """Returns an array of any framework as one that a step takes."""

    def concatenated(self, tensors: list[Tensor]) -> Tensor:
        """Joins their rows. Unlike `keras.ops`, it takes any kind of tensor and keeps its dtype."""

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Returns zeros for which a step needs no other compilation than for its own results."""

    def copier(self, variables: list[Any]) -> Callable[[], list[Tensor]]:
        """Returns what takes their values in a form that the next step leaves alone."""

    def assigner(self, variables: list[Any]) -> Callable[[Array], None]:
        """Returns what sets them from one vector. Both may run in each step, and so are quick."""

    def apply(self, optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> None:
        """Makes an update as Keras's own step does."""

    def spec_of(self, part: Any) -> Any:
        """Returns what to trace a step with in advance, so that it fits any share of a batch."""

    def concretely(self) -> Context:
        """Computes values, with no gradient, even while a step is being traced."""

    def drawing_apart(self, salt: Tensor) -> Context:
        """Makes the framework's own random generator differ from the other workers'."""

    def averaging_in_step(self, variables: list[Any], average: Average) -> Context:
        """Surrounds a custom step, which is to get averaged gradients from its framework."""

    def averaging_in_call(self, variables: list[Any], average: Average) -> Context:
        """Does that around each divided call instead, where a step cannot be watched."""


native: Native = importlib.import_module(f"{__name__}.{internals.BACKEND}")
