"""`kps.collectives.backend.Backend` for torch. A variable is anything with a tensor as `value`."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kps.collectives.backend import Autodiff, Spec
from kps.collectives.request import Tensor
from kps.ops.numpy import backend as _numpy
from kps.ops.torch import algebra as algebra
from kps.ops.torch import autodiff as _autodiff
from kps.ops.torch import exchange, started

flatten, run_if, is_tracing = _numpy.flatten, _numpy.run_if, _numpy.is_tracing
has_fixed_shapes, length = _numpy.has_fixed_shapes, len
start, wait, run = exchange.start, exchange.wait, exchange.run
autodiff: Autodiff = _autodiff


def claims(values: Sequence[Any]) -> bool:
    return any(isinstance(_held(value), torch.Tensor) for value in values)


def convert(value: Any) -> Tensor | None:
    if not isinstance(held := _held(value), torch.Tensor):
        array = _numpy.convert(held)
        return None if array is None else torch.tensor(array)
    if held.layout != torch.strided or held.is_nested or held.is_quantized or held.is_meta:
        return None
    return held if held is value else held.detach().clone()


def spec(value: Any) -> Spec:
    if not isinstance(held := _held(value), torch.Tensor):
        return _numpy.spec(held)
    return Spec(started.name_of(held.dtype), held.dtype.itemsize, tuple(held.shape))


def cast(value: Any, dtype: str, like: Any = None) -> Tensor:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    if is_dense and started.name_of(value.dtype) == dtype:
        return value
    tensor = torch.as_tensor(held.copy() if type(held := _held(value)) is np.ndarray else held)
    tensor = tensor.to_dense() if tensor.layout != torch.strided else tensor
    if held is value:
        return tensor.to(getattr(torch, dtype))
    return tensor.detach().to(getattr(torch, dtype), copy=True)


def times(gradient: Tensor, factor: Tensor) -> Tensor:
    return gradient * factor


def fingerprint(variable: Any) -> bytes:
    return hashlib.sha256(exchange.bytes_of(_held(variable))).digest()


def _held(value: Any) -> Any:
    return value if isinstance(value, torch.Tensor) else getattr(value, "value", value)
