"""The buffers of the torch modules inside a Keras model, which Keras does not list as weights."""

from typing import Any

import numpy as np
import torch

from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.frontends.torch import internals
from kps.ops.torch import backend


class Buffer:
    """A buffer as a Keras variable that is not trained. Its module may replace the tensor."""

    trainable, aggregation = False, "none"

    def __init__(self, module: Any, name: str, path: str) -> None:
        self._module, self.name, self.path = module, name, path
        self.is_statistic = getattr(module, "track_running_stats", False)

    @property
    def value(self) -> Tensor:
        return getattr(self._module, self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def dtype(self) -> str:
        return backend.spec(self.value).dtype

    def numpy(self) -> Array:
        value = self.value.detach().cpu()
        return np.array((value.float() if value.dtype == torch.bfloat16 else value).numpy())

    def assign(self, value: Tensor | Array) -> None:
        if not torch.is_tensor(value) and self.dtype == "bfloat16":
            value = np.asarray(value, "float32")
        self.value.data.copy_(torch.as_tensor(value))


class Buffers:
    """Gives each buffer of a model the same `Buffer` every time."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, str], Buffer] = {}

    def of(self, layers: list[Any]) -> list[Buffer]:
        found = {}
        for prefix, module in (m for x in layers for m in x.named_modules(prefix=x.name)):
            for name in internals.lasting_buffers(module):
                key = id(module), name
                found[key] = self._known.get(key) or Buffer(module, name, f"{prefix}.{name}")
        self._known = found
        return list(found.values())
