"""How far a `kps.Loop` has come, and what the workers tell each other after each step."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from kps.elastic.preemption import ShutdownRequest
from kps.runtime import encoding

# In place of a step, of a phase and of an epoch.
OPENING, CLOSING, EPOCH_END, AFTER = -1, 2**62, 2**62, 2**62


@encoding.message
class Where(NamedTuple):
    """A place in the script.

    Attributes:
        run: Counts the calls of `epochs`.
        phase: 2p + 1 in the epoch's pass p over some data, and even between passes.
        step: Within a pass, the number of the batch.
    """

    run: int
    epoch: int
    phase: int = 0
    step: int = 0


@encoding.message
class StepReport(NamedTuple):
    """One worker's, after its part of a batch.

    Attributes:
        looks: The batch's size, and sketches that are equal on workers that read the same data.
        trains: As in its `OwnStep`, from which the next four are too.
        values: What the script has logged, each with its count.
        before: If some worker has no rows, a number for each part of the state before the step.
        has_left: Whether the script has left its loop over the batches.
        wants_regrouping: In which generation, or 0.
    """

    looks: list[list[float]]
    trains: bool
    terms: list[list[float]]
    divides_by_all_rows: bool
    divisors: list[float]
    stepped: list[int]
    values: dict[str, list[float]]
    before: dict[str, float]
    busy_seconds: float
    has_left: bool
    shutdown: ShutdownRequest
    wants_regrouping: int


@dataclasses.dataclass
class Progress:
    """The part of the state that is kps's own. It changes only when all workers have met.

    Attributes:
        step: How many batches have been trained on.
        sums: For each pass of the epoch and each logged name: the weighted sum, and its weight.
        opening: The random generators as they were when the present pass began.
        closing: The same after its order was drawn, which is how they are left at its end.
        generators: By their first seeds, the states of the loaders' own generators.
        trail: The `looks` of the pass's latest batch.
        trains: Whether the pass has trained on any batch.
        doubts: In how many steps all workers have divided a sum by the same number, which may thus
            be no count. While it is above 0, they get unequal parts. It is -1 once that is settled.
    """

    step: int = 0
    sums: list[dict[str, list[float]]] = dataclasses.field(default_factory=list)
    opening: Any = None
    closing: Any = None
    generators: dict[int, Any] = dataclasses.field(default_factory=dict)
    trail: list[list[float]] = dataclasses.field(default_factory=list)
    doubts: int = 0
    trains: bool = False

    def begin_pass(self, number: int, opening: Any) -> None:
        self.sums[number:], self.opening, self.trail = [{}], opening, []
        self.trains = False

    def add(self, reports: Iterable[StepReport]) -> None:
        trains = False
        for report in reports:
            trains, self.trail = trains or report.trains, report.looks
            for name, (value, count) in report.values.items():
                total = self.sums[-1].setdefault(name, [0.0, 0.0])
                if count:  # A mean over nothing may not be a number.
                    total[:] = total[0] + value * count, total[1] + count
        self.step, self.trains = self.step + trains, trains or self.trains

    def means(self, number: int) -> dict[str, float]:
        sums = self.sums[min(number, len(self.sums) - 1)] if self.sums else {}
        return {
            name: total / weight if weight else math.nan for name, (total, weight) in sums.items()
        }
