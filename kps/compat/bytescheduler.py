"""`import kps.compat.bytescheduler as bsc` replaces `bytescheduler.pytorch.horovod`."""

from typing import Any

from kps.compat import _torch
from kps.frontends.torch.optimizer import distributor_of
from kps.runtime import session as _session

__all__ = ["ScheduledOptimizer", "init"]


def init() -> None:
    _session.init()


# An update is made when its parameters are next read, so kps needs no count of the steps.
def ScheduledOptimizer(model: Any, hvd_opt: Any, num_steps: int = 10**6) -> Any:
    if not (found := distributor_of(hvd_opt)):
        raise TypeError(
            "ScheduledOptimizer takes what kps.compat.horovod.torch.DistributedOptimizer returns, "
            f"but got a plain {type(hvd_opt).__name__}."
        )
    return _torch.distribute(hvd_opt, None, found.options, found.group.passes, "forward")
