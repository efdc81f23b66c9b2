"""Under `kps.distribute()`, a model's file is written once, and every worker can load it."""

import contextlib
import fcntl
import functools
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from kps.collectives import objects
from kps.dealing import setting
from kps.errors import DeadlineError
from kps.frontends import hooks
from kps.frontends.keras.sharded import default
from kps.runtime import session
from kps.training import exceptions

_EVERYWHERE = "which every worker must call under kps.distribute()"


def install() -> None:
    for name in ("save", "save_weights", "export"):
        hooks.patch(keras.Model, name, functools.partial(_write, f"model.{name}"))
    hooks.patch(keras.Model, "load_weights", _load_weights)
    _patch_function(keras.saving.save_model, functools.partial(_write, "save_model"))
    _patch_function(keras.saving.load_model, _load_model)
    _patch_function(keras.utils.get_file, _download)


def _patch_function(plain: Any, handler: Any) -> None:
    """Replaces it in each module that has imported it, and so in the script too."""
    function = plain.__name__
    for name, module in list(sys.modules.items()):
        is_known = name == "__main__" or name.partition(".")[0] == "keras"
        if is_known and vars(module).get(function) is plain:
            hooks.patch(module, function, handler)


def _write(title: str, plain: Any, *args: Any, **kwargs: Any) -> Any:
    """Rank 0 writes, and the others wait for that. If it is lost meanwhile, the next one writes."""
    if not setting.for_this_call() or not session.has_peers():
        return plain(*args, **kwargs)
    outcome: dict[str, Any] = {}

    def write() -> Any:
        outcome.clear()
        objects.survey(f"{title}, {_EVERYWHERE}", None)  # Nobody is still reading the old file.
        if session.rank() == 0:
            try:
                with setting.solo():
                    outcome["result"] = plain(*args, **kwargs)
            except Exception as error:
                outcome["error"] = error
        session.current().attend()
        failure = exceptions.describe(outcome["error"], True) if "error" in outcome else None
        return objects.survey(f"the end of {title}", failure)[0]

    if failure := session.current().together(title, write):
        raise outcome.get("error") or exceptions.like(failure)
    return outcome.get("result")


def _load_weights(plain: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    with _same_file(filepath, "model.load_weights") as path:
        return plain(model, path, *args, **kwargs)


def _load_model(plain: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    with default.wrapping(default.of_this_call()), _same_file(filepath, "load_model") as path:
        return plain(path, *args, **kwargs)


@contextlib.contextmanager
def _same_file(given: Any, title: str) -> Iterator[Any]:
    """Yields the path of a file like rank 0's, which is sent to machines that lack it."""
    is_path = isinstance(given, str | os.PathLike) and "://" not in os.fspath(given)
    if not (setting.for_this_call() and session.has_peers() and is_path):
        yield given
        return
    path = Path(given)

    def compare() -> tuple[str | None, bytes | None]:
        session.current().attend()
        objects.survey(f"{title}, {_EVERYWHERE}", None)  # A callback of rank 0's may be writing.
        digests = objects.survey("the comparison of files", _digest(path))
        source = next((rank for rank, digest in digests.items() if digest), None)
        if source is None or len(set(digests.values())) == 1:
            return digests[0], None
        own = path.read_bytes() if session.rank() == source else None
        return digests[source], objects.broadcast_object(own, source)

    digest, contents = session.current().together(title, compare)
    with contextlib.ExitStack() as stack:
        stack.enter_context(setting.solo())
        if contents is not None and _digest(path) != digest:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kps-"))
            (given := Path(folder, path.name)).write_bytes(contents)
        yield given


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download(plain: Any, *args: Any, **kwargs: Any) -> Any:
    """Has a machine's workers take turns, so that only the first one downloads."""
    if not setting.is_on() or not session.has_peers():
        return plain(*args, **kwargs)
    with open(__file__, "rb") as lock:
        deadline = time.monotonic() + (seconds := session.settings().stall_timeout)
        while time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
            else:
                return plain(*args, **kwargs)
    raise DeadlineError(
        f"{session.current().name} waited {seconds:g} s for another process on its machine to "
        "finish a download in keras.utils.get_file.\n  If that is only slow, raise "
        "KPS_STALL_TIMEOUT."
    )
