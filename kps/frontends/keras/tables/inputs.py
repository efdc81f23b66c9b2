"""The points at which data enters a model that has a table, and what is checked there."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.tables import batches, keys, links, prefetching
from kps.frontends.keras.tables.keys import has_int64, is_array

# `model` is the one whose data is being checked by value. `in_method` is true within `checked`.
_thread = threading.local()


def install() -> None:
    hooks.patch(keras.Layer, "__call__", _call)
    hooks.patch(keras.Model, "stateless_call", _stateless_call)
    internals.make_adapter.patch(_make_adapter)


@contextlib.contextmanager
def checked(model: Any) -> Iterator[None]:
    """Surrounds `fit` or one of its kin. The batches of any dataset are checked meanwhile."""
    with hooks.replaced(_thread, "model", model), hooks.replaced(_thread, "in_method", True):
        yield


def are_checked() -> bool:
    """Returns whether the values that entered the running model were checked."""
    return getattr(_thread, "model", None) is not None


def are_from_script() -> bool:
    """Returns whether the script itself is calling the model, and not `fit` or one of its kin."""
    return not getattr(_thread, "in_method", False) and not internals.is_symbolic()


def _make_adapter(plain: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    adapter = plain(x, *args, **kwargs)
    if getattr(_thread, "in_method", False) and adapter is not x:
        batches.watch(_thread.model, x, adapter)
    return adapter


def _call(plain: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(layer, keras.Model):
        return prefetching.call(False, functools.partial(_checked_call, plain), layer, args, kwargs)
    return _checked_call(plain, layer, *args, **kwargs)


def _checked_call(plain: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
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
    return prefetching.call(True, plain, model, args, kwargs)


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
    """Gives a `Sequential` that begins with a table an integer input. Keras's would be a float."""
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
    """Converts 64-bit keys explicitly, since JAX would otherwise cut them."""
    if not is_array(value) or np.asarray(value).dtype not in ("int64", "uint64"):
        return value
    return keras.ops.convert_to_tensor(np.asarray(value).view("int64"), "int64")
