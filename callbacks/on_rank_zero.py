"""The callback that runs others on one worker."""

import operator
from collections.abc import Callable
from typing import Any

import keras

from kps.dealing import setting
from kps.frontends.keras import callback_state
from kps.runtime import session

_HOOKS = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_")]
_MADE_UP_FOR = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end")
_BATCH_ENDS = [name for name in _HOOKS if name.endswith("batch_end")]


class OnRankZero(keras.callbacks.Callback):
    """Runs `callbacks` on rank 0 alone, and never on an evaluator.

    For those that write files: `ModelCheckpoint`, `CSVLogger`, `TensorBoard`. If rank 0 is lost,
    the next one takes them over, with their best value.
    """

    def __init__(self, *callbacks: Any) -> None:
        super().__init__()
        self.callbacks = keras.tree.flatten(callbacks)
        for callback in self.callbacks:
            if not isinstance(callback, keras.callbacks.Callback):
                raise TypeError(f"OnRankZero takes Keras callbacks, but got {callback!r}.")
            if type(callback).__module__.startswith("kps."):
                raise TypeError(f"{type(callback).__name__} must run on every worker.")
        # Keras takes batch hooks off the training thread only where every callback allows it.
        self.async_safe = all(map(_async_safe, self.callbacks))
        # The calls that a worker must make up for when it becomes rank 0, by hook.
        self._missed: dict[str, Callable[[Any], None]] = {}

    @property
    def active_callbacks(self) -> list[Any]:
        active = session.rank() == 0 and session.role() == "worker"
        return list(self.callbacks) if active else []

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._missed = {}
        for callback in self.active_callbacks:
            callback.set_model(model)

    def set_params(self, params: Any) -> None:
        super().set_params(params)
        for callback in self.active_callbacks:
            callback.set_params(params)

    def take_over(self) -> None:
        """Brings the callbacks to where the lost rank 0's were, or should have been."""
        if not self._missed or not self.active_callbacks:
            return
        missed, self._missed = self._missed, {}
        for callback in self.callbacks:
            states, weights = (
                callback_state.read([callback]),
                getattr(callback, "best_weights", None),
            )
            callback.set_model(self.model)
            callback.set_params(self.params)
            if isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True
            for hook, call in missed.items():
                with setting.solo():
                    call(callback)
                if hook == "on_train_begin":  # It resets them.
                    callback_state.write([callback], states)
                    vars(callback).update({"best_weights": weights} if weights else {})

    def forget_epoch(self) -> None:
        """Rank 0 has got through the end of this epoch."""
        self._missed.pop("on_epoch_begin", None)
        self._missed.pop("on_epoch_end", None)


def _async_safe(callback: Any) -> bool:
    plain = keras.callbacks.Callback
    untouched = all(getattr(type(callback), n) is getattr(plain, n) for n in _BATCH_ENDS)
    own = vars(callback).keys() & _BATCH_ENDS
    return bool(getattr(callback, "async_safe", False)) or (untouched and not own)


def _forward(hook: str) -> Callable[..., None]:
    def forward(self: OnRankZero, *args: Any, **kwargs: Any) -> None:
        self.take_over()
        call = operator.methodcaller(hook, *args, **kwargs)
        if hook in _MADE_UP_FOR and session.rank() != 0:
            self._missed[hook] = call
        for callback in self.active_callbacks:
            with setting.solo():
                call(callback)

    return forward


for _hook in _HOOKS:
    setattr(OnRankZero, _hook, _forward(_hook))
