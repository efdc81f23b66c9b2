"""What changes in a model's own methods once it has a table."""

import contextlib
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import keras

from kps.errors import ConfigError
from kps.frontends.keras import fit, hooks
from kps.frontends.keras.backends import native
from kps.frontends.keras.optimizer import innermost
from kps.frontends.keras.replica import has_plain_step
from kps.frontends.keras.tables import links, rules, updates
from kps.ops.checkers import checked_by_caller
from kps.runtime import session
from kps.tables import table as tables

_PLAIN_FIRST = "Build the model with layer.to_embedding() in the table's place."
_BEST_WEIGHTS = (
    "%s's restore_best_weights keeps the model's weights, but the rows of the table %s are not "
    "among them.\n  Save the best model with ModelCheckpoint(save_best_only=True), and load that."
)


def install() -> None:
    for name in ("evaluate", "predict"):
        hooks.patch(keras.Model, name, _outlasting_losses)
    hooks.patch(keras.Model, "fit", _fit)
    hooks.patch(keras.Model, "save", _save)
    hooks.patch(keras.Model, "export", _export)
    hooks.patch(keras.Model, "set_weights", _set_weights)
    hooks.patch(keras.callbacks.CallbackList, "set_model", _set_model)


def _fit(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The first step would refuse the same. But a worker may have none, and on JAX a step that
    fails takes the model's weights with it.
    """
    optimizer = innermost(getattr(model, "optimizer", None))
    is_plain = optimizer is not None and not hasattr(optimizer, "optimizers")
    if links.any_exists() and is_plain and has_plain_step(model):
        updates.refuse_accumulation(optimizer, model.trainable_weights)
        for table in links.tables_among(model.trainable_weights):
            rules.rule_of(table.optimizer or optimizer, table.label)
    history = plain(model, *args, **kwargs)
    if links.tables_in(model):
        _await_last_step(model)
    return history


def _await_last_step(model: Any) -> None:
    """JAX runs it in the background, and reports its error only when one of its results is read."""
    for variable in [*filter(links.table_of, model.weights), *model.metrics_variables[:1]]:
        variable.numpy()


def is_merged(options: dict[str, Any]) -> bool:
    """Whether an `evaluate` with these arguments gives a newcomer the other workers' results."""
    given = options.get("callbacks") or []
    listed = list(
        _all_in(given if hasattr(given, "callbacks") else SimpleNamespace(callbacks=given))
    )
    is_validation = fit.running_validation(given) is not None
    return is_validation or any(getattr(each, "merges_metrics", False) for each in listed)


def _outlasting_losses(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A lookup that meets a change of membership gives zeros, and all is then done again."""
    if not links.tables_in(model):
        return plain(model, *args, **kwargs)
    job = session.current_if_any()
    can_repeat = not isinstance(args[0] if args else kwargs.get("x"), Iterator)
    while True:
        tables.flush()
        with contextlib.ExitStack() as stack:
            stack.enter_context(native.keeping_weights(model))
            if job:
                stack.enter_context(job.explaining(*native.ERRORS))
            if job and job.replay and can_repeat:
                stack.enter_context(checked_by_caller())
            result = plain(model, *args, **kwargs)
            _await_last_step(model)
            if not tables.flush() or not job:
                return result
        tables.surviving(job.check)


def _save(plain: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(filepath, str | os.PathLike) and os.fspath(filepath).endswith((".h5", ".hdf5")):
        _refuse(model, "A whole-model .h5 file", "Save as .keras.")
    return plain(model, filepath, *args, **kwargs)


def _export(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    _refuse(model, "An exported model", _PLAIN_FIRST)
    return plain(model, *args, **kwargs)


def _refuse(model: Any, what: str, fix: str) -> None:
    for table in links.tables_in(model):
        raise ValueError(f"{what} cannot hold the rows of the table {table.label}. {fix}")


def _set_weights(plain: Any, model: Any, weights: Any) -> None:
    for table in links.tables_in(model):
        raise ValueError(
            f"set_weights cannot set the rows of the table {table.label}, which get_weights does "
            "not give.\n  Use save_weights and load_weights, or set the weights of each layer."
        )
    plain(model, weights)


def _set_model(plain: Any, callbacks: Any, model: Any) -> None:
    for table in links.tables_in(model)[:1] if isinstance(model, keras.Layer) else ():
        tables.settle()  # On JAX, a call that has failed would fail all later ones.
        for callback in _all_in(callbacks):
            if getattr(callback, "restore_best_weights", False):
                raise ConfigError(_BEST_WEIGHTS % (type(callback).__name__, table.label))
    plain(callbacks, model)


def _all_in(owner: Any) -> Iterator[Any]:
    inner = getattr(owner, "callbacks", None)
    for callback in inner if isinstance(inner, list | tuple) else ():
        yield from (callback, *_all_in(callback))
