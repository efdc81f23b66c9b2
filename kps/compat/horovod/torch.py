"""`import kps.compat.horovod.torch as hvd` replaces `horovod.torch`."""

from collections.abc import Iterable
from typing import Any

from kps.collectives import scattering as _scattering
from kps.collectives import tensors as _collectives
from kps.collectives.request import Tensor
from kps.compat import _shared, _torch
from kps.compat._shared import Compression
from kps.compat.horovod import _job, _torch_async
from kps.compat.horovod._job import *  # noqa: F403
from kps.compat.horovod._job import Average, global_process_set
from kps.compat.horovod._torch_async import *  # noqa: F403
from kps.compat.horovod._torch_async import reduction, scattered
from kps.engine.library import Op
from kps.frontends.torch.normalization import SyncBatchNorm
from kps.frontends.torch.variables import broadcast_variables as _broadcast_variables

__all__ = [
    *_job.__all__,
    *_torch_async.__all__,
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
    "allgather",
    "allreduce",
    "allreduce_",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_reducescatter",
    "reducescatter",
]


# Groups and the predivide factor steer how Horovod gets a result, and do not change it.
def DistributedOptimizer(
    optimizer: Any,
    named_parameters: _torch.Named = None,
    compression: object = Compression.none,
    backward_passes_per_step: int = 1,
    op: object = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: object = global_process_set,
) -> Any:
    group = _job.group_for_gradients(process_set)
    options = _shared.gradient_options(compression, sparse_as_dense, op, group=group)
    return _torch.distribute(optimizer, named_parameters, options, backward_passes_per_step)


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: object = Compression.none,
    op: object = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> Tensor:
    how = reduction(average, op, prescale_factor, postscale_factor, process_set, compression)
    return how.allreduce([tensor], name)[0]


def allreduce_(
    tensor: Tensor, average: bool | None = None, name: str | None = None, *args: Any, **options: Any
) -> Tensor:
    return grouped_allreduce_([tensor], average, name, *args, **options)[0]


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: object = Compression.none,
    *args: Any,
    **options: Any,
) -> list[Tensor]:
    how = reduction(average, *args, **options | {"compression": compression})
    return how.allreduce(list(tensors), name)


def grouped_allreduce_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    *args: Any,
    **options: Any,
) -> list[Tensor]:
    listed = list(tensors)
    results = reduction(average, *args, **options).allreduce([t.detach() for t in listed], name)
    return list(map(_torch.overwritten, listed, results))


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: object = Compression.none,
    *args: Any,
    **options: Any,
) -> Tensor:
    return scattered(*args, **options | {"compression": compression}).reducescatter(tensor, name)


def grouped_reducescatter(tensors: Iterable[Tensor], *args: Any, **options: Any) -> list[Tensor]:
    return [reducescatter(tensor, *args, **options) for tensor in tensors]


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: object = global_process_set,
) -> Any:
    both = _scattering.alltoall_with_splits(tensor, splits, name, _job.group_of(process_set))
    return both[0] if splits is None else both


def grouped_allgather(tensors: Iterable[Tensor], *args: Any, **options: Any) -> list[Tensor]:
    return [allgather(tensor, *args, **options) for tensor in tensors]


def allgather(
    tensor: Tensor, name: str | None = None, process_set: object = global_process_set
) -> Tensor:
    # Horovod averages the gradients of this and of broadcast.
    return _collectives.allgather_with(tensor, name, Op.MEAN, _job.group_of(process_set))


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: object = global_process_set,
) -> Tensor:
    return _collectives.broadcast_with(tensor, root_rank, name, Op.MEAN, _job.group_of(process_set))


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None, **options: Any) -> Tensor:
    return _torch.overwritten(tensor, broadcast(tensor.detach(), root_rank, name, **options))


def broadcast_parameters(
    params: Any, root_rank: int, process_set: object = global_process_set
) -> None:
    _broadcast_variables(params, root_rank, None, _job.group_of(process_set))


def broadcast_optimizer_state(
    optimizer: Any, root_rank: int, model: Any = None, process_set: object = global_process_set
) -> None:
    """Horovod needs `model` to find sparse parameters, and kps does not."""
    _broadcast_variables(optimizer, root_rank, None, _job.group_of(process_set))
