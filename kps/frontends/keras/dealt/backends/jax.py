"""`Native` for JAX."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import sparse

from kps.collectives.request import Tensor
from kps.frontends.keras import internals
from kps.frontends.keras.backends.jax import committed
from kps.frontends.keras.dealt.backends.eager import assigner, copier  # noqa: F401
from kps.ops.jax import autodiff
from kps.ops.jax.internals import outside_traces
from kps.runtime import encoding

concretely = outside_traces


def converted(leaf: Any) -> Tensor:
    if hasattr(leaf, "tocoo"):
        return sparse.BCOO.from_scipy_sparse(leaf)
    is_own = isinstance(leaf, jax.Array | sparse.JAXSparse)
    return leaf if is_own else jax.device_put(encoding.to_array(leaf))


def concatenated(tensors: list[Tensor]) -> Tensor:
    is_sparse = isinstance(tensors[0], sparse.BCOO)
    return sparse.bcoo_concatenate(tensors, dimension=0) if is_sparse else jnp.concatenate(tensors)


def zeros(shape: tuple[int, ...], dtype: str) -> Tensor:
    return committed(jnp.zeros(shape, dtype))


def apply(optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> None:
    state, values = ([each.value for each in group] for group in (optimizer.variables, weights))
    values, state = optimizer.stateless_apply(state, gradients, values)
    for pair in zip([*weights, *optimizer.variables], [*values, *state], strict=True):
        internals.stateless_scope().add_update(pair)


def spec_of(part: Any) -> Any:
    return part


def drawing_apart(salt: Tensor) -> Any:
    return contextlib.nullcontext()


def averaging_in_step(*_: Any) -> Any:
    return contextlib.nullcontext()


@contextlib.contextmanager
def averaging_in_call(variables: list[Any], average: Any) -> Iterator[None]:
    """A script may have its own reference to `jax.grad`, so the weights carry the exchange."""
    traced = [variable for variable in variables if isinstance(variable.value, jax.core.Tracer)]
    if not traced or not (scope := internals.stateless_scope()):
        yield
        return
    mapping = scope.state_mapping
    before = [mapping[id(variable)] for variable in traced]
    marked = autodiff.with_gradient(list, lambda upstream: average(upstream, traced), before)
    mapping |= zip(map(id, traced), marked, strict=True)
    yield
    for variable, old, new in zip(traced, before, marked, strict=True):
        if mapping[id(variable)] is new:
            mapping[id(variable)] = old
