"""A `torch.optim.Optimizer` as the outer one of `mode="local"`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.local.outer import Recipe, check_rate


def recipe_for(optimizer: Any) -> Recipe:
    """It is only a pattern: each part of the model gets one of its class and settings."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"outer_optimizer must be an optimizer, but is {optimizer!r}.")
    kind, settings = type(optimizer), dict(optimizer.defaults)
    check_rate(kind, settings.get("lr"))
    return Recipe(f"{kind.__name__} {settings}", functools.partial(_Outer, kind, settings))


class _Outer:
    def __init__(self, kind: Any, settings: dict[str, Any], values: Sequence[Array]) -> None:
        self._parameters = [torch.tensor(value) for value in values]
        self._optimizer = kind([{"params": self._parameters, "kps_local": True}])
        self._optimizer.param_groups[0].update(settings)
        # torch makes the state in the first step, and it must have its shapes from the start.
        self.step(list(map(np.zeros_like, values)), list(map(np.zeros_like, values)))
        for state in self._optimizer.state.values():
            state.get("step", torch.zeros(())).zero_()

    def step(self, values: Sequence[Array], gradients: Sequence[Array]) -> list[Array]:
        for parameter, value, gradient in zip(self._parameters, values, gradients, strict=True):
            parameter.copy_(torch.tensor(value)).grad = torch.tensor(gradient)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return [parameter.numpy().copy() for parameter in self._parameters]

    def state(self) -> list[Array]:
        return [tensor.numpy().copy() for tensor in self._tensors()]

    def set_state(self, arrays: Sequence[Array]) -> None:
        for tensor, array in zip(self._tensors(), arrays, strict=True):
            tensor.copy_(torch.tensor(array))

    def _tensors(self) -> list[Tensor]:
        states = (self._optimizer.state.get(parameter, {}) for parameter in self._parameters)
        return [value for state in states for value in state.values() if torch.is_tensor(value)]
