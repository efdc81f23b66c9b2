"""`import kps.compat.byteps.torch as bps` replaces `byteps.torch`."""

from typing import Any

from kps.collectives.objects import broadcast_object
from kps.collectives.request import Tensor
from kps.compat import _shared, _torch
from kps.compat._handles import Handle, poll, reducing, synchronize
from kps.compat._reduction import Reduction
from kps.compat._shared import Compression
from kps.compat._torch import broadcast_optimizer_state, broadcast_parameters
from kps.runtime import session as _session
from kps.runtime.asking import size
from kps.runtime.session import local_rank, local_size, rank, shutdown

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "declare",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]


def init(lazy: bool = True) -> None:
    _session.init()


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: _torch.Named = None,
    compression: object = Compression.none,
    backward_passes_per_step: int = 1,
) -> Any:
    options = _shared.gradient_options(compression, False, None)
    return _torch.distribute(optimizer, named_parameters, options, backward_passes_per_step)


def declare(name: str) -> None:
    """BytePS gives names their keys in advance. kps matches them as they come."""


# The version and the priority steer how BytePS gets a result, and do not change it.
def push_pull(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: object = Compression.none,
) -> Tensor:
    return Reduction(_shared.chosen_op(None, average), compression).allreduce([tensor], name)[0]


def push_pull_async(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> Handle:
    return reducing(tensor, Reduction(_shared.chosen_op(None, average)), name)


def push_pull_async_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> Handle:
    return reducing(tensor, Reduction(_shared.chosen_op(None, average)), name, in_place=True)


def push_pull_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> Tensor:
    return _torch.overwritten(tensor, push_pull(tensor.detach(), average, name))
