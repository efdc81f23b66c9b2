"""Stops a job whose replicas started from different weights, where no callback looks after them."""

from collections.abc import Sequence
from typing import Any

from kps.collectives.gradients import Options
from kps.collectives.guard import comparison
from kps.collectives.identity import ByIdentity
from kps.collectives.request import Tensor

_FIX = (
    "Pass kps.callbacks.BroadcastGlobalVariablesCallback(0) to fit. In a custom loop, call "
    "kps.broadcast_variables on the model's and the optimizer's variables before the second update."
)
# Tapes live for one step, so both are kept by variable.
_supervised: ByIdentity[bool] = ByIdentity()
_updates: ByIdentity[dict[str, Any]] = ByIdentity()


def supervise(variables: Sequence[Any]) -> None:
    """Says that a kps callback keeps these variables equal, so that they need no guard."""
    for variable in variables:
        _supervised.setdefault(variable, True)
        for counter in (_updates.get(variable) or {}).values():
            counter.assign(2)  # A step that is already traced must not compare either.


def count_update(native: Any, variables: Sequence[Any], caller: str, options: Options) -> None:
    """Compares a sample of the weights, once.

    That is before the second update and not the first, because scripts written for Horovod
    broadcast in between.

    Args:
        native: A module of `kps.frontends.keras.backends`.
    """
    if not variables or _supervised.get(variables[0]):
        return
    counters = _updates.setdefault(variables[0], {})
    if caller not in counters:
        counters[caller] = native.counter()

    def compare() -> Tensor:
        request = comparison(native.backend, variables, native.sample, options, _FIX)
        return native.backend.run([request]).done

    native.cond(counters[caller].assign_add(1) == 2, compare, lambda: True)
