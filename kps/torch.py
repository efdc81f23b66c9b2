"""Importing this registers the `torch.distributed` back end `"kps"`.

import kps.torch

torch.distributed.init_process_group("kps")
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.optim.optimizer import register_optimizer_step_post_hook

from kps.frontends import hooks
from kps.frontends.torch import internals
from kps.frontends.torch.distributed import joining
from kps.frontends.torch.distributed.process_group import NAME, ProcessGroup
from kps.runtime import session

__all__: list[str] = []


def _monitored_barrier(
    plain: Any, group: Any = None, timeout: timedelta | None = None, *args: Any, **kwargs: Any
) -> None:
    """torch allows it only for Gloo."""
    if isinstance(own := group or dist.group.WORLD, ProcessGroup):
        own.monitored_barrier(timeout)
    else:
        plain(group, timeout, *args, **kwargs)


def _allow_cpu(plain: Any, ddp: Any, module: Any) -> None:
    """torch's `SyncBatchNorm` needs a GPU, and on the CPU kps's takes its place."""
    if not isinstance(ddp.process_group, ProcessGroup):
        plain(ddp, module)


@internals.not_compiled_lazily
def _keep_work(plain: Any, joinable: Any) -> Any:
    """DDP holds only the C++ half of this work until the backward pass."""
    work = plain(joinable)
    if isinstance(group := getattr(joinable, "join_process_group", None), ProcessGroup):
        group.kept_work = work or group.kept_work
    return work


def _count_step(optimizer: Any, *_: Any) -> None:
    job = session.current_if_any()
    if job and not (job.alone or job.forked or hooks.linked(optimizer)):
        job.engine.count_step()


dist.Backend.register_backend(NAME, joining.create, extended_api=True, devices=["cpu", "cuda"])
for _module in (dist, dist.distributed_c10d):
    hooks.patch(_module, "init_process_group", joining.init_process_group)
    hooks.patch(_module, "monitored_barrier", _monitored_barrier)
hooks.patch(torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", _allow_cpu)
hooks.patch(Join, "notify_join_context", _keep_work)
register_optimizer_step_post_hook(_count_step)
