"""What the adapters for PyTorch have in common."""

from collections.abc import Iterable
from typing import Any

import torch

from kps.collectives.gradients import Options
from kps.collectives.request import Tensor
from kps.frontends.torch import optimizer as _optimizer
from kps.frontends.torch.variables import broadcast_variables

Named = Iterable[tuple[str, Tensor]] | None


def distribute(
    optimizer: Any, named: Named, options: Options, passes: int, overlap: str = "backward"
) -> Any:
    if passes < 1:
        raise ValueError(f"backward_passes_per_step must be 1 or more, but is {passes}.")
    names = list(named or ())
    if not all(isinstance(each, tuple) for each in names):
        raise ValueError("named_parameters must hold pairs, as model.named_parameters() does.")
    choices = ("sync", None, overlap)
    return _optimizer.distribute(optimizer, options, *choices, names=names, passes=passes)


def overwritten(tensor: Tensor, value: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.copy_(value)


def broadcast_parameters(params: Any, root_rank: int) -> None:
    broadcast_variables(params, root_rank, None)


def broadcast_optimizer_state(optimizer: Any, root_rank: int) -> None:
    broadcast_variables(optimizer, root_rank, None)
