"""Refuses data whose keys Keras would round or cut on their way from a model's input to a table."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kps.frontends.keras import internals
from kps.frontends.keras.tables import links
from kps.frontends.optional import is_tf
from kps.runtime import encoding

# From these on, a float cannot tell an integer from its neighbours.
EXACT_BELOW = {"float16": 2**11, "bfloat16": 2**8, "float32": 2**24, "float64": 2**53}
USE_INT64 = (
    'Pass int64, and use keras.Input(shape, dtype="int64"). On JAX and torch, also call '
    'keras.config.set_x64_mode("explicit_x64") first.'
)
_NOT_WHOLE = (
    "The input %r takes integers, but is given %s, which is no key.\n  Pass an array of integers, "
    "with an integer of your choice where a key is missing."
)
_ROUNDED = (
    "The input %r takes integers, but is given %s values of up to %d. Keras would round those to "
    "%s, so different keys would get the same row.\n  Pass an array of integers."
)
_CUT = (
    "This model is given the integer %d, which Keras would cut to %s, so different keys would get "
    f"the same row.\n  {USE_INT64}"
)
_UNSEEN = (
    "The %s input %r is given %s in a trace, where kps cannot see whether keys are cut or rounded. "
    f"The table %s has more keys than would stay apart.\n  {USE_INT64}"
)


class Conversion(NamedTuple):
    """One leaf of a model's data, which Keras converts to `wanted` for the input `name`."""

    leaf: Any
    given: str
    wanted: str
    name: str

    @property
    def is_from_float(self) -> bool:
        return "int" not in self.given

    def check(self, values: Any) -> None:
        """Raises a ValueError if the conversion would change one of the leaf's values."""
        if not (values := encoding.to_array(values)).size:
            return
        if self.is_from_float:
            self._check_floats(values.astype("float64"))
        limits = np.iinfo(self.wanted)
        for end in (int(values.min()), int(values.max())):
            if not limits.min <= end <= limits.max:
                raise ValueError(_CUT % (end, self.wanted))

    def _check_floats(self, values: Any) -> None:
        if (broken := values[~np.isfinite(values) | (values != np.floor(values))]).size:
            raise ValueError(_NOT_WHOLE % (self.name, broken[0]))
        # Keras first converts arrays of floats to its own type of float.
        kinds = self.given if self.given in EXACT_BELOW else "float64", keras.config.floatx()
        coarsest = min(kinds, key=EXACT_BELOW.__getitem__)
        if (peak := np.abs(values).max()) >= EXACT_BELOW[coarsest]:
            raise ValueError(_ROUNDED % (self.name, self.given, min(peak, 2**63), coarsest))


def has_int64() -> bool:
    return internals.BACKEND == "tensorflow" or keras.config.x64_mode() != "off"


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "to_numpy")


def has_values(leaf: Any) -> bool:
    """False for a symbolic tensor, and for one in a trace."""
    if isinstance(leaf := _dense(leaf), keras.KerasTensor) or getattr(leaf, "is_meta", False):
        return False
    is_tracer = any(kind.__name__ == "Tracer" for kind in type(leaf).__mro__)
    return not is_tracer and not is_tf(leaf, "__internal__.SymbolicTensor")


def check(model: Any, x: Any) -> None:
    """Checks `x` by its values or, where it has none yet, by its types."""
    for each in conversions(model, x):
        if has_values(each.leaf):
            each.check(each.leaf)
        elif each.is_from_float:
            refuse_unseen(model, each, EXACT_BELOW[each.given])
        else:
            refuse_unseen(model, each, int(np.iinfo(each.wanted).max) + 1)


def refuse_unseen(model: Any, each: Conversion, safe_keys: int) -> None:
    for table in links.tables_in(model):
        if table.key_count > safe_keys:
            raise ValueError(_UNSEEN % (each.wanted, each.name, each.given, table.label))


def conversions(model: Any, x: Any) -> Iterator[Conversion]:
    """Yields those that may change a value, as far as the types tell."""
    for each in to_integers(model, x):
        narrows = "int" in each.given and not np.can_cast(each.given, each.wanted)
        if (each.given, each.wanted) == ("uint64", "int64"):
            continue  # Such a key counts as the int64 with the same bits.
        if narrows or each.given in (*EXACT_BELOW, "object"):
            yield each


def to_integers(model: Any, x: Any) -> Iterator[Conversion]:
    """Yields each leaf of `x` that will be an integer within the model."""
    inputs, leaves = list(getattr(model, "inputs", None) or ()), keras.tree.flatten(x)
    if isinstance(x, dict) and inputs and all(each.name in x for each in inputs):
        leaves = [x[each.name] for each in inputs]
    targets = inputs if len(inputs) == len(leaves) else [None] * len(leaves)
    for leaf, target in zip(map(_dense, leaves), targets, strict=True):
        given = _dtype_of(leaf)
        wanted = target.dtype if target is not None and "int" in target.dtype else ""
        if not has_int64() and (wanted == "int64" or (not wanted and "int" in given)):
            wanted = "int32"
        if given and wanted:
            yield Conversion(leaf, given, wanted, target.name if target is not None else "")


def _dense(leaf: Any) -> Any:
    if is_tf(leaf, "RaggedTensor"):
        return leaf.flat_values
    if is_tf(leaf, "SparseTensor"):
        return leaf.values
    return np.asarray(leaf) if is_array(leaf) else leaf


def _dtype_of(leaf: Any) -> str:
    dtype = getattr(leaf, "dtype", "")
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
