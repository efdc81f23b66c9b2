"""What changes in a model's own methods once it has a table."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import fit
from kps.frontends.keras.backends import native
from kps.frontends.keras.optimizer import innermost
from kps.frontends.keras.replica import has_plain_step
from kps.frontends.keras.run import loop_callbacks
from kps.frontends.keras.tables import inputs, keys, links, rules, updates
from kps.ops.checkers import checked_by_caller
from kps.runtime import session
from kps.tables import table as tables

_TAKE_DATA = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
# The methods that would silently leave out the rows: what is wrong, and what to do instead.
_WITHOUT_ROWS = {
    "save": ("A whole-model .h5 file cannot hold", "Save as .keras."),
    "export": (
        "An exported model cannot hold",
        "Build the model with layer.to_embedding() in the table's place.",
    ),
    "set_weights": (
        "set_weights cannot set",
        "Use save_weights and load_weights, or set the weights of each layer.",
    ),
}
_BEST_WEIGHTS = (
    "%s's restore_best_weights keeps the model's weights, but the rows of the table %s are not "
    "among them.\n  Save the best model with ModelCheckpoint(save_best_only=True), and load that."
)


def install() -> None:
    for name in _TAKE_DATA:
        hooks.patch(keras.Model, name, functools.partial(_with_data, name))
    for name, (what, fix) in _WITHOUT_ROWS.items():
        hooks.patch(keras.Model, name, functools.partial(_refusing, name, what, fix))


def _with_data(name: str, plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not (found := links.tables_in(model)):
        return plain(model, *args, **kwargs)
    given = inspect.signature(plain).bind_partial(model, *args, **kwargs).arguments
    x, callbacks = given.get("x"), list(_all_in(given.get("callbacks")))
    keys.check(model, x)
    tables.settle()  # On JAX, a call that has failed would fail all later ones.
    # In these, a newcomer gets the other workers' results in place of its own.
    is_merged = name == "evaluate" and (
        fit.running_validation(given.get("callbacks")) or loop_callbacks(callbacks)
    )
    for table in () if name == "fit" or is_merged else found:
        table.before_read()
    call = functools.partial(plain, model, *args, **kwargs)
    with inputs.checked(model):
        if name in ("evaluate", "predict"):
            return _outlasting_losses(model, call, can_repeat=not isinstance(x, Iterator))
        if name != "fit":
            return call()
        _refuse_to_fit(model, callbacks)
        history = call()
    _await_last_step(model)
    return history


def _refuse_to_fit(model: Any, callbacks: list[Any]) -> None:
    """Refuses early, since a worker may have no step, and on JAX a failed one loses the weights."""
    optimizer = innermost(getattr(model, "optimizer", None))
    if optimizer is not None and not hasattr(optimizer, "optimizers") and has_plain_step(model):
        updates.refuse_accumulation(optimizer, model.trainable_weights)
        for table in links.tables_among(model.trainable_weights):
            rules.rule_of(table.optimizer or optimizer, table.label)
    for callback in (each for each in callbacks if getattr(each, "restore_best_weights", False)):
        label = links.tables_in(model)[0].label
        raise ConfigError(_BEST_WEIGHTS % (type(callback).__name__, label))


def _await_last_step(model: Any) -> None:
    """Reads a result, since JAX reports the error of a step in the background only then."""
    for variable in [*filter(links.table_of, model.weights), *model.metrics_variables[:1]]:
        variable.numpy()


def _outlasting_losses(model: Any, call: Callable[[], Any], can_repeat: bool) -> Any:
    """Repeats the call if a lookup has met a change of membership, and so has given zeros."""
    job = session.current_if_any()
    while True:
        tables.flush()
        with contextlib.ExitStack() as stack:
            stack.enter_context(native.keeping_weights(model))
            if job:
                stack.enter_context(job.explaining(*native.ERRORS))
            if job and job.replay and can_repeat:
                stack.enter_context(checked_by_caller())
            result = call()
            _await_last_step(model)
            if not tables.flush() or not job:
                return result
        tables.surviving(job.check)


def _refusing(name: str, what: str, fix: str, plain: Any, model: Any, *args: Any, **kw: Any) -> Any:
    path = args[0] if args else kw.get("filepath")
    is_h5 = isinstance(path, str | os.PathLike) and os.fspath(path).endswith((".h5", ".hdf5"))
    for table in links.tables_in(model) if name != "save" or is_h5 else ():
        raise ValueError(f"{what} the rows of the table {table.label}. {fix}")
    return plain(model, *args, **kw)


def _all_in(given: Any) -> Iterator[Any]:
    """Yields the callbacks of a `callbacks` argument, with those that others hold."""
    for each in keras.tree.flatten(given) if given else ():
        yield each
        if isinstance(inner := getattr(each, "callbacks", None), list | tuple):
            yield from _all_in(inner)
