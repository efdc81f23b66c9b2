"""`kps.collectives.backend.Algebra` for JAX."""

import jax
import jax.numpy as jnp

from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.ops.jax.internals import outside_traces

reshape, where, amax, sum, transposed = jnp.reshape, jnp.where, jnp.amax, jnp.sum, jnp.transpose
prod, concatenate = jnp.prod, jnp.concatenate


class _Cell:
    def __init__(self, first: Array, like: Tensor) -> None:
        with outside_traces():
            self._ref = jax.new_ref(jnp.array(first))

    def read(self) -> Tensor:
        return self._ref[...]

    def write(self, value: Tensor) -> None:
        self._ref[...] = value


cell = _Cell


def orthonormal(matrix: Tensor) -> Tensor:
    return jnp.linalg.qr(matrix)[0]


def constant(array: Array, like: Tensor) -> Tensor:
    return jnp.asarray(array)
