"""The setting that a `fit`'s own measurements call for."""

import math
from typing import NamedTuple

from kps.training.strategies import SYNC_EVERY, Strategy

# Waiting for up to this part of a step's compute calls for no change.
_BEARABLE = 0.25
_CODING_RATE = 0.5e9  # Bytes a second. Compressing for a faster link costs more than it saves.
# Mildest first: by how much each cuts the bytes of a usual model, and its round trips.
_COMPRESSORS = (("FP16()", 2, 3), ("Dithering(7)", 7.6, 3), ("PowerSGD(6, bits=8)", 40, 4))
_FOR_LOCAL, _FOR_LOCAL_CUTS = "compression=kps.compression.Dithering(7)", 7.6


class Step(NamedTuple):
    """In seconds. The first two are of the worker that waits least, and so only for the network.

    Attributes:
        transfer: For how long large exchanges are under way, also beside compute.
        late: In local mode, the part of the steps in which a round was overdue.
        size: The bytes of its large exchanges.
    """

    compute: float
    wait: float
    transfer: float
    round_trip: float
    late: float
    size: float = 0


def setting_for(step: Step, strategy: Strategy) -> str:
    """Empty if nothing is called for."""
    if method := strategy.method:
        if step.late < _BEARABLE:
            return ""
        every = _rounded_up(1.5 * method.every / max(1 - step.late, 0.05))
        is_too_often = method.every < SYNC_EVERY or method.options.codec.kind
        change = f"sync_every={every}" if is_too_often else _FOR_LOCAL
        return f"{change}, since the exchanges fell behind in {step.late:.0%} of the steps"
    budget, is_plain = _BEARABLE * step.compute, strategy.is_exact and strategy.in_step
    if step.wait <= budget + step.size / _CODING_RATE:
        return ""
    wire = max(step.wait - step.round_trip, step.transfer - step.round_trip, 0)
    for name, cuts, trips in _COMPRESSORS if is_plain else ():
        if trips * step.round_trip + wire / cuts <= budget:
            return f"compression=kps.compression.{name}"
    flight = 3 * step.round_trip + wire / (_FOR_LOCAL_CUTS if strategy.is_exact else 1)
    every = max(SYNC_EVERY, _rounded_up(2 * flight / max(step.compute, 1e-4)))
    return (
        f'mode="local", sync_every={every}, {_FOR_LOCAL}, which costs some accuracy: a step '
        f"takes {1e3 * step.compute:.1f} ms, and a round trip {1e3 * step.round_trip:.1f} ms"
    )


def _rounded_up(steps: float) -> int:
    return 10 * math.ceil(steps / 10)
