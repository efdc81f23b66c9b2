"""`kps.collectives.backend.Backend` for JAX. A variable is anything with an array as `value`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kps.collectives.backend import Autodiff, Rebuild, Spec
from kps.collectives.request import Tensor
from kps.ops.jax import algebra as algebra
from kps.ops.jax import autodiff as _autodiff
from kps.ops.jax import exchange, internals
from kps.ops.numpy import backend as _numpy

start, wait, run = exchange.start, exchange.wait, exchange.run
is_tracing, fingerprint = internals.is_tracing, _numpy.fingerprint
has_fixed_shapes, length = internals.is_tracing, len
autodiff: Autodiff = _autodiff


def claims(values: Sequence[Any]) -> bool:
    return is_tracing() or any(isinstance(_held(value), jax.Array) for value in values)


def flatten(nest: Any) -> tuple[list[Any], Rebuild]:
    # JAX would take an ordered dict in its own order, which may differ between workers.
    outer, rebuild = _numpy.flatten(nest)
    leaves, structure = jax.tree.flatten(outer)
    return leaves, lambda values: rebuild(structure.unflatten(values))


def convert(value: Any) -> Tensor | None:
    if isinstance(held := _held(value), jax.Array):
        if jnp.issubdtype(held.dtype, jax.dtypes.extended):
            return None
        return held if held is value else jnp.copy(held)  # A step may be given its memory.
    array = _numpy.convert(held)
    return None if array is None else jnp.asarray(array)


def spec(value: Any) -> Spec:
    return _numpy.spec(_held(value))


def cast(value: Any, dtype: str, like: Any = None) -> Tensor:
    return jnp.asarray(_held(value), dtype)


def times(gradient: Tensor, factor: Tensor) -> Tensor:
    return gradient * jnp.asarray(factor, gradient.dtype)


def run_if(
    condition: Tensor, action: Callable[[], object], otherwise: Callable[[], object] = lambda: None
) -> None:
    """Only outside a trace, where the condition has a value."""
    (action if condition else otherwise)()


def _held(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else getattr(value, "value", value)
