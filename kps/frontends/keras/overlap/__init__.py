"""A Keras model's steps under `overlap="forward"`, with a module for each back end.

Each has `obstacles(model)`, and a class `Steps`. That is called in place of `train_function`, and
its `finish` applies the update that is still in flight.
"""

import importlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from kps.frontends.keras import internals, step
from kps.frontends.keras.callback_state import running
from kps.frontends.keras.optimizer import distributor_of, innermost
from kps.frontends.keras.replica import KerasReplica, has_plain_step
from kps.frontends.keras.tables import links
from kps.runtime import session
from kps.training.strategies.overlapped import TWO_EXCHANGES, Overlapped

_native = importlib.import_module(f"{__name__}.{internals.BACKEND}")
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
# Their batch hooks read only logs, or save at batches that the fit protocol foresees.
_HARMLESS = (
    keras.callbacks.Callback,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.TensorBoard,
    keras.callbacks.TerminateOnNaN,
)


def for_fit(replica: KerasReplica, callbacks: Sequence[Any]) -> Any:
    """What to call in place of `train_function`, if overlap is asked for and safe."""
    replica.finish_update()
    model, distributor = replica.model, distributor_of(replica.model.optimizer)
    if not distributor or not isinstance(strategy := distributor.strategy, Overlapped):
        return None
    if (
        reason := TWO_EXCHANGES
        if strategy.options.codec.is_low_rank
        else _obstacle(model, callbacks)
    ):
        strategy.cannot_overlap(reason)
        return None
    # Kept with the plain function, so that both are traced again at the same times.
    own = step.of(model.train_function)
    assert own
    overlap = own.overlap = own.overlap or _native.Steps(model, strategy)
    strategy.finisher = overlap.finish
    return overlap


def _obstacle(model: Any, callbacks: Sequence[Any]) -> str:
    optimizer = model.optimizer
    is_keras_step = has_plain_step(model) and step.of(model.train_function)
    obstacles = {
        "elastic training must be able to undo a step": session.current().replay,
        "loss scaling must see every gradient before any update": innermost(optimizer)
        is not optimizer,
        "global clipping must see every gradient before any update": optimizer.global_clipnorm,
        "gradient accumulation sends nothing in most steps": optimizer.gradient_accumulation_steps,
        "a table's update must be whole before its next lookup": links.tables_in(model),
        "a custom train_step may read the new weights": not is_keras_step,
    } | _native.obstacles(model)
    obstacles |= {f"{name} may read the weights between batches": True for name in _nosy(callbacks)}
    return next((reason for reason, holds in obstacles.items() if holds), "")


def _nosy(callbacks: Sequence[Any]) -> Iterator[str]:
    for callback, hook in itertools.product(running(callbacks), _BATCH_HOOKS):
        function = getattr(getattr(callback, hook), "__func__", None)
        known = any(function is getattr(kind, hook) for kind in _HARMLESS)
        if not known and not getattr(function, "__module__", "").startswith("kps."):
            yield type(callback).__name__
