"""Data in memory: arrays of any framework, lists of rows, frames, and nests of them."""

import hashlib
import math
import re
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kps.frontends.optional import is_tf, tf
from kps.ops.numpy.backend import flatten
from kps.runtime import encoding

_SAMPLED_ROWS, _VALUES_AT_ONCE = 64, 1 << 18


def map_arrays(function: Callable[[Any], Any], data: Any) -> Any:
    """Like `map_structure`, but a list of rows counts as one array, and None is left alone."""
    if data is None:
        return None
    if _is_list_of_rows(data) or not isinstance(data, Mapping | list | tuple):
        return function(data)
    if isinstance(data, Mapping):
        return {key: map_arrays(function, value) for key, value in data.items()}
    parts = [map_arrays(function, item) for item in data]
    return getattr(data, "_make", type(data))(parts)


def _is_list_of_rows(data: Any) -> bool:
    def is_array(value: Any) -> bool:
        return value is None or len(getattr(value, "shape", ())) > 0

    if isinstance(data, tuple):
        return all(np.isscalar(item) for item in data)
    if not isinstance(data, list) or any(is_array(item) for item in data if item is not None):
        return isinstance(data, range)
    return not data or not all(map(is_array, flatten(data[0])[0]))


def leaves(data: Any) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, data)
    return found


def length(leaf: Any) -> int:
    return int(leaf.shape[0]) if hasattr(leaf, "shape") else len(leaf)


def take_rows(leaf: Any, rows: slice) -> Any:
    if is_tf(leaf, "SparseTensor"):
        wanted = range(length(leaf))[rows]
        if wanted.step == 1:
            corner = [wanted.start] + [0] * (leaf.shape.rank - 1)
            return tf.sparse.slice(leaf, corner, [len(wanted), *leaf.shape[1:]])
        leaf = tf.sparse.retain(leaf, leaf.indices[:, 0] % wanted.step == wanted.start)
        steps = tf.constant([wanted.step] + [1] * (leaf.shape.rank - 1), tf.int64)
        return tf.SparseTensor(leaf.indices // steps, leaf.values, [len(wanted), *leaf.shape[1:]])
    if hasattr(leaf, "tocsr"):
        return leaf.tocsr()[rows]
    return getattr(leaf, "iloc", leaf)[rows]


def fingerprints(data: Any) -> list[str]:
    """For each array in `data`, a hash of some rows. Empty where those rows are all alike."""
    return [_fingerprint(leaf) for leaf in leaves(data)]


def unordered_fingerprints(data: Any) -> list[str]:
    """For each array, a hash of all rows that is the same in any order. Empty for a mapped file."""

    def of(leaf: Any) -> str:
        rows = [] if isinstance(leaf, np.memmap) else _rows_of(leaf, None)
        return hashlib.sha256(b"".join(sorted(rows))).hexdigest()[:16] if rows else ""

    return [of(leaf) for leaf in leaves(data)]


def checksum(leaf: Any) -> int:
    """Covers every row of an array that a script can change in place. It is 0 for any other."""
    if hasattr(leaf, "iloc"):
        try:
            leaf = sys.modules["pandas"].util.hash_pandas_object(leaf, index=False).to_numpy()
        except TypeError:  # It has lists or arrays in its cells.
            leaf = leaf.to_numpy()
    leaf = leaf.tocsr().data if hasattr(leaf, "tocsr") else leaf
    if isinstance(leaf, np.memmap) or not (isinstance(leaf, np.ndarray) or hasattr(leaf, "detach")):
        return 0
    total, rows = 0, max(1, _VALUES_AT_ONCE // max(math.prod(leaf.shape[1:]), 1))
    for first in range(0, len(leaf), rows):
        part = np.ascontiguousarray(encoding.to_array(leaf[first : first + rows]))
        total = zlib.crc32(
            repr(part.tolist()).encode() if part.dtype.hasobject else part.tobytes(), total
        )
    return total


def _fingerprint(leaf: Any) -> str:
    if len(set(rows := _rows_of(leaf, _SAMPLED_ROWS))) <= 1:
        return ""
    return hashlib.sha256(b"".join([str(length(_flat(leaf))).encode(), *rows])).hexdigest()[:16]


def _rows_of(leaf: Any, about: int | None) -> list[bytes]:
    """Returns a checksum for each of about so many rows, or of all."""
    is_list = isinstance(leaf := _flat(leaf), list | tuple | range)
    if not (is_list or len(getattr(leaf, "shape", ()))) or hasattr(leaf, "tocsr"):
        return []
    sample = take_rows(leaf, slice(None, None, max(1, length(leaf) // about))) if about else leaf
    if is_list:  # Hosts may keep the same files in different places, and objects at any address.
        rows = (re.sub(r"/[^']*/|0x[0-9a-f]+", "", repr(row)).encode() for row in sample)
    else:
        sample = encoding.to_array(sample)
        rows = (
            repr(row.tolist()).encode() if sample.dtype.hasobject else row.tobytes()
            for row in sample[:, None]
        )
    return [zlib.crc32(row).to_bytes(4) for row in rows]


def _flat(leaf: Any) -> Any:
    if is_tf(leaf, "SparseTensor", "RaggedTensor"):
        return leaf.values if is_tf(leaf, "SparseTensor") else leaf.flat_values
    return leaf
