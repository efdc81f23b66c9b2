"""Keras's initializers, as rules by which any task can make one row from its key alone."""

import math
import random
from typing import Any

from keras import initializers

from kps.engine.tables import Distribution

_TRUNCATED_DEVIATION = 0.87962566103423978  # Of a unit normal that is cut off at 2.


def fields_of(initializer: Any, input_dim: int | None, output_dim: int) -> dict[str, Any]:
    """Those of kps_table."""
    seed = getattr(initializer, "seed", 0)
    distribution, offset, scale = _rule_of(initializer, input_dim, output_dim)
    return {
        "seed": seed % 2**64 if isinstance(seed, int) else random.getrandbits(64),
        "distribution": distribution,
        "offset": offset,
        "scale": scale,
    }


def _rule_of(given: Any, rows: int | None, width: int) -> tuple[Distribution, float, float]:
    kind, draw = type(given), type(given).__call__
    if kind is initializers.RandomUniform:
        return Distribution.UNIFORM, given.minval, given.maxval - given.minval
    if kind is initializers.RandomNormal:
        return Distribution.NORMAL, given.mean, given.stddev
    if kind is initializers.TruncatedNormal:
        return Distribution.TRUNCATED_NORMAL, given.mean, given.stddev
    if kind in (initializers.Zeros, initializers.Ones):
        return Distribution.UNIFORM, kind is initializers.Ones, 0
    if kind is initializers.Constant and isinstance(given.value, int | float):
        return Distribution.UNIFORM, given.value, 0
    if draw is initializers.VarianceScaling.__call__ and (rows or given.mode == "fan_out"):
        fans = {"fan_in": rows or 0, "fan_out": width, "fan_avg": ((rows or 0) + width) / 2}
        deviation = math.sqrt(given.scale / fans[given.mode])
        if given.distribution == "uniform":
            return Distribution.UNIFORM, -math.sqrt(3) * deviation, 2 * math.sqrt(3) * deviation
        if given.distribution == "untruncated_normal":
            return Distribution.NORMAL, 0, deviation
        return Distribution.TRUNCATED_NORMAL, 0, deviation / _TRUNCATED_DEVIATION
    name = getattr(given, "__name__", kind.__name__)
    raise ValueError(
        f"A ShardedEmbedding makes each row by itself, which this {name} cannot do.\n  Use "
        "RandomUniform, RandomNormal, TruncatedNormal or a constant or, with an input_dim, one of "
        "Glorot's, He's or LeCun's. For given values, pass weights=, or call write_rows."
    )
