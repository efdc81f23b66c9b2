"""What layers hold outside their variables: vocabularies, bin boundaries, constants and assets."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np

from kps.frontends.keras import internals
from kps.frontends.keras.backends import native
from kps.frontends.optional import is_tf, tf
from kps.runtime import encoding

LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization)


class Piece(Protocol):
    """One thing that a layer holds outside its variables.

    Attributes:
        name: For messages.
        advice: How to make it equal on all workers.
    """

    name: str
    advice: str

    def read(self) -> Any:
        """Returns the piece as plain data and arrays, or None if it is not set."""

    def write(self, value: Any) -> None:
        """Raises ValueError or RuntimeError if this layer cannot take it."""


def install() -> None:
    """Has `Normalization` read its variables.

    Keras copies them into two constants when it adapts or loads, and a trace keeps those. After any
    other assignment, such as a broadcast, the layer would go on with the old statistics.
    """

    def live(name: str) -> property:
        def get(layer: Any) -> Any:
            if name not in vars(layer):
                raise AttributeError(name)
            constant, variable = vars(layer)[name], vars(layer).get(f"adapt_{name}")
            if variable is None or constant is None:
                return constant
            shaped = keras.ops.reshape(variable, tuple(constant.shape))
            return keras.ops.cast(shaped, layer.compute_dtype)

        return property(get, lambda layer, value: vars(layer).update({name: value}))

    keras.layers.Normalization.mean = live("mean")
    keras.layers.Normalization.variance = live("variance")


def pieces_of(layers: Sequence[Any]) -> dict[str, Piece]:
    """Returns the pieces by keys that are the same on all workers, as layers' names are not."""
    seen: Counter[str] = Counter()
    found = {}
    for layer in without_inner_lookups(layers):
        kind = type(layer).__name__
        seen[kind] += 1
        for aspect, piece in _pieces(layer):
            found[f"{kind} {seen[kind]} {aspect}"] = piece
    return found


def lookup_of(layer: Any) -> Any:
    """Returns the layer that holds the vocabulary, which a `TextVectorization` has inside it."""
    if not isinstance(layer, keras.layers.TextVectorization):
        return layer
    return next(x for x in internals.layers_of(layer) if isinstance(x, keras.layers.StringLookup))


def without_inner_lookups(layers: Sequence[Any]) -> list[Any]:
    """Leaves out the lookup of each `TextVectorization`, whose name the script does not know."""
    inner = {id(lookup_of(layer)) for layer in layers if lookup_of(layer) is not layer}
    return [layer for layer in layers if id(layer) not in inner]


def digest(piece: Piece) -> str:
    value = piece.read()
    return "" if value is None else encoding.digest(value)[:16]


def _pieces(layer: Any) -> Iterator[tuple[str, Piece]]:
    if isinstance(layer, LOOKUPS):
        yield "vocabulary", Vocabulary(layer)
    elif isinstance(layer, keras.layers.Discretization):
        yield "boundaries", Boundaries(layer)
    elif hasattr(layer, "save_assets"):
        yield "assets", Assets(layer)
    if type(layer).__module__.startswith("keras."):
        if isinstance(layer, keras.layers.Normalization | keras.layers.Rescaling):
            yield "arguments", Arguments(layer)
        return
    for name, value in vars(layer).items():
        if not name.startswith("_") and _is_constant(value):
            yield name, Attribute(layer, name)


def _is_constant(value: Any) -> bool:
    if native.is_constant(value):
        return True
    return isinstance(value, float | np.floating) or (
        isinstance(value, np.ndarray) and not value.dtype.hasobject
    )


