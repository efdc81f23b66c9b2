"""The step of a `kps.Loop` that this worker is in, as optimizers and layers see it."""

import dataclasses
from typing import Any

from kps.errors import ConfigError


@dataclasses.dataclass
class OwnStep:
    """
    Attributes:
        rows: Those of this worker's part.
        all_rows: Those of the batch.
        is_whole: Whether every worker has all rows, since there are too few for each owner of
            sharded state to have its own.
        count: What the part counts for in the mean of the gradients.
        is_weighed: Whether the script has said that.
        trains: Whether gradients have been computed.
        terms: Where kps has read the loss: the count of each of its terms.
        divides_by_all_rows: Whether one of those is a sum over the size of the whole batch.
        divisors: What each sum in the loss was divided by.
        stepped: The optimizers that have made an update, by their place in the state.
        means: Values that were computed in this step, each with what it is a mean over.
        optax_values: How many numbers Optax was given, as gradients and as its state.
    """

    rows: int
    all_rows: int
    count: float
    is_whole: bool = False
    is_weighed: bool = False
    trains: bool = False
    terms: list[list[float]] = dataclasses.field(default_factory=list)
    divides_by_all_rows: bool = False
    divisors: list[float] = dataclasses.field(default_factory=list)
    stepped: set[int] = dataclasses.field(default_factory=set)
    means: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    optax_values: int = 0

    def count_for(self, name: str, value: float) -> float:
        """What a logged value is a mean over, if the script has not said."""
        if self.is_weighed:
            return self.count
        means = {repr(float(mean)): float(count) for mean, count in self.means}
        if (known := means.get(repr(value))) is not None:
            return known
        if "loss" not in name.lower():
            return self.rows
        return self.count if self.trains else next(iter(means.values()), self.rows)

    def crossing_factor(self) -> float:
        """Scales a gradient on its way to other workers, and divides one that comes from them.

        Each worker's gradients count by its `count` in the end, whichever loss they came from.
        """
        if not self.count:
            raise ConfigError(
                "This worker's rows count for nothing in the loss, but reach the others' losses, "
                "as through batch normalisation.\n  Leave such rows out of the data, or use larger "
                "batches."
            )
        return self.count / self.all_rows
