"""Batch normalisation for plain PyTorch, with the statistics of the joined batch."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from kps.collectives.request import Tensor
from kps.collectives.tensors import push_pull
from kps.frontends.torch import internals
from kps.frontends.torch.weight import known
from kps.runtime import session
from kps.runtime.groups import Group
from kps.runtime.job import Job

_numbers: weakref.WeakKeyDictionary[Job, Iterator[int]] = weakref.WeakKeyDictionary()


_plain_forward = _BatchNorm.forward


class SyncBatchNorm(_BatchNorm):
    """Takes the arguments of `torch.nn.BatchNorm1d`, and inputs of any of its kin."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if job := session.current_if_any():
            self._kps_number = next(_numbers.setdefault(job, itertools.count(1)))

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"SyncBatchNorm needs rows and channels, but got {input.shape}.")

    def forward(self, input: Tensor) -> Tensor:
        if self.training and session.has_peers():
            return joined(self, input)
        return super().forward(input)


@internals.not_compiled
def joined(layer: Any, input: Tensor, group: Group | None = None) -> Tensor:
    """The output of a batch normalisation `layer` in training, on all workers' inputs together."""
    if (step := session.current().own_step) and step.is_whole:
        return _plain_forward(layer, input)
    layer._check_input_dim(input)
    values = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
    flat = values.reshape(-1, layer.num_features)
    # Workers compare a dict's keys, so those on different branches cannot mix two layers' sums.
    label, sums = _label_of(layer), [flat.sum(0), flat.new_tensor(len(flat))]
    total, count = push_pull({label: sums}, op="sum", group=group)[label]
    mean = total / count
    # A second exchange, since the mean of squares loses a small variance to rounding.
    squares = push_pull((flat - mean).square().sum(0), op="sum", group=group)
    if layer.track_running_stats:
        layer.num_batches_tracked += 1
        rate = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        news = (layer.running_mean, mean), (layer.running_var, squares / (count - 1))
        for kept, new in news:
            kept.data += rate * (new.detach() - kept)
    values = (values - mean) * torch.rsqrt(squares / count + layer.eps)
    values = values if layer.weight is None else values * layer.weight
    values = values if layer.bias is None else values + layer.bias
    return values.movedim(-1, 1).to(input.dtype)


def _label_of(layer: Any) -> str:
    if layer.weight is not None and (weight := known(layer.weight)) and weight.is_active:
        return f"the SyncBatchNorm with {weight.name} of optimizer {weight.owner.number}"
    return f"SyncBatchNorm {getattr(layer, '_kps_number', '')}".strip()
