"""Exchanges of NumPy arrays, which need no framework."""

import collections
import ctypes
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kps.engine.engine import Engine
from kps.engine.exchange import Buffer, Exchange
from kps.engine.library import GATHERS, CRequest, Op, Outcome

Array = NDArray[Any]
_DONE = int(Outcome.DONE)
# malloc maps a block of over 32 MiB afresh, and its page faults take as long as the exchange. So
# the memory of the last such result that was dropped is used again.
_REUSED_BYTES = range(32 << 20, (256 << 20) + 1)
_spare: collections.deque[Array] = collections.deque(maxlen=1)


class ArrayExchange(Exchange):
    """Starts when it is made. Call `result` or `joined` exactly once.

    Args:
        arrays: For a reduction, all of one dtype.
        outputs: Where the results go, which may be `arrays` themselves. New arrays by default.
    """

    def __init__(
        self,
        engine: Engine,
        op: Op,
        arrays: Sequence[Array],
        *,
        outputs: Sequence[Array] | None = None,
        **options: Any,
    ) -> None:
        self._gathers = op in GATHERS
        inputs = [np.require(array, requirements=("C", "A")) for array in arrays]
        # A gather's are never written.
        self._outputs = inputs if self._gathers else list(outputs or map(np.empty_like, inputs))
        wholes = self._outputs if op == Op.BROADCAST else inputs  # With spans, they differ.
        buffers = [
            Buffer((a, b), a.ctypes.data, b.ctypes.data, whole.nbytes, a.dtype.name, whole.shape)
            for a, b, whole in zip(inputs, self._outputs, wholes, strict=True)
        ]
        super().__init__(engine, op, buffers, **options)

    def result(self) -> dict[int, Array]:
        """The outputs by position or, for a gather, each contributor's array by rank."""
        if not self._gathers:
            with self:
                return dict(enumerate(self._outputs))
        whole, counts = self.joined()
        ends = itertools.accumulate(counts.values())
        return {
            rank: whole[end - counts[rank] : end] for rank, end in zip(counts, ends, strict=True)
        }

    def joined(self) -> tuple[Array, dict[int, int]]:
        """In place of `result`, for a gather: all rows, and how many of them each rank gave."""
        with self:
            (address, counts), like = self.gathered(), self._outputs[-1]
            shape = sum(counts.values()), *like.shape[1:]
            if not (size := math.prod(shape) * like.itemsize):
                return np.empty(shape, like.dtype), counts
            memory = _Memory(address, size)
            self.release_with(memory)
        return np.asarray(memory).view(like.dtype).reshape(shape), counts


class _Memory:
    """The engine's. An array that is made from this keeps it alive."""

    def __init__(self, address: int, size: int) -> None:
        form = {"version": 3, "typestr": "|u1", "shape": (size,)}
        self.__array_interface__ = form | {"data": (address, False)}


def run_prepared(engine: Engine, request: CRequest, array: Array) -> Array:
    """For an aligned, contiguous array, with a request that was made for any like it."""
    output = _reusable(array) if array.nbytes in _REUSED_BYTES else np.empty_like(array)
    # Not an Exchange yet, since making one takes as long as a small exchange.
    engine.in_flight[id(output)] = memory = array, output
    try:
        handle = engine.library.kps_try(engine.handle, request, _address(array), _address(output))
    except BaseException as interruption:
        engine.interrupted(interruption)
        raise
    if handle != _DONE:
        with Exchange.resumed(engine, handle, memory):
            pass
    engine.in_flight.pop(id(output), None)
    return output


def _reusable(like: Array) -> Array:
    try:
        block = _spare.pop()
    except IndexError:
        block = None
    if block is None or block.nbytes != like.nbytes:
        block = np.empty(like.nbytes, np.uint8)
    owner = (ctypes.c_char * block.nbytes).from_buffer(block.data)  # Every view keeps it alive.
    weakref.finalize(owner, _spare.append, block)
    return np.ndarray(like.shape, like.dtype, memoryview(owner))


def _address(array: Array) -> int:
    if array.flags.writeable:  # This way takes a third of the time.
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return int(array.ctypes.data)
