"""`kps.collectives.backend.Algebra` for torch."""

import torch

from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.ops.numpy.algebra import Held

reshape, where, amax, sum, transposed = torch.reshape, torch.where, torch.amax, torch.sum, torch.t
prod, concatenate = torch.prod, torch.cat


class _Cell(Held):
    def write(self, value: Tensor) -> None:
        self.value = value.detach()


def orthonormal(matrix: Tensor) -> Tensor:
    return torch.linalg.qr(matrix)[0]


def constant(array: Array, like: Tensor) -> Tensor:
    return torch.tensor(array, device=like.device)


def cell(first: Array, like: Tensor) -> Held:
    return _Cell(constant(first, like))
