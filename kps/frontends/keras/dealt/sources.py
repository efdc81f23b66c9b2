"""Each kind of input that `fit` takes, as a `Source` of the whole job's batches."""

import functools
import math
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kps.dealing import chance, sketches
from kps.dealing.walk import ENDLESS, Batch, Source
from kps.frontends import arrays
from kps.frontends.keras import internals
from kps.frontends.optional import is_grain, is_tf, tf
from kps.frontends.tensorflow import datasets, iterators

_SAMPLED_ROWS, _SAMPLED_BYTES = 1 << 17, 32 << 20
Share = Callable[[int], tuple[int, int]]


class Input(Source):
    """A source, with what the workers compare before they use it."""

    def evidence(self, first: Batch) -> Any:
        """Returns arrays that must be equal on all workers, besides those of each batch."""
        return ()

    def noisy(self, first: Batch) -> list[bool]:
        """Tells, for each array of a batch's evidence, whether it is augmented at random."""
        return [False] * len(leaves_of(first.evidence))


def all_rows(rows: int) -> tuple[int, int]:
    return 0, rows


def source_of(data: Any, share: Share, **options: Any) -> Input:
    """Chooses the source for the arguments of `fit`.

    Args:
        data: The arguments `x`, `y` and `sample_weight`.
        share: Tells which rows of a batch of so many this worker expects to need.
    """
    x = data[0]
    is_alone = data[1] is None and data[2] is None and not options["class_weight"]
    if isinstance(x, types.GeneratorType) and is_alone:  # Keras's adapter would read some of it.
        return Stream(x, must_be_read=True)
    adapter = _adapter_for(data, options)
    if isinstance(adapter, internals.ArrayAdapter):
        return _Arrays(adapter, options["shuffle"])
    if isinstance(x, keras.utils.PyDataset):
        return _PyDataset(x, options["shuffle"], options["class_weight"])
    if is_tf(x, "data.Dataset"):
        from kps.frontends.keras.dealt import mapped

        return mapped.source_of(internals.tf_batches(adapter)(), share)
    if is_grain(x):
        return _Grain(x) if hasattr(x, "__getitem__") else Stream(x)
    from kps.frontends.keras.dealt import loaders  # Keras takes no other kind.

    return loaders.source_of(x, share)


def dataset_of(data: Any, **options: Any) -> Any:
    """Returns a `tf.data.Dataset` with the steps that Keras adds to it."""
    return internals.tf_batches(_adapter_for(data, options))()


def length_of(dataset: Any) -> int | None:
    count = int(dataset.cardinality())
    return {tf.data.INFINITE_CARDINALITY: ENDLESS, tf.data.UNKNOWN_CARDINALITY: None}.get(
        count, count
    )


def limited(steps: int | None) -> int | None:
    """Applies Keras's limit for debugging runs, in the versions that have one."""
    return min(
        filter(None, (steps, getattr(keras.config, "max_steps_per_epoch", int)())), default=None
    )


