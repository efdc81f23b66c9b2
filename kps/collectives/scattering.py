"""The collectives that give each worker a result of its own."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from kps.collectives import groups, tensors
from kps.collectives.backend import Backend, not_rewritten
from kps.collectives.objects import checked_name
from kps.collectives.request import Request, Tensor
from kps.engine.library import SCATTER, Op
from kps.errors import ConfigError
from kps.runtime import session
from kps.runtime.groups import Group


@not_rewritten
def alltoall(
    tensor: Any, splits: Any = None, *, name: str | None = None, group: Group | None = None
) -> Any:
    """Cuts `tensor` into a part for each worker, and returns the parts that were cut for this one.

    Differentiable. Every worker must call it, so in `fit` all need equally many batches. It is
    refused under `KPS_MIN_WORKERS`.

    Args:
        tensor: A tensor or an array of any numeric or boolean dtype. It is cut along its first
            dimension, which may differ between workers, except in XLA and `jax.jit`.
        splits: How many rows go to each rank, as a list or a tensor. By default equally many,
            which is the only choice in XLA and under JAX's transformations.
        name: As for `push_pull`.
        group: As for `push_pull`. Its members then count as the ranks, from 0.

    Returns:
        The parts, joined in rank order. `alltoall(splits)` tells how many rows each has.
    """
    return alltoall_with_splits(tensor, splits, name, group)[0]


@not_rewritten
def alltoall_with_splits(
    tensor: Any, splits: Any, name: str | None, group: Group | None
) -> tuple[Tensor, Tensor]:
    """Also gives the rows that came from each rank."""
    backend, request = alltoall_request(tensor, splits, name, group)
    *counts, own = request.tensors
    received: list[Tensor] = []

    def send(values: list[Tensor]) -> list[Tensor]:
        sent = replace(request, tensors=[*counts, *values])
        *received[:], result = tensors.run(backend, sent)
        return [result]

    def backward(upstream: list[Tensor]) -> list[Tensor]:
        back = replace(request, tensors=[*received, *upstream], title="the gradient of alltoall")
        return tensors.run(backend, back)[-1:]

    (result,) = tensors.differentiably(backend, send, backward, [own])
    return result, received[0] if received else _equal_splits(backend, own, len(request.group))


def alltoall_request(
    tensor: Any, splits: Any, name: str | None, group: Group | None
) -> tuple[Backend, Request]:
    backend, own = _with_rows(tensor, "alltoall")
    among, name = groups.checked(group), checked_name(name)
    rows, size = backend.length(own), len(among)
    if splits is None and isinstance(rows, int) and rows % size:
        raise ValueError(
            f"alltoall cannot divide {rows} rows equally among {size} workers. Pass splits."
        )
    if backend.has_fixed_shapes() and not session.current().alone:
        if splits is not None:
            raise TypeError(
                "alltoall takes no splits in XLA or under JAX's transformations, where the length "
                "of its result must be known in advance. Pad the parts to one length, or call it "
                "outside."
            )
        return backend, Request(Op.ALLTOALL, [own], "alltoall", name, group=among)
    if splits is None:
        counts = _equal_splits(backend, own, size)
    elif backend.is_tracing():  # The engine checks them.
        counts = backend.cast(splits, "int32")
    else:
        counts = backend.cast(_checked(splits, rows, size), "int32")
    return backend, Request(Op.ALLTOALLV, [counts, own], "alltoall", name, group=among)


@not_rewritten
def reducescatter(
    tensor: Any, *, op: str = "mean", name: str | None = None, group: Group | None = None
) -> Any:
    """Combines `tensor` over all workers as `push_pull` does, and returns this worker's rows of it.

    Mean and sum are differentiable. Every worker must call it, so in `fit` all need equally many
    batches. It is refused under `KPS_MIN_WORKERS`.

    Args:
        tensor: A tensor or an array, of one shape on all workers. Its dtype is as for `push_pull`.
        op: `"mean"`, `"sum"`, `"min"` or `"max"`.
        name: As for `push_pull`.
        group: As for `push_pull`. Its members then count as the ranks, from 0.

    Returns:
        Part `rank()` of `numpy.array_split(whole, size())`.
    """
    return reducescatter_with(tensor, op, name, 1, group)


@not_rewritten
def reducescatter_with(
    tensor: Any, op: str, name: str | None, slope: float, group: Group | None
) -> Any:
    """`slope` is a factor on the gradient."""
    backend, request = reducescatter_request(tensor, op, name, group)
    rows = backend.length(request.tensors[0])

    def reduce(values: list[Tensor]) -> list[Tensor]:
        whole = tensors.run(backend, replace(request, tensors=values))[0]
        return [own_rows(backend, whole, request.group)]

    def backward(upstream: list[Tensor]) -> list[Tensor]:
        factor = slope / len(request.group) if request.op == Op.MEAN else slope
        return [_gathered(backend, backend.times(upstream[0], factor), rows, request)]

    if request.op not in (Op.SUM, Op.MEAN):
        return reduce([*request.tensors])[0]
    return tensors.differentiably(backend, reduce, backward, [*request.tensors])[0]


def reducescatter_request(
    tensor: Any, op: str, name: str | None, group: Group | None
) -> tuple[Backend, Request]:
    reduction = tensors.reduction_named(op)
    backend, own = _with_rows(tensor, "reducescatter")
    tensors.check_dtype("reducescatter", backend.spec(own).dtype, reduction)
    among, name = groups.checked(group), checked_name(name)
    return backend, Request(reduction, [own], "reducescatter", name, SCATTER, group=among)


def own_rows(backend: Backend, result: Tensor, group: Group) -> Tensor:
    """A copy, so that the rest of the result can be freed."""
    rows, rank, size = backend.length(result), group.rank(), len(group)
    own = result[_start(rank, rows, size) : _start(rank + 1, rows, size)]
    return backend.algebra.concatenate([own], 0)


def _start(rank: int, rows: Any, size: int) -> Any:
    """Of that rank's part. `rows` may be a tensor, which has `abs` but no `min`."""
    each, more = rows // size, rows % size
    return rank * each + (rank + more - abs(rank - more)) // 2


