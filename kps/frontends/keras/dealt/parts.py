"""The ways in which a worker makes its part of a step, and the choice between them.

| Way | When | A worker computes |
| --- | --- | --- |
| `ByRows` | Keras's own step, with terms that add up | All of the step, on its rows |
| `ByPieces` | The same, with `micro_batch_size` | Its pieces in turn, and then one update |
| `ByCalls` | Any other step | Its rows in each call of a model, and the rest in full |
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kps.dealing import chance
from kps.dealing.walk import Batch
from kps.frontends.keras import internals
from kps.frontends.keras.dealt.backends import native
from kps.frontends.keras.dealt.gathering import Gathering
from kps.frontends.keras.dealt.metric_sums import MetricSums
from kps.frontends.keras.dealt.regions import Region
from kps.frontends.keras.dealt.sources import leaves_of
from kps.frontends.keras.step import Part, Step
from kps.frontends.keras.tables import keys, links
from kps.replica.interface import Logs

Call = Callable[[Any], Any]  # Runs the model's train or test function on one argument.


class Share(NamedTuple):
    """This worker's rows of one batch, which `workers` share. `seed` is the batch's own."""

    batch: Batch
    start: int
    stop: int
    workers: int
    seed: int


class Way:
    """Leaves the step as it is, which suits a job of one.

    Attributes:
        unit: Workers are dealt multiples of so many rows.
        sums: Joins the workers' metrics, if each has seen only its own rows.
    """

    unit = 1
    sums: MetricSums | None = None

    def __init__(self, step: Step) -> None:
        self._step, self._model = step, step.model
        self._has_tables = bool(links.tables_in(self._model))

    def wanted(self, start: int, stop: int, rows: int) -> tuple[int, int]:
        """Returns the rows that a worker must load, given those that it is dealt."""
        return start, stop

    def make(self, share: Share, call: Call) -> Logs:
        """Makes this worker's part of one step, outside any trace."""
        logs: Logs = call(self.part(share))
        if self.sums:
            self.sums.count_call()
        return logs

    def part(self, share: Share) -> Part:
        batch = share.batch.take(*self.wanted(share.start, share.stop, share.batch.rows))
        if self._has_tables:
            keys.check(self._model, keras.utils.unpack_x_y_sample_weight(batch)[0])
        salt = np.array(chance.derived(share.seed, share.start) >> 2, "int32")
        return Part(converted(batch), salt)

    def examples(self, share: Share) -> Iterator[Part]:
        """Yields each kind of argument that `make` passes, to be traced in that order."""
        yield self.part(share)

    def run(self, part: Part) -> Any:
        """Is the step, as it runs or is traced."""
        return self._step.plain(part.batch)


class ByRows(Way):
    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self.sums, self._region = MetricSums(step), Region(step.model)

    def run(self, part: Part) -> Any:
        with self._region.drawing_apart(part.salt), contextlib.ExitStack() as stack:
            self._region.join_statistics(stack)
            return self._step.weighed(part.batch)[0]


class ByCalls(Way):
    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._gathering = Gathering(step.model, step.trains)

    def wanted(self, start: int, stop: int, rows: int) -> tuple[int, int]:
        return 0, rows

    def part(self, share: Share) -> Part:
        # JAX knows shapes when it traces, and TensorFlow can leave them open.
        place = np.zeros((share.start, share.stop, share.batch.rows, share.workers, 0), "float32")
        part = super().part(share)._replace(place=place)
        if internals.BACKEND != "tensorflow" or not self._model.jit_compile:
            return part
        # In XLA an exchange needs its shapes in the trace. This constant keeps traces apart.
        return part._replace(more=str([leaf.shape for leaf in leaves_of(part.batch)]))

    def run(self, part: Part) -> Any:
        with contextlib.ExitStack() as stack:
            self._gathering.attach(part.place, part.salt, stack)
            return self._step.plain(part.batch)


def converted(batch: Any) -> Any:
    return keras.tree.map_structure(lambda x: x if x is None else native.converted(x), batch)


def with_rows(batch: Batch, indices: Sequence[int]) -> Any:
    """Returns a batch made of the first row, which is 0, and the last, which is 1."""
    first, last = (converted(batch.take(row, row + 1)) for row in (0, batch.rows - 1))

    def stacked(*two: Any) -> Any:
        if two[0] is None or not len(two[0].shape):
            return two[0]
        return native.concatenated([two[i] for i in indices])

    return keras.tree.map_structure(stacked, first, last)
