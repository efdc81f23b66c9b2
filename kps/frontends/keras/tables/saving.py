"""A table in Keras's weights file: a description, and its blocks in pieces of a bounded size."""

import contextlib
import json
import secrets
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from kps.checkpoint.tables import check_form
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.tables import links
from kps.tables.table import Table

_FORMAT = 1
_PIECE_BYTES = 16 << 20
_DESCRIPTION = "table"
_thread = threading.local()


def install() -> None:
    def fits(plain: Any, model: Any) -> bool:
        # Keras would else build the whole file in memory, since it counts only the weights.
        return not links.tables_in(model) and bool(plain(model))

    internals.fits_in_memory.patch(fits)


def without_rows() -> contextlib.AbstractContextManager[None]:
    """Keeps the rows out of a checkpoint's file, since the servers write and read those."""
    return hooks.replaced(_thread, "skips_rows", True)


def save(table: Table, store: Any) -> None:
    if getattr(_thread, "skips_rows", False):
        return
    count = 0
    for count, piece in enumerate(_pieces(table), 1):
        store[f"rows_{count}"] = np.frombuffer(piece, "uint8")
    spec = table.spec
    described = {"format": _FORMAT, "token": secrets.token_hex(16), "seed": spec.seed}
    text = json.dumps(described | {"pieces": count} | spec.form)
    store[_DESCRIPTION] = np.frombuffer(text.encode(), "uint8")


def load(table: Table, store: Any) -> None:
    if getattr(_thread, "skips_rows", False):
        return
    if _DESCRIPTION not in store.keys():  # noqa: SIM118 - It is no dict.
        raise ValueError(
            f"This file has no rows for the table {table.label}. Those of a backup are restored "
            "by kps.callbacks.BackupAndRestore, and those of a plain Embedding by write_rows."
        )
    described = json.loads(np.asarray(store[_DESCRIPTION]).tobytes())
    if described["format"] != _FORMAT:
        raise ValueError(f"The table {table.label} was saved by a later kps. Upgrade this one.")
    check_form(table, described)
    with contextlib.ExitStack() as unless_loaded:
        # A copy, since the script may replace the file while the table is in use.
        file = unless_loaded.enter_context(tempfile.TemporaryFile(prefix="kps-"))
        for number in range(1, described["pieces"] + 1):
            file.write(np.asarray(store[f"rows_{number}"]).data)
        file.flush()
        table.load(file, described["token"], described["seed"])
        unless_loaded.pop_all()


def _pieces(table: Table) -> Iterator[bytearray]:
    piece = bytearray()
    for block in table.blocks():
        piece += block
        if len(piece) >= _PIECE_BYTES:
            yield piece
            piece = bytearray()
    if piece:
        yield piece
