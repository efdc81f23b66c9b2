"""How an optimizer's update is made on several workers. `choose` is the only place that asks."""

import numbers

from kps.cluster import byteps
from kps.collectives.backend import Backend
from kps.collectives.gradients import Options
from kps.local import outer
from kps.local.rounds import Method
from kps.training.strategies.asynchronous import Asynchronous
from kps.training.strategies.base import Strategy, Update
from kps.training.strategies.local import Local
from kps.training.strategies.overlapped import Overlapped
from kps.training.strategies.synchronous import Compressed, Synchronous

__all__ = ["SYNC_EVERY", "Local", "Overlapped", "Strategy", "Update", "averaging", "choose"]
SYNC_EVERY = 50


def choose(
    backend: Backend,
    options: Options,
    mode: str = "sync",
    max_staleness: int | None = None,
    overlap: str = "backward",
    sync_every: int | None = None,
    outer_optimizer: outer.Recipe | None = None,
) -> Strategy:
    """From `mode` on, they are as in `kps.DistributedOptimizer`."""
    if overlap not in ("backward", "forward"):
        raise ValueError(f"overlap must be 'backward' or 'forward', but is {overlap!r}.")
    if mode not in ("sync", "async", "local"):
        raise ValueError(f"mode must be 'sync', 'async' or 'local', but is {mode!r}.")
    _check_whole("max_staleness", max_staleness, 0)
    _check_whole("sync_every", sync_every, 1)
    if mode == "local" and max_staleness is None:
        method = Method(int(sync_every or SYNC_EVERY), outer_optimizer or outer.DEFAULT, options)
        return Local(backend, method, overlap == "forward")
    if mode != "local" and (sync_every or outer_optimizer):
        given = "sync_every" if sync_every else "outer_optimizer"
        raise ValueError(f"{given} is for mode='local', but mode is {mode!r}.")
    asked = byteps.asks_for_async()
    if asked or mode == "async":
        if options.codec.kind:
            raise ValueError(
                f"{'BYTEPS_ENABLE_ASYNC=1' if asked else 'Asynchronous mode'} cannot be combined "
                "with compression: what the workers pull is weights, which do not bear the loss."
            )
        return Asynchronous(backend, options, max_staleness, overlap == "forward")
    if max_staleness is not None:
        raise ValueError(f"max_staleness is for mode='async', but mode is {mode!r}.")
    if overlap == "forward":
        return Overlapped(averaging(backend, options))
    return averaging(backend, options)


def averaging(backend: Backend, options: Options) -> Synchronous:
    """Also for a tape, which makes no update."""
    return (Compressed if options.codec.kind else Synchronous)(backend, options)


def _check_whole(name: str, value: int | None, least: int) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (whole and least <= value < 2**63):
        raise ValueError(f"{name} must be None or a whole number from {least}, but is {value!r}.")
