"""The factor by which a `GradScaler` has multiplied the loss.

What compression keeps for later steps must not depend on it, since it changes.
"""

import functools
import weakref
from typing import Any

import torch

from kps.frontends.torch import internals

_latest: list["weakref.ref[Any]"] = []


@functools.cache
def follow() -> None:
    """From now on, notes which scaler the script has used last."""
    plain = torch.amp.GradScaler.scale

    @functools.wraps(plain)
    def scale(scaler: Any, outputs: Any) -> Any:
        _latest[:] = [weakref.ref(scaler)]
        return plain(scaler, outputs)

    torch.amp.GradScaler.scale = internals.not_compiled(scale)


def current() -> float:
    scaler = _latest[0]() if _latest else None
    return float(scaler.get_scale()) if scaler else 1.0
