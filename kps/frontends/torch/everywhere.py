"""Hooks on torch itself, for what goes wrong in a job of several workers without any call of kps.

`kps.init()` imports this whenever torch is imported. It loads the rest only when that is needed.
"""

import functools
import importlib
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from kps.frontends.torch import internals
from kps.runtime import session

LINK = "_kps"  # The attribute of a wrapped optimizer that holds its `Distributor`.


def _hook(name: str) -> Any:
    @internals.not_compiled_lazily
    def hook(optimizer: Any, *_: Any) -> None:
        if session.has_peers() and not session.current().forked and not hasattr(optimizer, LINK):
            getattr(importlib.import_module("kps.frontends.torch.stepping"), name)(optimizer)

    return hook


register_optimizer_step_pre_hook(_hook("before_plain_step"))
register_optimizer_step_post_hook(_hook("after_plain_step"))
_plain_forward = torch.nn.SyncBatchNorm.forward


@functools.wraps(_plain_forward)
def _forward(self: Any, input: Any) -> Any:
    """With no process group, torch's own would use this worker's statistics and say nothing."""
    group = self.process_group or torch.distributed.group.WORLD
    members = getattr(group, "members", None)  # On the "kps" back end, where the CPU will do too.
    is_torchs = group is not None and (members is None or not input.is_cpu)
    if not (self.training and session.has_peers()) or (
        is_torchs and not session.current().own_step
    ):
        return _plain_forward(self, input)
    from kps.frontends.torch import normalization

    return normalization.joined(self, input, members)


torch.nn.SyncBatchNorm.forward = _forward
