"""Makes any logical shard of the data that a script has passed to `fit` or `evaluate`."""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from kps.dealing.division import Division
from kps.dealing.walk import Batch, Source
from kps.frontends import arrays, shards
from kps.frontends.keras.dealt import sources
from kps.frontends.keras.sharding import PyDatasetShard
from kps.frontends.optional import is_loader, is_tf
from kps.frontends.tensorflow import iterators
from kps.runtime import asking, session

Pick = Callable[[Any], Any]  # Takes the training or the validation rows of x, y and sample_weight.


class Inputs:
    """Data of this worker's own, and the base of those kinds that `kps.shard` may have cut.

    Attributes:
        origin: What `kps.shard` has cut it from, if any other shard can be made of that.
        batch: The batch size, if shards can be made with another. Otherwise 0.
        seed: The script's own seed for its order, if it has one.
        fixed: Whatever else its order depends on, which must be the same on all workers.
        counts: Its numbers that the script may have worked out from the number of workers.
        shares_seed: Whether every shard is to be read with the same seed.
        hooks: The `PyDataset` that is to be told of each epoch, if there is one.
    """

    origin: shards.Origin | None = None
    batch, shares_seed = 0, False
    seed: object = None
    fixed: object = None
    counts: object = None
    hooks: Any = None

    def __init__(self, data: Any, options: dict[str, Any]) -> None:
        self._data, self._options, self._x = data, options, data[0]

    @property
    def workers(self) -> int:
        """The number for which the script has chosen its batch size, if there is an origin."""
        origin = self.origin
        is_older = origin and origin.generation is not session.current().generation
        return origin.workers if origin and is_older else asking.known_size()

    def as_given(self, share: sources.Share = sources.all_rows) -> Source:
        return self._source_of(self._data, share)

    def shard(self, index: int, division: Division, share: sources.Share) -> Source:
        """Only data with an origin has this. `share` tells which rows of a batch are needed."""
        raise NotImplementedError

    def _source_of(self, data: Any, share: sources.Share = sources.all_rows, **more: Any) -> Source:
        return sources.source_of(data, share, **self._options | more)


def inputs_of(data: Any, pick: Pick | None, options: dict[str, Any]) -> Inputs:
    if isinstance(x := data[0], keras.utils.PyDataset):
        return _PyDataset(data, options)
    if is_tf(x, "data.Dataset"):
        return _TfData(data, options)
    if is_loader(x):
        return _Loader(data, options)
    if all(len(getattr(leaf, "shape", ())) for leaf in sources.leaves_of(data)):
        return _Arrays(data, options, pick or tuple)
    return Inputs(data, options)


class _Arrays(Inputs):
    def __init__(self, data: Any, options: dict[str, Any], pick: Pick) -> None:
        super().__init__(data, options)
        self._pick, leaves = pick, sources.leaves_of(data)
        rows, steps = arrays.length(sources.leaves_of(pick(data))[0]), options["steps_per_epoch"]
        self.batch = options["batch_size"] or (-(-rows // steps) if steps and rows else 32)
        self._origins = {id(leaf): found for leaf in leaves if (found := shards.origin_of(leaf))}
        if all(id(leaf) in self._origins for leaf in leaves):
            looks = [look for leaf in leaves for look in self._origins[id(leaf)].looks]
            self.origin = self._origins[id(leaves[0])]._replace(looks=looks)

    @property
    def workers(self) -> int:
        return asking.known_size()  # Their batch size is an argument of this call.

    def as_given(self, share: sources.Share = sources.all_rows) -> Source:
        return self._source_of(self._pick(self._data))

    def shard(self, index: int, division: Division, share: sources.Share) -> Source:
        def cut(leaf: Any) -> Any:
            whole = self._origins[id(leaf)].whole_of(leaf)
            return arrays.take_rows(whole, slice(index, None, division.shards))

        data = self._pick(arrays.map_arrays(cut, self._data))
        return self._source_of(data, batch_size=division.batch)


class _PyDataset(Inputs):
    def __init__(self, data: Any, options: dict[str, Any]) -> None:
        super().__init__(data, options)
        self.origin = shards.origin_of(self._x)
        self.hooks = self.origin.whole_of(self._x) if self.origin else self._x

    def as_given(self, share: sources.Share = sources.all_rows) -> Source:
        return self._without_hooks(self._x)

    def shard(self, index: int, division: Division, share: sources.Share) -> Source:
        return self._without_hooks(PyDatasetShard(self.hooks, index, division.shards, seed=0))

    def _without_hooks(self, part: Any) -> Source:
        """All shards are of one dataset, whose hooks must be called only once."""
        source = self._source_of((part, *self._data[1:]))
        source.begin_epoch = source.end_epoch = lambda: None  # type: ignore[method-assign]
        return source


class _Loader(Inputs):
    def __init__(self, data: Any, options: dict[str, Any]) -> None:
        from kps.frontends.torch import sharding

        super().__init__(data, options)
        self._again, loader = sharding.loader_again, self._x
        self.origin, self.seed = sharding.origin_of(loader), sharding.seed_of(loader)
        self.batch, self.shares_seed = loader.batch_size or 0, sharding.is_stream(loader)
        self._has_memory = sharding.has_memory(loader)

    def as_given(self, share: sources.Share = sources.all_rows) -> Source:
        source = super().as_given(share)
        source.has_memory = self._has_memory
        return source

    def shard(self, index: int, division: Division, share: sources.Share) -> Source:
        loader = self._again(self._x, index, division.shards, division.batch)
        source = self._source_of((loader, *self._data[1:]), share)
        source.has_memory = False
        return source


class _TfData(Inputs):
    def __init__(self, data: Any, options: dict[str, Any]) -> None:
        from kps.frontends.tensorflow import rebuilding

        super().__init__(data, options)
        self._pipeline = pipeline = rebuilding.Pipeline(sources.dataset_of(data, **options))
        self.origin, self.batch, self.seed = pipeline.origin, pipeline.batch, pipeline.seeds
        self.fixed, self.counts = pipeline.fixed, pipeline.counts

    def as_given(self, share: sources.Share = sources.all_rows) -> Source:
        if not self._pipeline.can_be_rebuilt:
            return super().as_given()
        return _Rebuilt(self._pipeline.passes(None))

    def shard(self, index: int, division: Division, share: sources.Share) -> Source:
        return _Rebuilt(self._pipeline.passes((index, division.shards, division.batch)))


class _Rebuilt(Source):
    """A `tf.data.Dataset` that is made anew for each pass, whose seed then decides its order."""

    has_memory = False

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make, self.length = make, sources.length_of(make(0))

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        iterators.end_in_background(iterator := iter(self._make(seed)))
        return map(sources.whole, iterator)
