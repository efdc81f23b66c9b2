"""The points at which data enters a model that has a table, and what is checked there."""

import functools
import threading
from typing import Any

import keras
import numpy as np

from kps.frontends.keras import hooks, internals
from kps.frontends.keras.tables import batches, keys, links, models
from kps.frontends.keras.tables.keys import has_int64, is_array

_TAKE_DATA = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
# `model` is the one whose data is being checked by value. `in_method` says by one of `_TAKE_DATA`.
_thread = threading.local()


def install() -> None:
    hooks.patch(keras.Layer, "__call__", _call)
    hooks.patch(keras.Model, "stateless_call", _stateless_call)
    for name in _TAKE_DATA:
        hooks.patch(keras.Model, name, functools.partial(_with_data, name))
    internals.make_adapter.patch(_make_adapter)


def are_checked() -> bool:
    """Whether the values that entered the model that is running were checked."""
    return getattr(_thread, "model", None) is not None


def are_from_script() -> bool:
    """Whether the script itself is calling the model, and not `fit` or one of its kin."""
    return not getattr(_thread, "in_method", False) and not internals.is_symbolic()


def _with_data(name: str, plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not (tables := links.tables_in(model)):
        return plain(model, *args, **kwargs)
    keys.check(model, args[0] if args else kwargs.get("x"))
    if name != "fit" and not (name == "evaluate" and models.is_merged(kwargs)):
        for table in tables:
            table.before_read()
    with hooks.replaced(_thread, "model", model), hooks.replaced(_thread, "in_method", True):
        return plain(model, *args, **kwargs)


def _make_adapter(plain: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    adapter = plain(x, *args, **kwargs)
    if getattr(_thread, "in_method", False) and adapter is not x:
        batches.watch(_thread.model, x, adapter)
    return adapter


def _call(plain: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(layer, keras.Sequential) and not layer.built and args:
        _add_integer_input(layer, args[0])
    leaves = keras.tree.flatten(args[0]) if args else []
    has_arrays = any(map(is_array, leaves))
    is_entry = has_arrays or isinstance(layer, keras.Model) or links.table_of(layer)
    if not (leaves and is_entry and links.tables_in(layer)):
        return plain(layer, *args, **kwargs)
    _check_call(layer, args[0])
    if has_arrays and internals.BACKEND == "jax" and has_int64():
        args = keras.tree.map_structure(_widened, args[0]), *args[1:]
    if are_checked() or not all(map(keys.has_values, leaves)):
        return plain(layer, *args, **kwargs)
    with hooks.replaced(_thread, "model", layer):
        return plain(layer, *args, **kwargs)


def _stateless_call(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 2 and links.tables_in(model):
        _check_call(model, args[2])
    return plain(model, *args, **kwargs)


def _check_call(layer: Any, x: Any) -> None:
    checked = getattr(_thread, "model", None)
    if checked is layer and not any(map(is_array, keras.tree.flatten(x))):
        return  # This is a batch of the data that was checked.
    keys.check(layer, x)
    if internals.BACKEND == "jax" and checked is None:  # jax.jit cuts arrays of int64.
        for each in keys.to_integers(layer, x):
            is_traced = not keys.has_values(each.leaf) and not internals.is_symbolic()
            if each.given == "int32" and is_traced and not isinstance(each.leaf, keras.KerasTensor):
                keys.refuse_unseen(layer, each, 2**31)


def _add_integer_input(model: Any, x: Any) -> None:
    """Keras would make one of floats."""
    layers = list(model.layers)
    is_dense = is_array(x) or keras.ops.is_tensor(x) or isinstance(x, keras.KerasTensor)
    is_dense = is_dense and hasattr(x, "dtype") and not hasattr(x, "flat_values")
    if not (layers and links.table_of(layers[0]) and is_dense and "int" in str(x.dtype)):
        return
    for _ in layers:
        model.pop(rebuild=False)
    entry = keras.Input(tuple(x.shape[1:]), dtype="int64" if has_int64() else "int32")
    for layer in (entry, *layers):
        model.add(layer, rebuild=layer is layers[-1])


def _widened(value: Any) -> Any:
    """JAX keeps 64 bits only if they are named."""
    if not is_array(value) or np.asarray(value).dtype not in ("int64", "uint64"):
        return value
    return keras.ops.convert_to_tensor(np.asarray(value).view("int64"), "int64")