class Vocabulary:
    advice = "Adapt it with kps.adapt, or give every worker the same vocabulary."

    def __init__(self, layer: Any) -> None:
        self._layer, self.name = lookup_of(layer), f"vocabulary of {layer.name!r}"

    def read(self) -> Any:
        layer = self._layer
        if not int(layer.lookup_table.size()):
            return None
        keys, values = layer.lookup_table.export()
        tokens, indices = (values, keys) if layer.invert else (keys, values)
        weights = layer.idf_weights_const.numpy() if layer.output_mode == "tf_idf" else None
        return pack_tokens(tf.gather(tokens, tf.argsort(indices))), weights

    def write(self, value: Any) -> None:
        layer, (tokens, weights) = self._layer, value
        layer.lookup_table = internals.table_from_tokens(layer)(unpack_tokens(tokens))
        internals.record_vocabulary_size(layer)()
        if layer.input_vocabulary is not None:  # A saved file takes it from here.
            layer.input_vocabulary = layer.get_vocabulary(include_special_tokens=False)
        if weights is not None:
            layer.idf_weights = tf.Variable(weights, trainable=False)
            layer.idf_weights_const = layer.idf_weights.value()


def pack_tokens(tokens: Any) -> Any:
    """Turns tokens into arrays of numbers. Tokens are any bytes, and need not be text."""
    if tokens.dtype != tf.string:
        return tokens.numpy()
    return b"".join(tokens.numpy()), tf.strings.length(tokens).numpy()


def unpack_tokens(packed: Any) -> Any:
    if isinstance(packed, np.ndarray):
        return tf.constant(packed)
    joined, lengths = packed
    return tf.strings.substr(joined, tf.cumsum(lengths, exclusive=True), lengths)


class Boundaries:
    advice = "Adapt it with kps.adapt, or give every worker the same bin_boundaries."

    def __init__(self, layer: Any) -> None:
        self._layer, self.name = layer, f"bin boundaries of {layer.name!r}"

    def read(self) -> Any:
        boundaries = self._layer.bin_boundaries
        return None if boundaries is None else np.array(boundaries, "float64")

    def write(self, value: Any) -> None:
        self._layer.bin_boundaries = value.tolist()


class Attribute:
    """A number, array, tensor or TensorFlow variable in a layer of the script's own."""

    advice = "Compute it alike on every worker. If it is meant to differ, begin its name with _."

    def __init__(self, layer: Any, attribute: str) -> None:
        self._layer, self._attribute = layer, attribute
        self.name = f"attribute {attribute!r} of {layer.name!r}"

    @property
    def is_number(self) -> bool:
        return isinstance(getattr(self._layer, self._attribute), float | np.floating)

    def read(self) -> Any:
        return encoding.to_array(getattr(self._layer, self._attribute))

    def write(self, value: Any) -> None:
        own = getattr(self._layer, self._attribute)
        if is_tf(own, "Variable"):
            own.assign(value)
        else:
            is_tensor = keras.ops.is_tensor(own)
            vars(self._layer)[self._attribute] = (
                keras.ops.array(value, own.dtype) if is_tensor else value
            )


class Arguments:
    """Statistics that were passed to a layer, and perhaps computed from one worker's data."""

    advice = "Compute them from all the data, or adapt a Normalization layer with kps.adapt."

    def __init__(self, layer: Any) -> None:
        self._layer, self.name = layer, f"arguments of {layer.name!r}"

    def read(self) -> Any:
        names = ("input_mean", "input_variance", "scale", "offset")
        given = [getattr(self._layer, name, None) for name in names]
        return [None if value is None else np.array(value, "float32") for value in given]

    def write(self, value: Any) -> None:
        raise ValueError("Keras fixes them when it makes the layer")


class Assets:
    """Files that a layer saves, as a tokenizer does."""

    advice = "Make it from the same files on every worker."

    def __init__(self, layer: Any) -> None:
        self._layer, self.name = layer, f"assets of {layer.name!r}"

    def read(self) -> Any:
        with tempfile.TemporaryDirectory(prefix="kps-") as folder:
            self._layer.save_assets(folder)
            files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {str(path.relative_to(folder)): path.read_bytes() for path in files} or None

    def write(self, value: Any) -> None:
        raise ValueError("kps does not know what else rests on them")
