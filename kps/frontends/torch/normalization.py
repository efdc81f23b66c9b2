"""Batch normalisation for plain PyTorch, with the statistics of the joined batch."""

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from kps.collectives.request import Tensor
from kps.collectives.tensors import push_pull
from kps.runtime import session


class SyncBatchNorm(_BatchNorm):
    """Takes the arguments of `torch.nn.BatchNorm1d`, and inputs of any of its kin."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"SyncBatchNorm needs rows and channels, but got {input.shape}.")

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and session.has_peers()):
            return super().forward(input)
        self._check_input_dim(input)
        values = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
        flat = values.reshape(-1, self.num_features)
        total, count = push_pull([flat.sum(0), flat.new_tensor(len(flat))], op="sum")
        mean = total / count
        # A second exchange, since the mean of squares loses a small variance to rounding.
        squares = push_pull((flat - mean).square().sum(0), op="sum")
        if self.track_running_stats:
            with torch.no_grad():
                self.num_batches_tracked += 1
                rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
                for kept, new in (
                    (self.running_mean, mean),
                    (self.running_var, squares / (count - 1)),
                ):
                    kept += rate * (new - kept)
        values = (values - mean) * torch.rsqrt(squares / count + self.eps)
        values = values * self.weight + self.bias if self.affine else values
        return values.movedim(-1, 1).to(input.dtype)
