"""Wraps optimizers as they are made, since one that Keras builds or loads first would be whole."""

import contextlib
import functools
import threading
from typing import Any

import keras

from kps.dealing import setting
from kps.frontends import hooks
from kps.frontends.dispatch import DistributedOptimizer
from kps.runtime import session

_thread = threading.local()


def of_this_call() -> dict[str, Any]:
    """Returns the options of `kps.distribute` for optimizers that all workers make."""
    dealing = setting.for_this_call()
    return getattr(_thread, "options", None) or (dealing.optimizer_options if dealing else {})


def wrapping(options: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    if options.get("shard_state"):
        install()
    return hooks.replaced(_thread, "options", options)


@functools.cache
def install() -> None:
    def initialise(plain: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        plain(optimizer, *args, **kwargs)
        scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if (options := of_this_call()).get("shard_state") and session.has_peers() and not scales:
            DistributedOptimizer(optimizer, **options)

    hooks.patch(keras.optimizers.Optimizer, "__init__", initialise)
