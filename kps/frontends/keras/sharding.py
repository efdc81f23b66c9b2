"""A worker's part of a `PyDataset`."""

import sys
from typing import Any

import keras

from kps.dealing import chance
from kps.frontends import arrays, shards
from kps.runtime import session


def shard(data: Any) -> Any:
    job, looks = session.current(), _looks(data)
    if job.alone:
        return shards.remembered(data, data, looks)
    shards.check_examples(lambda: _first_batch(data), "first batches")
    part = PyDatasetShard(data, job.rank, job.size, shards.shared_seed())
    return shards.remembered(part, data, looks)


def _first_batch(data: Any) -> list[Any]:
    leaves = keras.tree.flatten(data[0]) if data.num_batches != 0 else []
    return [leaf for leaf in leaves if leaf is not None]


def _looks(data: Any) -> list[str]:
    with chance.seeded():
        return [
            look and f"{look} of {data.num_batches}"
            for look in arrays.fingerprints(_first_batch(data))
        ]


class PyDatasetPart(keras.utils.PyDataset):
    """Some batches of another."""

    def __init__(self, whole: Any, batches: range) -> None:
        super().__init__(whole.workers, whole.use_multiprocessing, whole.max_queue_size)
        self.whole, self._batches = whole, batches

    def __getitem__(self, index: int) -> Any:
        return self.whole[self._batches[index]]

    @property
    def num_batches(self) -> int | None:
        return len(self._batches)

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("This dataset is endless.")
        return self.num_batches

    def on_epoch_begin(self) -> None:
        self.whole.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.whole.on_epoch_end()


class PyDatasetShard(PyDatasetPart, shards.SelfShuffling):
    """While the whole's hooks run, the global generators are the same on all workers."""

    def __init__(self, whole: Any, index: int, count: int, seed: int) -> None:
        super().__init__(whole, range(index, sys.maxsize, count))
        self._seed = seed

    def on_epoch_begin(self) -> None:
        with self._seeded():
            self.whole.on_epoch_begin()

    def on_epoch_end(self) -> None:
        with self._seeded():
            self.whole.on_epoch_end()

    def looks(self) -> list[str]:
        return _looks(self.whole)

    @property
    def num_batches(self) -> int | None:
        whole, own = self.whole.num_batches, self._batches
        return None if whole is None else len(range(own.start, whole, own.step))

    def _seeded(self) -> Any:
        self._seed = chance.derived(self._seed)
        return chance.seeded(self._seed)
