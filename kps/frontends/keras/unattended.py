"""Refuses `mode="local"` outside the fit protocol, where a traced step would train hosts apart."""

import functools
import threading
from typing import Any

import keras

from kps.errors import ConfigError
from kps.frontends.keras import hooks
from kps.runtime import session
from kps.training.strategies.local import UNATTENDED

_thread = threading.local()


@functools.cache
def install(is_local: Any) -> None:
    """`is_local` tells that of an optimizer."""

    def refuse(model: Any) -> None:
        if session.has_peers() and is_local(getattr(model, "optimizer", None)):
            raise ConfigError(UNATTENDED)

    def train_on_batch(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        refuse(model)
        return plain(model, *args, **kwargs)

    def on_train_begin(plain: Any, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
        is_inner = getattr(_thread, "is_inside", False)
        with hooks.replaced(_thread, "is_inside", True):
            plain(callbacks, *args, **kwargs)
        if not is_inner and not any(hasattr(each, "protocol") for each in callbacks.callbacks):
            refuse(callbacks.model)

    hooks.patch(keras.Model, "train_on_batch", train_on_batch)
    hooks.patch(keras.callbacks.CallbackList, "on_train_begin", on_train_begin)
