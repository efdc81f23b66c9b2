"""Keras's `adapt` over the data of all workers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kps.collectives import objects
from kps.errors import ConfigError, MismatchError
from kps.frontends.keras.layer_state import LOOKUPS, lookup_of, pack_tokens, unpack_tokens
from kps.frontends.optional import is_tf, tf
from kps.runtime import encoding

_TITLE = "kps.adapt"
# Up to this many values, all workers get them all. Beyond it they get evenly spaced ones, which is
# far finer than the summary that Keras then makes.
_MOST_VALUES = 1 << 22
_NO_DATA = "kps.adapt found no data on any worker."


@encoding.message
class _Moments(NamedTuple):
    shape: tuple[int | None, ...]
    values: int
    mean: Any
    variance: Any


def adapt(layer: Any, data: Any) -> None:
    """Gives `layer`, on every worker, the state that `layer.adapt` finds in all of their data.

    Every worker calls it, with its own part of the data, which may be empty.

    Args:
        layer: A `Normalization`, `Discretization`, `StringLookup`, `IntegerLookup` or
            `TextVectorization`.
        data: An array, a list, a pandas frame or series, or batches: a `tf.data.Dataset`, a
            `PyDataset` or another iterable. Of a batch that is a tuple, the first part counts.
    """
    layers = keras.layers
    if isinstance(layer, layers.Normalization):
        _normalization(layer, data)
    elif isinstance(layer, layers.Discretization):
        _discretization(layer, data)
    elif isinstance(layer, LOOKUPS):
        _vocabulary(layer, data)
    else:
        raise TypeError(
            "kps.adapt takes a Normalization, Discretization, StringLookup, IntegerLookup or "
            f"TextVectorization layer, but got {layer!r}. Adapt any other on the same data on "
            "every worker."
        )


def _batches(data: Any, dtype: str) -> Iterator[Any]:
    if is_tf(data, "data.Dataset"):
        if data.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("kps.adapt got an endless dataset. Pass dataset.take(steps).")
    elif isinstance(data, keras.utils.PyDataset):
        if data.num_batches is None:
            raise ValueError("kps.adapt got an endless PyDataset. Give it a length.")
        data = map(data.__getitem__, range(data.num_batches))
    elif hasattr(data, "shape") or isinstance(data, list | tuple | range):
        are_batches = isinstance(data, list) and data and np.ndim(data[0]) > 1
        data = data if are_batches else [(data,)]
    for batch in data:
        is_loaded = isinstance(batch, list) and batch and hasattr(batch[0], "detach")  # By torch.
        batch = batch[0] if isinstance(batch, tuple) or is_loaded else batch
        if isinstance(batch, dict):
            raise TypeError("kps.adapt got a dict of features. Pass the one that the layer is for.")
        if not is_tf(batch, "Tensor", "RaggedTensor", "SparseTensor", "Variable"):
            batch = encoding.to_array(batch) if hasattr(batch, "detach") else batch
            batch = np.asarray(batch, object if dtype == "string" else dtype)
        if not len(batch.shape) or batch.shape[0]:
            yield batch


def _gathered(layer: Any, report: Any) -> list[Any]:
    reports = objects.survey(f"{_TITLE} of a {type(layer).__name__}", report)
    found = [theirs for theirs in reports.values() if theirs is not None]
    if not found:
        raise ValueError(_NO_DATA)
    return found


def _normalization(layer: Any, data: Any) -> None:
    if layer.input_mean is not None:
        raise ConfigError(f"{layer.name} was given a mean and a variance, so it cannot adapt.")
    if is_tf(data, "data.Dataset") and tf.nest.flatten(data.element_spec)[0].shape.rank <= 1:
        data = data.batch(128)  # As Keras does.
    own = None
    for batch in _batches(data, "float64"):
        values = np.asarray(batch, "float64")
        kept = {axis % values.ndim for axis in layer.axis}
        axes = tuple(axis for axis in range(values.ndim) if axis not in kept)
        shape = tuple(size if axis in kept else None for axis, size in enumerate(values.shape))
        count = int(np.prod([values.shape[axis] for axis in axes]))
        moments = _Moments(shape, count, values.mean(axes), values.var(axes))
        own = _pooled(layer, [own, moments]) if own else moments
    shape, _, mean, variance = _pooled(layer, _gathered(layer, own))
    if not layer.built:
        layer.build(shape)
    if mean.shape != tuple(layer.adapt_mean.shape):
        raise ValueError(
            f"{layer.name} has a mean of shape {layer.adapt_mean.shape}, but the data is {shape}."
        )
    layer.adapt_mean.assign(mean)
    layer.adapt_variance.assign(variance)
    layer.finalize_state()


def _pooled(layer: Any, parts: list[Any]) -> _Moments:
    shapes, counts, means, variances = zip(*parts, strict=True)
    if len(set(shapes)) > 1:
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise MismatchError(f"The data for {layer.name} has the shapes {listed}.")
    mean = np.average(means, 0, counts)
    variance = np.average(np.add(variances, np.subtract(means, mean) ** 2), 0, counts)
    return _Moments(shapes[0], sum(counts), np.asarray(mean), np.asarray(variance))


def _discretization(layer: Any, data: Any) -> None:
    if layer.num_bins is None:
        raise ConfigError(f"{layer.name} was given bin_boundaries, so it cannot adapt.")
    parts = [np.ravel(batch).astype("float32") for batch in _batches(data, "float32")]
    values = np.sort(np.concatenate([np.zeros(0, "float32"), *parts]))
    stride = -(-sum(_gathered(layer, values.size or None)) // _MOST_VALUES)
    layer.reset_state()
    layer.update_state(np.concatenate(_gathered(layer, values[stride // 2 :: stride])))
    layer.finalize_state()


def _vocabulary(layer: Any, data: Any) -> None:
    lookup = lookup_of(layer)
    if not hasattr(lookup, "token_counts"):
        raise ConfigError(f"{layer.name} was given a vocabulary, so it cannot adapt.")
    tables = [lookup.token_counts]
    if weighs := lookup.output_mode == "tf_idf":
        tables.append(lookup.token_document_counts)
    layer.reset_state()
    whole = not isinstance(data, tf.data.Dataset | keras.utils.PyDataset | Iterator)
    for batch in _batches(data, lookup.vocabulary_dtype):
        batch = batch if tf.is_tensor(batch) else tf.constant(batch, lookup.vocabulary_dtype)
        # As in Keras, each value of a plain vector is a document.
        layer.update_state(batch[:, None] if whole and batch.shape.rank == 1 else batch)
    counted = [(pack_tokens(keys), counts) for keys, counts in (t.export() for t in tables)]
    report = (counted, int(lookup.num_documents) if weighs else 0)
    reports = _gathered(layer, report if int(tables[0].size()) or report[1] else None)
    layer.reset_state()
    for theirs, documents in reports:
        for table, (packed, counts) in zip(tables, theirs, strict=True):
            tokens = unpack_tokens(packed)
            table.insert(tokens, table.lookup(tokens) + counts)
        if weighs:
            lookup.num_documents.assign_add(documents)
    layer.finalize_state()
