"""`kps.collectives.backend.Autodiff` for JAX, which has no sparse gradients."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kps.collectives.request import Request, Tensor
from kps.engine.library import Op
from kps.ops.jax import exchange, internals

# Set once Optax is wrapped. It gives `OwnStep.crossing_factor`, when the step runs.
crossing_factor: Callable[[], Tensor] | None = None


def with_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], inputs: Sequence[Tensor]
) -> list[Tensor]:
    if not internals.is_tracing():
        return list(forward(list(inputs)))
    function = jax.custom_vjp(lambda given: forward(list(map(jnp.asarray, given))))
    function.defvjp(lambda given: (function(given), None), lambda _, up: (_weighed(backward, up),))
    return list(function(list(inputs)))


def _weighed(backward: Callable[..., Any], upstream: list[Tensor]) -> list[Tensor]:
    if not crossing_factor:
        return list(backward(upstream))

    def times(factor: Tensor, gradient: Tensor) -> Tensor:
        is_float = gradient is not None and jnp.issubdtype(gradient.dtype, jnp.floating)
        return (gradient * factor).astype(gradient.dtype) if is_float else gradient

    factor = crossing_factor()
    return [times(1 / factor, g) for g in backward([times(factor, g) for g in upstream])]


def zeros_unless(condition: Tensor, tensor: Tensor) -> Tensor:
    return jnp.where(condition, tensor, 0)


def reduce_scatter(request: Request, like: Tensor) -> Tensor:
    def run(op: Op, own: Tensor) -> Tensor:
        return exchange.run([dataclasses.replace(request, op=op, tensors=[own])]).tensors[0][0]

    lengths = run(Op.GATHER, jnp.array([len(like)], "int32"))
    return jax.lax.dynamic_slice_in_dim(
        run(request.op, *request.tensors), lengths[: request.group.rank()].sum(), len(like)
    )


def rows_of(gradient: Tensor) -> None:
    return None


def from_rows(indices: Tensor, rows: Tensor, variable: Any) -> Tensor:
    return jnp.zeros(variable.shape, rows.dtype).at[indices].set(rows)
