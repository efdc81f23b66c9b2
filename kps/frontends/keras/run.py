"""One call of `fit` or `evaluate` that kps runs, and the callbacks that ask for that."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from kps.checkpoint.backup import Backup
from kps.frontends import hooks
from kps.frontends.keras import internals, spreading, step
from kps.frontends.keras.backends import native
from kps.frontends.keras.callback_state import KerasCallbacks
from kps.frontends.keras.optimizer import refuse_legacy
from kps.frontends.keras.replica import replica_of
from kps.runtime import session
from kps.training.protocol import FitProtocol, present_root


class LoopCallback(keras.callbacks.Callback):
    """A callback that has kps run the loop, wherever it stands in the list.

    Attributes:
        run: The present call, or None if Keras or a loop of the script's own is calling the hooks.
        resumes: Whether `fit` may begin from a checkpoint. A job of one then needs kps's loop too.
    """

    run: "Run | None" = None
    resumes = False

    def set_model(self, model: Any) -> None:
        refuse_legacy(model)
        session.current()  # It raises if the script has not called kps.init().
        super().set_model(model)

    def configure(self, run: "Run") -> None:
        """Called before the first hook of any callback."""


def loop_callbacks(given: Any) -> list[LoopCallback]:
    """Finds them in the `callbacks` argument of `fit`, which may hold lists within lists."""
    if isinstance(given, keras.callbacks.CallbackList):
        return loop_callbacks(given.callbacks)
    if isinstance(given, list | tuple | dict):
        return [found for each in keras.tree.flatten(given) for found in loop_callbacks(each)]
    return [given] if isinstance(given, LoopCallback) else []


class Run:
    """What the callbacks have asked for, and the model's way from unbuilt to the root's state.

    Attributes:
        hooks: Keras's `CallbackList`.
        root: The rank whose state the workers start from.
        protocol: Only in `fit`.
    """

    protocol: FitProtocol

    def __init__(self, model: Any, callback_list: Any, trains: bool) -> None:
        self.model, self.replica, self.trains = model, replica_of(model), trains
        self.hooks, self.callbacks = callback_list, KerasCallbacks(callback_list)
        self.root = 0
        self.backup: Backup | None = None
        self._has_unbuilt_layers = False

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        for asynchronous in (internals.async_train, internals.async_test):
            asynchronous.set(self.hooks, False)  # A checkpoint must be made between two steps.
        with contextlib.ExitStack() as stack:
            for callback in loop_callbacks(self.hooks):
                stack.enter_context(hooks.replaced(callback, "run", self))
                callback.configure(self)
            stack.enter_context(session.current().explaining(*native.ERRORS))
            yield

    def spread_layers(self, feed: Any) -> None:
        """Gives all workers what the root's layers hold, before any callback sees the model."""
        if session.current().alone:
            return
        internals.warn_if_untested()
        if internals.BACKEND != "tensorflow" and (example := feed.example()) is not None:
            internals.symbolic_build(self.model)(data_batch=example)
        self._has_unbuilt_layers = spreading.spread_layer_state(self.model, present_root(self.root))

    def build(self, batch_or_spec: Any, traced: Any = None) -> None:
        """Creates the variables that a step would, without running one."""
        traced = traced or step.for_tracing(self.model, self.trains)
        native.build(self.model, traced, self.replica.optimizers(), batch_or_spec)
        self._spread_new_layers()

    def build_from_first_batch(self, feed: Any) -> Any:
        """Returns that batch, or None if this worker has none."""
        if (batch := feed.peek()) is None:
            self.build(feed.spec)
        elif not all(layer.built for layer in self.replica.layers()):
            self.build(batch)
        else:
            self._spread_new_layers()
        return batch

    def _spread_new_layers(self) -> None:
        if self._has_unbuilt_layers:
            self._has_unbuilt_layers = False
            spreading.spread_layer_state(self.model, present_root(self.root))
