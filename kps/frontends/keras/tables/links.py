"""From Keras's objects to their tables.

A table's layer has one weight, which is always zero and holds no row. Its gradient is how the
backward pass reaches the table, and how the optimizer finds it.
"""

import importlib
from collections.abc import Iterable
from typing import Any

from kps.engine import tables
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.tables import calls
from kps.tables.table import Table

backend: calls.Backend = importlib.import_module(f"kps.ops.{internals.BACKEND}.tables")


class KerasTable(Table):
    """A table, with what its layer knows of it.

    Attributes:
        optimizer: The layer's own, which is kept here so that Keras does not track it.
        rate: That one's learning rate: a number, or a schedule.
        calls: How often the layer has been called on symbolic tensors.
    """

    optimizer: Any = None
    rate: Any = None
    calls = 0


def any_exists() -> bool:
    return bool(tables.handles)


def table_of(weight_or_layer: Any) -> KerasTable | None:
    return found if isinstance(found := hooks.linked(weight_or_layer), KerasTable) else None


def tables_among(weights_or_layers: Iterable[Any]) -> list[KerasTable]:
    return list(filter(None, map(table_of, weights_or_layers))) if any_exists() else []


def tables_in(model: Any) -> list[KerasTable]:
    return tables_among(internals.layers_of(model)) if any_exists() else []
