"""Logical shards under `kps.distribute()`, for the modes in which no step is made together.

Shard i has the i-th part of each of the whole job's batches.
"""

from collections.abc import Iterator
from typing import Any

from kps.dealing.division import Division, Portion
from kps.dealing.walk import Batch, Source
from kps.errors import ConfigError
from kps.frontends import arrays, shards
from kps.frontends.keras.dealt import sources
from kps.frontends.keras.logical.inputs import Inputs
from kps.runtime import session

_NO_STREAM = (
    "In local and asynchronous mode, kps.distribute() needs data that can be read again from any "
    "worker's place, and this cannot.\n  Pass arrays, a PyDataset, a DataLoader with no generator "
    "of its own, or a tf.data.Dataset of the usual steps. Or use kps.shard."
)


class Whole(Inputs):
    batch, shares_seed = 1, True  # Its batches do not depend on the number of shards.

    def __init__(self, given: Inputs) -> None:
        self._given, self.hooks, self.seed, self.fixed = given, given.hooks, given.seed, given.fixed
        job, source = session.current(), given.as_given()
        if source.has_memory:
            raise job.fail(ConfigError(_NO_STREAM))
        first = source.first(0) if source.is_indexed else next(source.open(0, 0), None)
        leaves = sources.leaves_of(first.take(0, first.rows)) if first else []
        looks = [look and f"{look} of {source.length}" for look in arrays.fingerprints(leaves)]
        self.origin = shards.Origin(None, job.size, job.generation, looks)

    def shard(self, index: int, division: Division, share: sources.Share) -> Source:
        portion = Portion(index, index, division.shards)
        return _Parts(self._given.as_given(portion.of), portion)


class _Parts(Source):
    has_memory = False

    def __init__(self, whole: Source, portion: Portion) -> None:
        self._whole, self._portion = whole, portion
        self.length, self.is_indexed = whole.length, whole.is_indexed

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        return map(self._part, self._whole.open(seed, start))

    def first(self, seed: int) -> Batch | None:
        return (batch := self._whole.first(seed)) and self._part(batch)

    def _part(self, batch: Batch) -> Batch:
        first, last = self._portion.of(batch.rows)

        def take(start: int, stop: int) -> Any:
            return batch.take(first + start, first + stop)

        return Batch(last - first, take)
