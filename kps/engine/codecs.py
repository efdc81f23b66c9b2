"""The engine's codecs, as requests name them."""

import zlib
from enum import IntEnum
from typing import NamedTuple

# A tensor with fewer values travels as it is. That costs little, and spares biases and scales.
LEAST_VALUES = 16384


class Kind(IntEnum):
    NONE, FP16, BF16, ONE_BIT, TOP_K, RANDOM_K, DITHERING = range(7)
    LOW_RANK = -1  # Not the engine's: see kps.collectives.low_rank.


class Codec(NamedTuple):
    kind: Kind = Kind.NONE
    parameter: float = 0.0
    factors: "Codec | None" = None  # How those of `LOW_RANK` travel.

    @property
    def has_feedback(self) -> bool:
        return self.kind in (Kind.ONE_BIT, Kind.TOP_K, Kind.LOW_RANK)

    @property
    def is_low_rank(self) -> bool:
        return self.kind == Kind.LOW_RANK

    def suits(self, dtype: str, values: int | None) -> bool:
        """`values` is None where the size is not known yet."""
        large = values is None or values >= LEAST_VALUES
        return bool(self.kind) and dtype == "float32" and large


UNCOMPRESSED = Codec()


class Compressor:
    """The base of the classes in `kps.compression`."""

    def _codec(self) -> Codec:
        raise TypeError(f"kps compresses in its engine, so it cannot use {type(self).__name__}.")


def codec_of(compression: object) -> Codec:
    if compression is None:
        return UNCOMPRESSED
    if not isinstance(compression, Compressor):
        raise TypeError(
            "compression must be None or an instance of a class in kps.compression, such as "
            f"kps.compression.FP16() or kps.compression.TopK(0.01), but is {compression!r}."
        )
    return compression._codec()


def stream_named(*facts: object) -> int:
    """A kps_request's stream, from the upper half of its range. Counted ones take the lower."""
    return zlib.crc32(repr(facts).encode()) | 1 << 31
