"""What JAX and torch have in common."""

import math
from typing import Any

import keras
import numpy as np

from kps.engine.arrays import Array
from kps.frontends.keras.backends import native


def copier(variables: list[Any]) -> Any:
    own = [variable for variable in variables if isinstance(variable, keras.Variable)]

    def copies() -> list[Any]:
        taken = iter(native.copies(own))  # The others are torch's buffers and generators.
        return [next(taken) if isinstance(v, keras.Variable) else v.numpy() for v in variables]

    return copies


def assigner(variables: list[Any]) -> Any:
    ends = np.cumsum([math.prod(variable.shape) for variable in variables])

    def assign(vector: Array) -> None:
        for variable, part in zip(variables, np.split(vector, ends), strict=False):
            variable.assign(part.reshape(variable.shape).astype(variable.dtype))

    return assign
