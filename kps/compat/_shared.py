"""What all the adapters have in common."""

import enum
import importlib
from collections.abc import Callable
from typing import Any

from kps.collectives.backend import backend_for
from kps.collectives.gradients import Options
from kps.compression import FP16
from kps.engine.codecs import Compressor, codec_of
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.runtime.groups import EVERYONE, Group


class ReduceOp(enum.Enum):
    Average = "mean"
    Sum = "sum"
    Min = "min"
    Max = "max"
    Adasum = "Adasum"
    Product = "product"


class Compression(enum.Enum):
    none = enum.auto()
    fp16 = enum.auto()

    def compress(self, tensor: Any) -> tuple[Any, str]:
        """For scripts that call it. kps itself rounds in the engine."""
        backend = backend_for([tensor])
        spec = backend.spec(tensor)
        rounds = self is Compression.fp16 and spec.is_float
        return backend.cast(tensor, "float16") if rounds else tensor, spec.dtype

    def decompress(self, tensor: Any, ctx: str) -> Any:
        return backend_for([tensor]).cast(tensor, ctx)


def refuse(argument: str, value: object, instead: str) -> ConfigError:
    return ConfigError(f"kps cannot honour {argument}={value!r}. {instead}")


def compressor(compression: object) -> Compressor | None:
    if isinstance(compression, Compressor):
        return compression
    if not isinstance(compression, Compression):
        raise refuse(
            "compression",
            compression,
            "Use Compression.none, Compression.fp16 or one of kps.compression.",
        )
    return None if compression is Compression.none else FP16()


def chosen_op(op: object, average: bool | None, allowed: str = "mean sum min max product") -> str:
    if op is None:
        return "sum" if average is not None and not average else "mean"
    if average is not None:
        raise ValueError("Pass either op or average, not both.")
    if not isinstance(op, ReduceOp) or op.value not in allowed.split():
        names = [known.name for known in ReduceOp if known.value in allowed.split()]
        raise refuse("op", getattr(op, "name", op), f"Use one of {', '.join(names)}.")
    return op.value


def gradient_options(
    compression: object,
    sparse_as_dense: bool,
    op: object,
    scale: float = 1.0,
    group: Group = EVERYONE,
) -> Options:
    reduction = Op[chosen_op(op, None, "mean sum").upper()]
    codec = codec_of(compressor(compression))
    return Options("", reduction, scale, codec, sparse_as_dense, group=group)


def lazy_names(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, so that its `torch` needs no TensorFlow."""

    def attribute(name: str) -> Any:
        if name == "torch" or (name.startswith("_") and name != "__all__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(module), name)

    return attribute, lambda: list(attribute("__all__"))
