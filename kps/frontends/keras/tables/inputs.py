"""Keeps keys whole on their way into a model, where Keras would round or cut them in silence."""

from typing import Any

import keras
import numpy as np

from kps.frontends.keras import hooks, internals
from kps.frontends.keras.tables import links

_TAKE_DATA = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_ROUNDED = (
    "The input %s takes integers, but is given float64 values of up to %d. Keras would round those "
    "to float32, so different keys would get the same row.\n  Pass an array of integers."
)
_CUT = (
    "This model is given the integer %d, which Keras would cut to %s, so different keys would get "
    'the same row.\n  Use keras.Input(shape, dtype="int64"). On JAX and torch, also call '
    'keras.config.set_x64_mode("explicit_x64") first.'
)


def install() -> None:
    hooks.patch(keras.Layer, "__call__", _call)
    for name in _TAKE_DATA:
        hooks.patch(keras.Model, name, _with_data)


def has_int64() -> bool:
    return internals.BACKEND == "tensorflow" or keras.config.x64_mode() != "off"


def _with_data(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if links.tables_in(model):
        _check(model, args[0] if args else kwargs.get("x"))
    return plain(model, *args, **kwargs)


def _call(plain: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(layer, keras.Sequential) and not layer.built and args:
        _add_integer_input(layer, args[0])
    if args and any(map(_is_array, keras.tree.flatten(args[0]))) and links.tables_in(layer):
        _check(layer, args[0])
        if internals.BACKEND == "jax" and has_int64():  # It keeps 64 bits only if they are named.
            args = keras.tree.map_structure(_widened, args[0]), *args[1:]
    return plain(layer, *args, **kwargs)


def _add_integer_input(model: Any, x: Any) -> None:
    """Keras would make one of floats."""
    layers = list(model.layers)
    is_dense = _is_array(x) or keras.ops.is_tensor(x) or isinstance(x, keras.KerasTensor)
    is_dense = is_dense and hasattr(x, "dtype") and not hasattr(x, "flat_values")
    if not (layers and links.table_of(layers[0]) and is_dense and "int" in str(x.dtype)):
        return
    for _ in layers:
        model.pop(rebuild=False)
    keys = keras.Input(tuple(x.shape[1:]), dtype="int64" if has_int64() else "int32")
    for layer in (keys, *layers):
        model.add(layer, rebuild=layer is layers[-1])


def _check(model: Any, x: Any) -> None:
    inputs, leaves = list(getattr(model, "inputs", None) or ()), keras.tree.flatten(x)
    if isinstance(x, dict) and inputs and all(each.name in x for each in inputs):
        leaves = [x[each.name] for each in inputs]
    targets = inputs if len(inputs) == len(leaves) else [None] * len(leaves)
    for leaf, target in zip(leaves, targets, strict=True):
        if not _is_array(leaf) or not (values := np.asarray(leaf)).size:
            continue
        wanted = target.dtype if target is not None and "int" in target.dtype else ""
        if wanted and values.dtype == "float64" and (peak := np.abs(values).max()) >= 2**24:
            raise ValueError(_ROUNDED % (repr(target.name), min(peak, 2**63)))
        if not has_int64() and wanted in ("", "int64"):
            wanted = "int32"
        if values.dtype.kind in "iu" and wanted and np.dtype(wanted).itemsize < values.itemsize:
            limits = np.iinfo(wanted)
            for end in (int(values.min()), int(values.max())):
                if not limits.min <= end <= limits.max:
                    raise ValueError(_CUT % (end, wanted))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "to_numpy")


def _widened(value: Any) -> Any:
    if not _is_array(value) or np.asarray(value).dtype not in ("int64", "uint64"):
        return value
    return keras.ops.convert_to_tensor(np.asarray(value).view("int64"), "int64")
