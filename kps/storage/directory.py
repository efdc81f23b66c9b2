"""A directory of files, on a disk or in an object store."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from kps.errors import ConfigError

_BLOCK = 8 << 20


class Storage(Protocol):
    def names(self) -> list[str]:
        """Empty if the directory does not exist."""

    def reading(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """A local file with that one's contents."""

    def writing(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """A local path to write. The file appears under `name` whole and durably, or not at all."""

    def remove(self, name: str) -> None:
        """It may be gone already."""


def located(directory: str) -> str:
    """As another process would have to name it."""
    if _scheme_of(directory):
        return directory
    return str(Path(directory.removeprefix("file://")).expanduser().absolute())


def _scheme_of(directory: str) -> str:
    found = re.match(r"([a-zA-Z][\w+.-]*)://", directory)
    return found[1] if found and found[1] != "file" else ""


def open_storage(
    directory: str, native: Callable[[str, str], Storage | None] | None = None
) -> Storage:
    """`native` opens a URL of a given scheme, if the framework has a file system for that."""
    if not (scheme := _scheme_of(directory)):
        return _Local(Path(located(directory)))
    if native and (storage := native(directory, scheme)):
        return storage
    try:
        import fsspec

        return _Fsspec(*fsspec.core.url_to_fs(directory))
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"Nothing here can open {directory}: {error}.\n  Install kps's `fsspec` extra, and the "
            f"fsspec package for {scheme}:// if that is not S3. On TensorFlow 2.16 the "
            "`tensorflow-io` extra serves too."
        ) from None


class _Local:
    _UNFINISHED = "unfinished-"

    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> list[str]:
        try:
            return os.listdir(self._path)
        except FileNotFoundError:
            return []

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        yield self._path / name

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        self._path.mkdir(parents=True, exist_ok=True)
        draft = self._path / (self._UNFINISHED + name)
        try:
            yield draft
            _sync(draft)
            draft.rename(self._path / name)
            _sync(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class Remote:
    """An object appears only when its upload is complete."""

    def __init__(self, directory: str) -> None:
        self._directory = directory.rstrip("/")

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="kps-") as folder:
            with self._open(name, "rb") as source, open(Path(folder, name), "wb") as copy:
                shutil.copyfileobj(source, copy, _BLOCK)
            yield Path(folder, name)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="kps-") as folder:
            yield Path(folder, name)
            with open(Path(folder, name), "rb") as source, self._open(name, "wb") as copy:
                shutil.copyfileobj(source, copy, _BLOCK)

    def _open(self, name: str, mode: str) -> Any:
        raise NotImplementedError


class _Fsspec(Remote):
    def __init__(self, files: Any, directory: str) -> None:
        super().__init__(directory)
        self._files = files

    def names(self) -> list[str]:
        self._files.invalidate_cache()
        try:
            return [p.rpartition("/")[2] for p in self._files.ls(self._directory, detail=False)]
        except FileNotFoundError:
            return []

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(f"{self._directory}/{name}")

    def _open(self, name: str, mode: str) -> Any:
        if mode == "wb" and "s3" not in self._files.protocol:  # There it would make a bucket.
            self._files.makedirs(self._directory, exist_ok=True)
        return self._files.open(f"{self._directory}/{name}", mode)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
