"""`kps.collectives.backend.Autodiff` for JAX, which has no sparse gradients."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kps.collectives.request import Request, Tensor
from kps.engine.library import Op
from kps.ops.jax import exchange, internals


def with_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], inputs: Sequence[Tensor]
) -> list[Tensor]:
    if not internals.is_tracing():
        return list(forward(list(inputs)))
    function = jax.custom_vjp(lambda given: forward(list(map(jnp.asarray, given))))
    function.defvjp(lambda given: (function(given), None), lambda _, up: (backward(up),))
    return list(function(list(inputs)))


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
