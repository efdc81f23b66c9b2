"""`save_weights` into memory, though Keras takes only a path."""

import contextlib
import functools
import io
import tempfile
from pathlib import Path
from typing import Any

from kps.dealing import setting
from kps.frontends import hooks
from kps.frontends.keras import internals

_diverted: dict[str, tuple[io.BytesIO, contextlib.ExitStack]] = {}  # By path.


def saved_in_memory(model: Any) -> io.BytesIO:
    _divert_stores()
    memory = io.BytesIO()
    with tempfile.TemporaryDirectory(prefix="kps-") as folder, contextlib.ExitStack() as stack:
        path = Path(folder, "model.weights.h5")
        _diverted[str(path)] = memory, stack
        stack.callback(_diverted.pop, str(path))
        stack.enter_context(setting.solo())
        model.save_weights(str(path))
        # A model's class may have its own way to save.
        return io.BytesIO(path.read_bytes()) if path.exists() else memory


@functools.cache
def _divert_stores() -> None:
    def open_store(plain: Any, store: Any, *args: Any, **kwargs: Any) -> None:
        if not (found := args and _diverted.get(str(args[0]))):
            return plain(store, *args, **kwargs)  # type: ignore[no-any-return]
        memory, stack = found
        plain(store, memory, *args[1:], **kwargs)
        stack.callback(store.close)  # Left open by an error, it would crash HDF5 at exit.

    hooks.patch(internals.WeightsStore, "__init__", open_store)
