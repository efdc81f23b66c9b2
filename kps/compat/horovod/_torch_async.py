"""Horovod's calls for PyTorch that return a handle."""

from collections.abc import Iterable
from typing import Any

import torch

from kps.collectives import groups, scattering
from kps.collectives.objects import checked_name
from kps.collectives.request import Request, Tensor
from kps.compat import _shared, _torch
from kps.compat._handles import Handle, poll, reducing, synchronize
from kps.compat._reduction import Reduction
from kps.compat._shared import Compression
from kps.compat.horovod._job import Average, global_process_set, group_of
from kps.engine.library import Op

__all__ = [
    "allgather_async",
    "allreduce_async",
    "allreduce_async_",
    "alltoall_async",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather_async",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter_async",
    "poll",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]


def reduction(
    average: bool | None,
    op: object = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
    compression: object = Compression.none,
) -> Reduction:
    """From the arguments that the forms of `allreduce` share, in their order."""
    chosen, group = _shared.chosen_op(op, average), group_of(process_set)
    return Reduction(chosen, compression, prescale_factor, postscale_factor, group)


def scattered(
    op: object = Average,
    process_set: object = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: object = Compression.none,
) -> Reduction:
    """The same for `reducescatter`."""
    _shared.chosen_op(op, None, "mean sum min max")
    return reduction(None, op, prescale_factor, postscale_factor, process_set, compression)


def allreduce_async(
    tensor: Any, average: bool | None = None, name: str | None = None, *args: Any, **options: Any
) -> Handle:
    return reducing(tensor, reduction(average, *args, **options), name)


def allreduce_async_(
    tensor: Any, average: bool | None = None, name: str | None = None, *args: Any, **options: Any
) -> Handle:
    return reducing(tensor, reduction(average, *args, **options), name, in_place=True)


def grouped_allreduce_async(tensors: Iterable[Tensor], *args: Any, **options: Any) -> Handle:
    return allreduce_async(list(tensors), *args, **options)


def grouped_allreduce_async_(tensors: Iterable[Tensor], *args: Any, **options: Any) -> Handle:
    return allreduce_async_(list(tensors), *args, **options)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: object, process_set: object = global_process_set
) -> Any:
    """Its handle is a function that returns the result."""
    divides, merged = _shared.chosen_op(op, None, "mean sum") == "mean", tensor.coalesce()

    def finish(indices: list[Tensor], values: list[Tensor]) -> Tensor:
        whole = values[0] / len(group_of(process_set)) if divides else values[0]
        return torch.sparse_coo_tensor(indices[0].T, whole, tensor.shape, check_invariants=False)

    return Handle(
        [_gather(t, name, process_set) for t in (merged.indices().T, merged.values())], finish
    ).result


def reducescatter_async(tensor: Any, name: str | None = None, *args: Any, **options: Any) -> Handle:
    return reducing(tensor, scattered(*args, **options), name, scatters=True)


def grouped_reducescatter_async(tensors: Iterable[Tensor], *args: Any, **options: Any) -> Handle:
    return reducescatter_async(list(tensors), *args, **options)


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: object = global_process_set
) -> Handle:
    return Handle([_gather(tensor, name, process_set)], lambda result: result[0])


def grouped_allgather_async(
    tensors: Iterable[Tensor], name: str | None = None, process_set: object = global_process_set
) -> Handle:
    return Handle(
        [_gather(t, name, process_set) for t in tensors], lambda *results: [r for (r,) in results]
    )


def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: object = global_process_set,
) -> Handle:
    _, request = scattering.alltoall_request(tensor.detach(), splits, name, group_of(process_set))
    return Handle([request], lambda result: (result[1], result[0]))


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: object = global_process_set,
) -> Handle:
    return Handle([_broadcast(tensor, root_rank, name, process_set)], lambda result: result[0])


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: object = global_process_set,
) -> Handle:
    request = _broadcast(tensor, root_rank, name, process_set)
    return Handle([request], lambda result: _torch.overwritten(tensor, result[0]))


def _gather(tensor: Tensor, name: str | None, process_set: object) -> Request:
    own, group = torch.atleast_1d(tensor.detach()), groups.checked(group_of(process_set))
    return Request(Op.GATHER, [own], "allgather", checked_name(name), group=group)


def _broadcast(tensor: Tensor, root_rank: int, name: str | None, process_set: object) -> Request:
    group = groups.checked(group_of(process_set))
    root, name = group.place_of(root_rank), checked_name(name)
    return Request(Op.BROADCAST, [tensor.detach()], "broadcast", name, root, group=group)
