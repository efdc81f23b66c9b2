"""What `predict` returns, as plain data that can travel, and joined again."""

from typing import Any, NamedTuple

import keras
import numpy as np

from kps.frontends.optional import is_tf, tf
from kps.runtime import encoding


def packed(outputs: Any) -> tuple[Any, list[Any]]:
    """The nest's outline, and its leaves."""
    leaves = keras.tree.flatten(outputs)
    return keras.tree.pack_sequence_as(outputs, [0] * len(leaves)), list(map(_plain, leaves))


def joined(parts: list[tuple[Any, list[Any]]]) -> Any:
    columns = zip(*(map(_restored, leaves) for _, leaves in parts), strict=True)
    return keras.tree.pack_sequence_as(parts[0][0], list(map(_concatenated, columns)))


@encoding.message
class _Ragged(NamedTuple):
    values: Any
    row_splits: Any


@encoding.message
class _Texts(NamedTuple):
    values: list[bytes]
    shape: tuple[int, ...]


def _plain(leaf: Any) -> Any:
    if is_tf(leaf, "RaggedTensor"):
        return _Ragged(_plain(leaf.values), leaf.row_splits.numpy())
    if is_tf(leaf, "SparseTensor") or hasattr(leaf, "tocsr"):
        raise TypeError("kps.predict cannot join sparse outputs. Have the model make them dense.")
    array = None if leaf is None else encoding.to_array(leaf)
    if array is not None and array.dtype.hasobject:
        return _Texts(array.ravel().tolist(), array.shape)
    return array


def _restored(leaf: Any) -> Any:
    if isinstance(leaf, _Ragged):
        return tf.RaggedTensor.from_row_splits(_restored(leaf.values), leaf.row_splits)
    return np.array(leaf.values, object).reshape(leaf.shape) if isinstance(leaf, _Texts) else leaf


def _concatenated(parts: tuple[Any, ...]) -> Any:
    if parts[0] is None:
        return None
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    if keras.backend.backend() != "tensorflow":
        shapes = sorted({part.shape[1:] for part in parts})
        raise ValueError(f"The batches' outputs cannot be joined: their rows have shapes {shapes}.")
    # As in Keras, for batches that were padded to different lengths.
    dense = [part.shape[1:] for part in parts if isinstance(part, np.ndarray)]
    ranks = [part.ragged_rank for part in parts if not isinstance(part, np.ndarray)]
    ranks += [i for i, sizes in enumerate(zip(*dense, strict=True), 1) if len(set(sizes)) > 1]
    return tf.concat(
        [
            tf.RaggedTensor.from_tensor(part, ragged_rank=max(ranks))
            if isinstance(part, np.ndarray)
            else part
            for part in parts
        ],
        0,
    )
