"""`kps.collectives.backend.Algebra` for NumPy arrays."""

import dataclasses
from typing import Any

import numpy as np

from kps.engine.arrays import Array

reshape, where, amax, sum, transposed = np.reshape, np.where, np.amax, np.sum, np.transpose
prod, concatenate = np.prod, np.concatenate


@dataclasses.dataclass
class Held:
    """A cell where nothing is traced."""

    value: Any

    def read(self) -> Any:
        return self.value

    def write(self, value: Any) -> None:
        self.value = value


def orthonormal(matrix: Array) -> Array:
    return np.linalg.qr(matrix)[0]


def constant(array: Array, like: Array) -> Array:
    return array


def cell(first: Array, like: Array) -> Held:
    return Held(first)
