"""Compares the adapted layers that are no part of the model, but prepare its data.

The root's state cannot be taken there, since the data may have been through them already.
"""

import gc
from collections.abc import Sequence
from typing import Any

import keras

from kps.errors import MismatchError
from kps.frontends import all_layers
from kps.frontends.keras import layer_state
from kps.runtime import session

_KINDS = (*layer_state.LOOKUPS, keras.layers.Discretization, keras.layers.Normalization)
_DIFFERS = "Rank %d and rank %d differ in the %s, which is outside the model.\n  %s"

Digests = dict[str, list[str]]


class Outsiders:
    """The adapted layers of this process that are not among `inside`."""

    def __init__(self, inside: Sequence[Any]) -> None:
        known = set(map(id, inside))
        self._layers: list[Any] = []
        if any(id(layer) not in known for layer in _all_adapted()):
            gc.collect()  # Layers are in cycles, so one that was dropped may still be there.
            self._layers = [layer for layer in _all_adapted() if id(layer) not in known]

    def digests(self) -> Digests:
        found: Digests = {}
        for layer in self._layers:
            found.setdefault(type(layer).__name__, []).append(_digest(layer))
        return found

    def check(self, wanted: Digests, root: int) -> None:
        for layer in self._layers:
            kind, piece = type(layer).__name__, _piece(layer)
            if kind in wanted and _digest(layer) not in wanted[kind]:
                problem = _DIFFERS % (session.rank(), root, piece.name, piece.advice)
                raise session.current().fail(MismatchError(problem))


class _Statistics:
    advice = "Adapt it with kps.adapt."

    def __init__(self, layer: Any) -> None:
        self._layer, self.name = layer, f"statistics of {layer.name!r}"

    def read(self) -> Any:
        return [weight.numpy() for weight in self._layer.weights]


def _all_adapted() -> list[Any]:
    found = (each for each in list(all_layers.by_id.values()) if isinstance(each, _KINDS))
    return layer_state.without_inner_lookups(list(filter(_is_whole, found)))


def _is_whole(layer: Any) -> bool:
    """Returns False for what a constructor that raised has left behind."""
    held = vars(layer)
    has_lookup = any(isinstance(value, keras.layers.StringLookup) for value in held.values())
    return has_lookup or bool({"lookup_table", "summary", "input_mean"} & held.keys())


def _piece(layer: Any) -> Any:
    if isinstance(layer, keras.layers.Normalization):
        return _Statistics(layer)
    is_lookup = isinstance(layer, layer_state.LOOKUPS)
    return (layer_state.Vocabulary if is_lookup else layer_state.Boundaries)(layer)


def _digest(layer: Any) -> str:
    return layer_state.digest(_piece(layer))
