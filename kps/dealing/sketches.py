"""Finds out whether the workers read the same data, from a few numbers for each array.

A sketch is a random projection, and no hash, since machines may round their preprocessing
differently.
"""

import functools
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from kps.engine.arrays import Array
from kps.runtime import encoding

VALUE, TOLERANCE, VARIES = range(3)
_MOST_COLUMNS, _ROUNDING = 32, 2e-6


def of(arrays: Sequence[Any]) -> Array:
    """Returns a row for each array, with the three columns named above."""
    return np.array([_sketch(_numbers(array)) for array in arrays]).reshape(-1, 3)


def differing(ours: Array, theirs: Array) -> Array:
    """Returns, for each array, whether two sketches of it differ."""
    found: Array = abs(ours[:, VALUE] - theirs[:, VALUE]) > ours[:, TOLERANCE]
    return found


class Comparison:
    """Judges the differences between the workers' batches during one `fit` or `evaluate`.

    Args:
        noisy: For each array, whether it may differ because it is augmented at random. At least one
            array that tells the rows apart must agree all the same.
    """

    def __init__(self, noisy: Sequence[bool]) -> None:
        self._noisy = np.array(noisy, bool)
        self._has_differed, self._has_varied = np.zeros((2, len(noisy)), bool)

    def note(self, ours: Array, theirs: Array) -> None:
        self._has_differed |= differing(ours, theirs)
        self._has_varied |= ours[:, VARIES] > 0

    def finds_fault(self, is_final: bool) -> bool:
        """Sorted labels may be all alike so far, and so are doubted only at an epoch's end."""
        differed = self._has_differed
        witnesses = ~differed & self._has_varied if is_final else ~differed
        return bool(differed.any() and ((differed & ~self._noisy).any() or not witnesses.any()))


def _numbers(array: Any) -> Array:
    """Returns a matrix with a row for each of the array's, or for each value of a sparse one."""
    if hasattr(array, "tocsr"):
        array = array.tocsr().data
    elif type(array).__name__ in ("RaggedTensor", "SparseTensor"):
        array = getattr(array, "flat_values", array.values)
    elif type(array).__name__ in ("BCOO", "BCSR"):
        array = array.data
    is_narrow = hasattr(array, "detach") and array.is_floating_point()  # NumPy has no bfloat16.
    values = np.atleast_1d(encoding.to_array(array.float() if is_narrow else array))
    values = values.reshape(len(values), values[:1].size)
    values = values[:, :: (values.shape[1] // _MOST_COLUMNS) | 1]
    if values.dtype.kind in "OSU":  # Hosts may keep the same files in different places.
        texts = (re.sub(r"/[^']*/", "", repr(row)).encode() for row in values.tolist())
        return np.array([zlib.crc32(text) for text in texts])[:, None]
    return values


def _sketch(values: Array) -> tuple[float, float, bool]:
    is_exact = values.dtype.kind in "biu"
    with np.errstate(all="ignore"):
        rows = (values.real.astype(float) * _weights(values.shape[1])).sum(axis=1)
        rows = np.where(abs(rows) < 1e100, rows, 0)  # Missing values are often NaN.
    tolerance = (1e-11 if is_exact else _ROUNDING) * float(np.sqrt(np.square(rows).sum()))
    return float((rows * _weights(len(rows))).sum()), tolerance, bool((rows != rows[:1]).any())


@functools.lru_cache(16)
def _weights(count: int) -> Array:
    return np.random.Generator(np.random.PCG64(count)).uniform(0.5, 1.5, count)
