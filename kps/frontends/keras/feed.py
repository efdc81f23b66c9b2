"""The batches of one `fit` or `evaluate`, where an epoch may begin late or with another shard."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kps.collectives.objects import survey
from kps.frontends import shards
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native
from kps.frontends.keras.replica import replica_of
from kps.frontends.optional import is_tf
from kps.log import logger
from kps.replica.interface import Call
from kps.runtime import session


class Feed:
    """Reads the data through Keras's own iterator, so that every kind of input works.

    Args:
        data: The arguments `x`, `y` and `sample_weight`.
        options: Further arguments of `fit` that concern the data.
    """

    def __init__(
        self, model: Any, data: Any, batch_size: int | None, steps: int | None, **options: Any
    ) -> None:
        self._model, self._runner, self.x = model, replica_of(model).runner, data[0]
        self._data = dict(zip(("x", "y", "sample_weight"), data, strict=True))
        self._options = options | {"batch_size": batch_size, "steps_per_epoch": steps}
        self._options["steps_per_execution"] = model.steps_per_execution
        if internals.BACKEND == "tensorflow":
            self._options["distribute_strategy"] = model.distribute_strategy
        self._source = internals.EpochIterator(**self._data, **self._options)
        self._shard: tuple[int, int] | None = None  # The rank and size that it was last cut for.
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
        self._peeked = calls = self._calls(0, lambda: None)
        if not (call := next(calls, None)):
            return None
        batch = next(rest := self._runner.singles(call.batches), None)
        batches = rest if batch is None else itertools.chain([batch], rest)
        self._peeked = itertools.chain([call._replace(batches=batches)], calls)
        return batch

    @contextlib.contextmanager
    def epoch(
        self, done: int | None = 0, after_skipping: Callable[[], None] = lambda: None
    ) -> Iterator[Iterator[Call]]:
        """Gives the calls that follow `done` batches, or no call if that is None."""
        calls, self._peeked = self._peeked or self._calls(done, after_skipping), None
        self._runner.find_variables_again()
        with self._source.catch_stop_iteration():
            yield calls

    def follow_membership(self) -> bool:
        """Takes this worker's shard under the present membership. Returns whether that is new."""
        job = session.current()
        if not job.generation or job.generation.number == 1 or self._shard == (job.rank, job.size):
            return False
        if (data := self._cut_again()) is not None:
            self._source = internals.EpochIterator(**self._data | data, **self._options)
        elif not self._shard and job.rank == 0:
            logger.warning(
                "The workers have changed, but this data cannot be divided among them anew, so "
                "epochs may miss or repeat examples. Pass what kps.shard returns straight to fit, "
                "with no validation_split, or shard a tf.data.Dataset."
            )
        self._shard = (job.rank, job.size)
        return data is not None

    def _cut_again(self) -> dict[str, Any] | None:
        if not is_tf(self.x, "data.Dataset"):
            return shards.cut_again(self._data)
        from kps.frontends.tensorflow.sharding import follows_membership

        return dict(self._data) if follows_membership(self.x) else None

    def _calls(self, done: int | None, after_skipping: Callable[[], None]) -> Iterator[Call]:
        if done is None:
            return
        # Older versions of Keras give a call one number, and newer ones its first and its last.
        for *numbers, given in self._source:
            call = Call(numbers[0], numbers[-1], self._runner.open(given))
            calls_to_skip = (done - call.first) // self._source.steps_per_execution
            if calls_to_skip < 1 or not list(self._runner.singles(call.batches)):
                yield call
            elif calls_to_skip == 1:
                after_skipping()


def _zeros_like(leaf: Any) -> Any:
    if leaf is None:
        return None
    return np.zeros([1, *leaf.shape[1:]][: leaf.ndim], keras.backend.standardize_dtype(leaf.dtype))
