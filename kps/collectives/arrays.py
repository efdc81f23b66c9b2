"""One exchange of NumPy arrays in the current job."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kps.engine.arrays import Array, ArrayExchange, run_prepared
from kps.engine.exchange import Buffer, request_for
from kps.engine.library import DTYPES, CRequest, Op
from kps.errors import KpsError
from kps.runtime import session
from kps.runtime.groups import EVERYONE, Group


def exchange(
    op: Op,
    arrays: Sequence[Array],
    *,
    root: int | None = None,
    group: Group = EVERYONE,
    meanwhile: Callable[[], None] | None = None,
    **options: Any,
) -> dict[int, Array]:
    """The arguments and result are `ArrayExchange`'s. `root` is a rank that it needs."""
    job = session.current()
    if job.alone:
        return {i: array.copy() for i, array in enumerate(arrays)}

    def once() -> dict[int, Array]:
        with job.explaining(KpsError):
            started = ArrayExchange(job.engine, op, arrays, group=group.native, **options)
            if meanwhile:
                meanwhile()
            return started.result()

    return job.together(options["title"], once, root, group.key)


def reduce_plain(op: Op, array: Array, name: str) -> Array | None:
    """`push_pull` of one array, in a few microseconds of Python. None if it needs more care."""
    job, flags = session.current(), array.flags
    request = _request(op, name, array.dtype, array.shape)
    if request is None or job.alone or not (flags.c_contiguous and flags.aligned):
        return None

    def once() -> Array:
        try:
            return run_prepared(job.engine, request, array)
        except KpsError:
            job.check()
            raise

    return job.together("push_pull", once)


@functools.lru_cache(1024)
def _request(op: Op, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> CRequest | None:
    has_op = dtype.name in DTYPES and not (op == Op.MEAN and dtype.kind == "i")
    if not (has_op and dtype.isnative and shape and all(shape)) or dtype.name == "bfloat16":
        return None  # The last has no buffer that Python knows.
    buffer = Buffer(None, 0, 0, math.prod(shape) * dtype.itemsize, dtype.name, shape)
    return request_for(op, [buffer], title="push_pull", name=name)
