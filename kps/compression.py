"""Compressors for gradients, for `compression=`. docs/slow-links.md says which to choose."""

import numbers
from dataclasses import dataclass

from kps.engine.codecs import Codec, Compressor, Kind

__all__ = ["BF16", "FP16", "Dithering", "OneBit", "PowerSGD", "RandomK", "TopK"]


@dataclass(frozen=True)
class FP16(Compressor):
    """Values travel as float16, and are summed in float32."""

    def _codec(self) -> Codec:
        return Codec(Kind.FP16)


@dataclass(frozen=True)
class BF16(Compressor):
    """Values travel as bfloat16, and are summed in float32."""

    def _codec(self) -> Codec:
        return Codec(Kind.BF16)


@dataclass(frozen=True)
class OneBit(Compressor):
    """Each value's sign travels, with one magnitude for every 512. What is lost is sent later."""

    def _codec(self) -> Codec:
        return Codec(Kind.ONE_BIT)


@dataclass(frozen=True)
class _Sparse(Compressor):
    ratio: float

    def __post_init__(self) -> None:
        _check(self, "ratio", self.ratio, numbers.Real, "a number above 0 and at most 1", 1)


class TopK(_Sparse):
    """Of every 8192 values, the largest travel. The rest are added to the next exchange.

    Args:
        ratio: The part that travels, such as 0.1.
    """

    def _codec(self) -> Codec:
        return Codec(Kind.TOP_K, float(self.ratio))


class RandomK(_Sparse):
    """Values at random positions travel, and are scaled up so that on average nothing is lost.

    Args:
        ratio: The part that travels, such as 0.25.
    """

    def _codec(self) -> Codec:
        return Codec(Kind.RANDOM_K, float(self.ratio))


@dataclass(frozen=True)
class Dithering(Compressor):
    """Values are rounded up or down at random, so that on average nothing is lost.

    Args:
        levels: The steps between zero and the largest of 512 magnitudes. A value takes 2 bits with
            1 level, 4 bits with up to 7, and 8 bits with up to 127.
    """

    levels: int

    def __post_init__(self) -> None:
        _check(self, "levels", self.levels, numbers.Integral, "a whole number from 1 to 127", 127)

    def _codec(self) -> Codec:
        return Codec(Kind.DITHERING, float(self.levels))


@dataclass(frozen=True)
class PowerSGD(Compressor):
    """Each matrix travels as the product of two thin ones. The rest is added to the next exchange.

    It takes two round trips in a step, and is for optimizers and tapes, not for `push_pull`.

    Args:
        rank: How thin they are, such as 4. An n x m matrix then takes rank * (n + m) values.
        bits: Of each such value: 32, 16 (as in `BF16`) or 8 (as in `Dithering`). For equal bytes,
            8 bits and four times the rank lose less.
    """

    rank: int
    bits: int = 32

    def __post_init__(self) -> None:
        _check(self, "rank", self.rank, numbers.Integral, "a whole number from 1 to 1024", 1024)
        if self.bits not in (32, 16, 8):
            raise ValueError(f"PowerSGD's bits must be 32, 16 or 8, but is {self.bits!r}.")

    def _codec(self) -> Codec:
        factors = {16: BF16()._codec(), 8: Dithering(127)._codec()}.get(self.bits)
        return Codec(Kind.LOW_RANK, float(self.rank), factors)


def _check(owner: object, name: str, value: float, kind: type, wanted: str, most: int) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and 0 < value <= most):
        error = ValueError if is_number else TypeError
        raise error(f"{type(owner).__name__}'s {name} must be {wanted}, but is {value!r}.")
