"""How parameters and their state lie in memory."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from kps.collectives.request import Tensor


def laid_like(parameter: Tensor, value: Any) -> Any:
    """State travels in the order of its indices, but a fused optimizer goes by that of memory."""
    is_alike = torch.is_tensor(value) and value.shape == parameter.shape and not value.is_sparse
    if not is_alike or parameter.is_contiguous() or value.stride() == parameter.stride():
        return value
    return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def lay_out_state(optimizer: Any) -> None:
    for parameter, state in optimizer.state.items():
        if torch.is_tensor(parameter) and not parameter.is_contiguous():
            state.update({key: laid_like(parameter, value) for key, value in state.items()})


def overlapping(variables: Iterable[Any]) -> tuple[str, str] | None:
    """Returns the names of two that share memory."""
    places = sorted(
        (str(x.device), x.data_ptr(), x.data_ptr() + _extent(x), each.name)
        for each in variables
        if (x := each.value).data_ptr()
    )
    pairs = itertools.pairwise(places)
    return next(((a[3], b[3]) for a, b in pairs if a[0] == b[0] and b[1] < a[2]), None)


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize)
