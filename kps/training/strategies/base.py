"""The interface between an optimizer and the way in which its workers train."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from kps.collectives.backend import Backend
from kps.collectives.gradients import Averaged, Options
from kps.collectives.request import Tensor
from kps.local.rounds import Method
from kps.replica.interface import Variable


class Accumulation(Protocol):
    """The gradients of an optimizer that adds up several batches before it updates."""

    def is_due(self) -> Tensor: ...

    def when_due(self, average: Callable[[list[Tensor]], Averaged]) -> Averaged:
        """Returns the mean of the workers' totals if an update is due, or else the batch's own."""


class Started(Protocol):
    """An exchange of gradients, of which some buckets may be under way."""

    def average(self, given: list[Tensor]) -> Averaged: ...

    def start_all(self, given: list[Tensor]) -> list[tuple[list[int], Callable[[], Averaged]]]:
        """Returns, for each bucket, its variables' positions and what waits for their means."""


class Update(NamedTuple):
    """One call of an optimizer.

    Attributes:
        apply: The optimizer's own step, on the gradients that it is given.
        count: What this worker's gradients count for, as in `Request`.
        loss_scale: What they have been multiplied by, if anything.
        started: Their exchange, if the backward pass has begun it.
    """

    gradients: list[Tensor]
    variables: Sequence[Variable]
    apply: Callable[[list[Tensor]], object]
    count: Tensor = None
    loss_scale: Tensor = None
    accumulation: Accumulation | None = None
    started: Started | None = None


class Strategy(abc.ABC):
    """Makes an optimizer's update on several workers.

    Attributes:
        in_step: Whether all workers make each update together.
        is_exact: Whether gradients arrive with all their digits.
        is_attended: As last said to `attend`, where the strategy keeps that.
        method: Only in local mode.
    """

    in_step = is_exact = True
    is_attended = False
    method: Method | None = None

    def __init__(self, backend: Backend, options: Options) -> None:
        self.backend, self.options = backend, options

    @property
    def is_synchronous(self) -> bool:
        """Whether an update exchanges gradients, if only within the host."""
        return self.in_step

    @abc.abstractmethod
    def apply(self, update: Update) -> None: ...

    def attend(self, attends: bool = True) -> None:  # noqa: B027
        """Says whether its caller does between the steps whatever the mode needs."""

    def finish(self) -> None:  # noqa: B027
        """Applies an update that is still in flight."""

    def cannot_overlap(self, reason: str) -> None:  # noqa: B027
        """Says why an update must be complete before the next step."""