def _gathered(backend: Backend, part: Tensor, rows: Any, scatter: Request) -> Tensor:
    def gather(own: Tensor) -> Tensor:
        title = "the gradient of reducescatter"
        request = Request(Op.GATHER, [own], title, scatter.name, group=scatter.group)
        return tensors.run(backend, request)[0]

    size, join, spec = len(scatter.group), backend.algebra.concatenate, backend.spec(part)
    if not backend.has_fixed_shapes() or rows % size == 0:
        return gather(part)
    most, padding = _start(1, rows, size), backend.cast(np.zeros((1, *part.shape[1:])), spec.dtype)
    padded = gather(join([part, padding], 0)[:most])
    lengths = (_start(rank + 1, rows, size) - _start(rank, rows, size) for rank in range(size))
    return join([padded[rank * most :][:length] for rank, length in enumerate(lengths)], 0)


def _with_rows(tensor: Any, function: str) -> tuple[Backend, Tensor]:
    if session.current().replay:
        raise ConfigError(
            f"kps.{function} cannot run under KPS_MIN_WORKERS, since a lost worker would take its "
            "part of the result with it. Use push_pull or allgather, and take this worker's rows."
        )
    backend, (own,) = tensors.converted([tensor], function)
    if backend.spec(own).shape == ():
        raise ValueError(f"{function} divides a tensor's first dimension, but got a scalar.")
    return backend, own


def _equal_splits(backend: Backend, tensor: Tensor, size: int) -> Tensor:
    return backend.cast(np.ones(size, "int32"), "int32") * (backend.length(tensor) // size)


def _checked(splits: Any, rows: int, size: int) -> list[int]:
    try:
        counts = list(map(operator.index, splits))
    except TypeError:
        raise TypeError(f"splits must be a list of whole numbers, but is {splits!r}.") from None
    if len(counts) != size or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(
            f"splits is {counts}, but must be {size} numbers of 0 or more, one for each "
            f"worker, that add up to the tensor's {rows} rows."
        )
    return counts
