"""The batches of one `fit` or `evaluate` that neither loses workers nor resumes."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kps.collectives.objects import survey
from kps.frontends import shards
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native
from kps.frontends.keras.replica import replica_of
from kps.replica.interface import Call
from kps.runtime import session


class Feed:
    """Reads the data through Keras's own iterator, so that every kind of input works.

    Args:
        data: The arguments `x`, `y` and `sample_weight`.
        options: Further arguments of `fit` that concern the data.
    """

    is_stale = False

    def __init__(
        self, model: Any, data: Any, batch_size: int | None, steps: int | None, **options: Any
    ) -> None:
        self._model, self._runner, self.x = model, replica_of(model).runner, data[0]
        options |= dict(zip(("x", "y", "sample_weight"), data, strict=True))
        options |= {"batch_size": batch_size, "steps_per_epoch": steps}
        options["steps_per_execution"] = model.steps_per_execution
        if internals.BACKEND == "tensorflow":
            options["distribute_strategy"] = model.distribute_strategy
        self._source = internals.EpochIterator(**options)
        self._peeked: Iterator[Call] | None = None

    @property
    def length(self) -> int | None:
        return self._source.num_batches  # type: ignore[no-any-return]

    @property
    def spec(self) -> Any:
        return native.spec_of(self._source, self.x)

    def rewind(self) -> None:
        """Lets Keras build the model from the data, and goes back to the first batch."""
        # A worker with no batch builds from another's `example` instead.
        if internals.BACKEND == "tensorflow" or self.length != 0 or not session.has_peers():
            internals.symbolic_build(self._model)(iterator=self._source)
        self._source.reset()

    def example(self) -> Any:
        """Returns zeros like another worker's batch, if this one has none. All workers call it."""
        if not any(survey("the question of who has no batch", self.length == 0).values()):
            return None
        batch = next(iter(internals.numpy_batches(self._source.data_adapter)()), None)
        own = batch and keras.tree.map_structure(_zeros_like, batch)
        found = [each for each in survey("an example of a batch", own).values() if each is not None]
        return found[0] if found and batch is None else None

    def peek(self) -> Any:
        """Returns the first batch of the next epoch, or None. That epoch still has it."""
        self._peeked = calls = self._calls()
        if not (call := next(calls, None)):
            return None
        batch = next(rest := self._runner.singles(call.batches), None)
        batches = rest if batch is None else itertools.chain([batch], rest)
        self._peeked = itertools.chain([call._replace(batches=batches)], calls)
        return batch

    @contextlib.contextmanager
    def epoch(self) -> Iterator[Iterator[Call]]:
        calls, self._peeked = self._peeked or self._calls(), None
        self._runner.find_variables_again()
        with self._source.catch_stop_iteration():
            yield calls

    def end_epoch(self) -> None:
        """Keras's iterator has told the data of that."""

    def catch_up(self, epochs_done: int) -> None:
        """Such a job has no newcomer."""

    def compare(self, is_whole: bool = True) -> None:
        shards.compare_orders(self.x, is_whole)

    def _calls(self) -> Iterator[Call]:
        shards.begin_pass(self.x)
        # Older versions of Keras give a call one number, and newer ones its first and its last.
        for *numbers, given in self._source:
            yield Call(numbers[0], numbers[-1], self._runner.open(given))


def _zeros_like(leaf: Any) -> Any:
    if leaf is None:
        return None
    return np.zeros([1, *leaf.shape[1:]][: leaf.ndim], keras.backend.standardize_dtype(leaf.dtype))
