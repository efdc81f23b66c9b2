"""A module that averages its own gradients."""

from typing import Any

import torch

from kps.collectives.gradients import Options
from kps.frontends.torch import everywhere, stepping  # noqa: F401 - The first hooks the optimizer.
from kps.frontends.torch.reducer import Group
from kps.frontends.torch.variables import Variable, broadcast_variables


class DistributedDataParallel(torch.nn.Module):
    """Starts from rank 0's state. Use it with a plain optimizer.

    Args:
        broadcast_buffers: Whether each training pass starts from rank 0's buffers.
    """

    def __init__(self, module: Any, broadcast_buffers: bool) -> None:
        super().__init__()
        self.module, self.broadcast_buffers = module, broadcast_buffers
        stepping.refuse_elastic()
        broadcast_variables(module, 0, None)
        self._group = Group(Options())
        named = module.named_parameters()
        self._group.adopt(Variable(p, name) for name, p in named if p.is_floating_point())
        self._group.enrol()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trains = self.training and torch.is_grad_enabled()
        if trains and self.broadcast_buffers and (buffers := list(self.module.named_buffers())):
            # Through `data`, since an earlier pass may have kept a buffer for its gradient.
            broadcast_variables([(name, buffer.data) for name, buffer in buffers], 0, None)
        return self.module(*args, **kwargs)

    def no_sync(self) -> Any:
        return self._group.paused()