def _adapter_for(data: Any, options: dict[str, Any]) -> Any:
    with chance.kept(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`shuffle=True`")  # That is only its default.
        return internals.adapter_for(x=data[0], y=data[1], sample_weight=data[2], **options)


def leaves_of(nest: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]


def whole(batch: Any) -> Batch:
    """Wraps a batch that every worker has loaded."""
    batch = tuple(batch) if isinstance(batch, list) else batch
    batch = keras.tree.map_structure(_with_shape, batch)
    rows = next((arrays.length(leaf) for leaf in leaves_of(batch) if len(leaf.shape)), 0)

    def part(start: int, stop: int, leaf: Any) -> Any:
        has_rows = leaf is not None and len(leaf.shape) and arrays.length(leaf) == rows
        is_cut = has_rows and stop - start < rows
        return arrays.take_rows(leaf, slice(start, stop)) if is_cut else leaf

    def take(start: int, stop: int) -> Any:
        return keras.tree.map_structure(functools.partial(part, start, stop), batch)

    return Batch(rows, take, batch)


def _with_shape(leaf: Any) -> Any:
    return leaf if leaf is None or hasattr(leaf, "shape") else np.asarray(leaf)


class _Arrays(Input):
    is_indexed, has_memory = True, False

    def __init__(self, adapter: Any, shuffle: Any) -> None:
        self._given = internals.array_inputs(adapter)
        self._sliceables = internals.sliceable(self._given)
        self._leaves = keras.tree.flatten(self._sliceables)
        self._rows = arrays.length(leaves_of(self._given)[0])
        self._size, self.length = adapter.batch_size, adapter.num_batches
        self._shuffles = bool(shuffle) and shuffle != "batch"  # That only reorders within a batch.

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        if (first := start * self._size) < self._rows:
            order = np.random.default_rng(seed).permutation(self._rows) if self._shuffles else None
            for begin in range(first, self._rows, self._size):
                rows = min(self._size, self._rows - begin)
                yield Batch(rows, functools.partial(self._take, order, begin))

    def first(self, seed: int) -> Batch | None:
        rows = min(self._size, self._rows)
        return Batch(rows, functools.partial(self._take, None, 0)) if rows else None

    def evidence(self, first: Batch) -> Any:
        leaves = leaves_of(self._given)
        row_bytes = 4 * sum(math.prod(size or 1 for size in leaf.shape[1:]) for leaf in leaves)
        on_disk = any(isinstance(leaf, np.memmap) for leaf in leaves)
        most = 64 if on_disk else min(_SAMPLED_ROWS, _SAMPLED_BYTES // max(row_bytes, 1) + 64)
        sample = self._rows_at(np.arange(0, self._rows, self._rows // most + 1))
        return np.array([self._rows]), sample

    def _take(self, order: Any, begin: int, start: int, stop: int) -> Any:
        start, stop = begin + start, begin + stop
        return self._rows_at(np.arange(start, stop) if order is None else order[start:stop])

    def _rows_at(self, indices: Any) -> Any:
        def rows(leaf: Any) -> Any:
            taken = leaf[indices]
            return leaf.convert_to_numpy(taken) if hasattr(taken, "iloc") else taken

        taken = [None if leaf is None else rows(leaf) for leaf in self._leaves]
        return keras.tree.pack_sequence_as(self._sliceables, taken)


class _Ordered(keras.utils.PyDataset):
    """Some batches of another `PyDataset`, each loaded with a seed of its own."""

    def __init__(self, data: Any, order: Any, seed: int, in_background: bool) -> None:
        settings = (data.workers, data.use_multiprocessing, data.max_queue_size)
        super().__init__(*settings if in_background else ())
        self._data, self._order, self._seed = data, order, seed

    @property
    def num_batches(self) -> int | None:
        return None if self._order[-1] == ENDLESS - 1 else len(self._order)

    def __getitem__(self, position: int) -> Any:
        index = int(self._order[position])
        if self.workers > 1 and not self.use_multiprocessing:  # Threads share the generators.
            return self._data[index]
        with chance.seeded(self._seed, index):
            return self._data[index]


class _PyDataset(Input):
    is_indexed, has_memory = True, False

    def __init__(self, data: Any, shuffle: Any, class_weight: Any) -> None:
        self._data, self._shuffles, self._class_weight = data, shuffle, class_weight
        self.begin_epoch, self.end_epoch = data.on_epoch_begin, data.on_epoch_end  # type: ignore[method-assign]

    @property
    def length(self) -> int:  # type: ignore[override]
        count = self._data.num_batches
        return ENDLESS if count is None else int(count)

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        order: Any = range(self.length)
        if self._shuffles and self.length != ENDLESS:
            order = np.random.default_rng(seed).permutation(self.length)
        return self._load(order[start:], seed, in_background=True)

    def first(self, seed: int) -> Batch | None:
        return next(self._load(range(min(self.length, 1)), seed, in_background=False), None)

    def noisy(self, first: Batch) -> list[bool]:
        if self._data.workers > 1 and not self._data.use_multiprocessing:
            return [True] * len(leaves_of(first.evidence))
        once, again = (leaves_of(batch and batch.evidence) for batch in map(self.first, (0, 0)))
        return list(map(bool, sketches.differing(sketches.of(once), sketches.of(again))))

    def _load(self, order: Any, seed: int, in_background: bool) -> Iterator[Batch]:
        if not len(order):
            return
        ordered = _Ordered(self._data, order, seed, in_background)
        adapter = internals.adapter_for(x=ordered, class_weight=self._class_weight)
        try:
            yield from map(whole, internals.numpy_batches(adapter)())
        finally:
            adapter.on_epoch_end()  # It ends the loading threads or processes.


class Stream(Input):
    """Batches that can only be read in turn. Every worker reads them all."""

    def __init__(self, batches: Any, length: int | None = None, must_be_read: bool = False) -> None:
        self._batches, self.length, self.must_be_read = batches, length, must_be_read

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        return map(whole, chance.apart(self._batches, seed))


class _Grain(Input):
    """A `MapDataset` of batches, whose random steps have seeds of their own."""

    is_indexed, has_memory = True, False

    def __init__(self, data: Any) -> None:
        self._data, self.length = data, len(data)

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        return map(whole, self._data[start:] if start < len(self._data) else ())

    def first(self, seed: int) -> Batch | None:
        return whole(self._data[0]) if self.length else None

    def noisy(self, first: Batch) -> list[bool]:
        return [True] * len(leaves_of(first.evidence))


class TfData(Input):
    def __init__(self, dataset: Any) -> None:
        (options := tf.data.Options()).deterministic = True
        self._dataset, self.length = dataset.with_options(options), length_of(dataset)
        self.must_be_read = datasets.reshuffles_while_read(dataset)

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        return map(whole, self._elements())

    def _elements(self) -> Iterator[Any]:
        iterators.end_in_background(iterator := iter(self._dataset))
        return (keras.tree.map_structure(_for_slicing, element) for element in iterator)

    def evidence(self, first: Batch) -> Any:
        texts = [
            *datasets.source_fingerprints(self._dataset),
            str(datasets.seeds_in(self._dataset)),
        ]
        return [np.array([text]) for text in texts]

    def noisy(self, first: Batch) -> list[bool]:
        return [True] * len(leaves_of(first.evidence))  # Its threads draw in any order.


def _for_slicing(leaf: Any) -> Any:
    """Views a dense tensor as an array, whose slices cost far less."""
    is_plain = isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.string, tf.bfloat16)
    return np.asarray(memoryview(leaf)) if is_plain else leaf
