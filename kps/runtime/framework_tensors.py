"""A framework's tensor as plain data and back, so that it travels inside an object as itself.

The frameworks are looked up by name, since this layer must work with none of them installed.
"""

import importlib
import sys
from typing import Any

import numpy as np


def taken_apart(value: Any) -> tuple[Any, ...] | None:
    """Its framework's name and what `put_together` needs, or None if it is no such tensor."""
    torch, tf, jax = map(sys.modules.get, ("torch", "tensorflow", "jax"))
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
        return _torch_taken_apart(torch, value)
    if tf and isinstance(value, tf.Tensor | tf.Variable):
        return "tensorflow", np.asarray(value.numpy())
    if jax and isinstance(value, jax.Array):
        return "jax", np.asarray(value)
    return None


def put_together(framework: str, *parts: Any) -> Any:
    if framework == "tensorflow":
        return importlib.import_module("tensorflow").convert_to_tensor(*parts)
    if framework == "jax":
        return importlib.import_module("jax.numpy").asarray(*parts)
    return _torch_put_together(importlib.import_module("torch"), *parts)


def _torch_taken_apart(torch: Any, tensor: Any) -> tuple[Any, ...]:
    # As bytes, since NumPy lacks some of torch's dtypes.
    def as_bytes(dense: Any) -> tuple[str, list[int], Any]:
        flat = dense.resolve_conj().resolve_neg().contiguous().reshape(-1)
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        return str(dense.dtype).removeprefix("torch."), list(dense.shape), data

    values, indices = tensor.detach().cpu(), None
    if values.layout != torch.strided:
        merged = values.to_sparse_coo().coalesce()
        values, indices = merged.values(), as_bytes(merged.indices())
    form = str(tensor.layout).removeprefix("torch."), list(tensor.shape), tensor.is_cuda
    is_parameter = type(tensor) is torch.nn.Parameter
    return "torch", as_bytes(values), indices, form, tensor.requires_grad, is_parameter


def _torch_put_together(
    torch: Any, values: Any, indices: Any, form: Any, trains: bool, is_parameter: bool
) -> Any:
    def from_bytes(dtype: str, shape: list[int], data: Any) -> Any:
        dense = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        if data.size:
            dense.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
        return dense

    tensor, (layout, shape, was_on_gpu) = from_bytes(*values), form
    if indices:
        tensor = torch.sparse_coo_tensor(from_bytes(*indices), tensor, shape, check_invariants=True)
        tensor = tensor.coalesce().to_sparse(layout=getattr(torch, layout))
    if was_on_gpu and torch.cuda.is_available():
        tensor = tensor.cuda()
    return torch.nn.Parameter(tensor, trains) if is_parameter else tensor.requires_grad_(trains)
