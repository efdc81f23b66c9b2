"""The ways in which an optimizer's update is made on several workers, and the choice of one."""

import numbers

from kps.cluster import byteps
from kps.collectives.backend import Backend
from kps.collectives.gradients import Options
from kps.errors import ConfigError
from kps.local import outer
from kps.local.rounds import Method
from kps.replica.interface import Replica
from kps.replica.mode import Mode
from kps.runtime import session
from kps.training.strategies.asynchronous import Asynchronous, AsynchronousMode
from kps.training.strategies.base import Strategy, Update
from kps.training.strategies.local import Local
from kps.training.strategies.overlapped import Overlapped
from kps.training.strategies.synchronous import Compressed, Synchronous

__all__ = [
    "SYNC_EVERY",
    "Local",
    "Overlapped",
    "Strategy",
    "Synchronous",
    "Update",
    "averaging",
    "choose",
    "mode_of",
]
SYNC_EVERY = 50
_MIXED = (
    'Some of this model\'s optimizers have mode="local", but not all, or with other settings.\n  '
    "Wrap all with the same mode, sync_every, outer_optimizer and compression."
)


def choose(
    backend: Backend,
    options: Options,
    mode: str = "sync",
    max_staleness: int | None = None,
    overlap: str = "backward",
    sync_every: int | None = None,
    outer_optimizer: outer.Recipe | None = None,
) -> Strategy:
    """Returns the strategy for these arguments of `kps.DistributedOptimizer`."""
    if overlap not in ("backward", "forward"):
        raise ValueError(f"overlap must be 'backward' or 'forward', but is {overlap!r}.")
    if mode not in ("sync", "async", "local"):
        raise ValueError(f"mode must be 'sync', 'async' or 'local', but is {mode!r}.")
    _check_whole("max_staleness", max_staleness, 0)
    _check_whole("sync_every", sync_every, 1)
    if options.shards_state:
        _refuse_beside_shards(options, "async" if byteps.asks_for_async() else mode, overlap)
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


def mode_of(replica: Replica) -> Mode:
    """Returns what the strategies of a model's optimizers need between the steps of `fit`."""
    found = replica.strategies() if session.has_peers() else ()
    methods = {each.method and (str(each.method), each.method.options.codec) for each in found}
    if len(methods) > 1:
        raise session.current().fail(ConfigError(_MIXED))
    if any(methods):
        return found[0].rounds(replica.trainable_weights())  # type: ignore[no-any-return]
    pulling = [each for each in found if isinstance(each, Asynchronous)]
    return AsynchronousMode(pulling) if pulling else Mode()


def averaging(backend: Backend, options: Options) -> Synchronous:
    """Returns the strategy that takes the mean. A tape, which makes no update, uses it too."""
    return (Compressed if options.codec.kind else Synchronous)(backend, options)


def _refuse_beside_shards(options: Options, mode: str, overlap: str) -> None:
    obstacles = {
        f'mode="{mode}", in which the workers do not make their updates together': mode != "sync",
        "compression, since half of what travels is weights": bool(options.codec.kind),
        'overlap="forward", since a step ends only when the weights are back': overlap == "forward",
    }
    for what in (what for what, holds in obstacles.items() if holds):
        raise ValueError(f"shard_state cannot be combined with {what}.")


def _check_whole(name: str, value: int | None, least: int) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (whole and least <= value < 2**63):
        raise ValueError(f"{name} must be None or a whole number from {least}, but is {value!r}.")
