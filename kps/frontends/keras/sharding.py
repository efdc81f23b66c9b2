"""A worker's part of a `PyDataset`."""

import sys
from typing import Any

import keras

from kps.frontends import arrays, shards
from kps.runtime import session


def shard(data: Any) -> Any:
    if session.current().alone:
        return data
    first = arrays.fingerprints(data[0]) if data.num_batches != 0 else []
    shards.check_same(first, "first batches")
    return shards.remembered(PyDatasetShard, data)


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


class PyDatasetShard(PyDatasetPart):
    def __init__(self, whole: Any) -> None:
        super().__init__(whole, range(session.rank(), sys.maxsize, session.size()))

    @property
    def num_batches(self) -> int | None:
        whole, own = self.whole.num_batches, self._batches
        return None if whole is None else len(range(own.start, whole, own.step))
