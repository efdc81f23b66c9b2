"""A directory of files, on a disk or in an object store."""

import contextlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from kps.errors import ConfigError

UNFINISHED = "unfinished-"  # Begins the name of a file on a disk while it is being written.
_BLOCK = 8 << 20


class Storage(Protocol):
    """A file's name is `FILE`, or `FOLDER/FILE` for one in a subdirectory."""

    def names(self, folder: str = "") -> list[str]:
        """Lists the directory or one of its folders. Empty if that does not exist."""

    def reading(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """A local file with that one's contents."""

    def writing(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """A local path to write. The file appears under `name` whole and durably, or not at all."""

    def remove(self, name: str) -> None:
        """Removes a file, which may be gone already."""

    def remove_folder(self, folder: str) -> None:
        """Removes a folder if it is empty."""

    def duplicate(self, name: str, copy: str) -> None:
        """Makes a file that outlasts the original, without moving its data if that can be done."""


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
    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self._path / folder)
        except FileNotFoundError:
            return []

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        yield self._path / name

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        target = self._path / name
        if self._is_linked(target.parent):
            raise PermissionError(f"{target.parent} is a link to another directory")
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(UNFINISHED + target.name)
        draft.unlink(missing_ok=True)
        try:
            yield draft
            _sync(draft)
            draft.rename(target)
            for folder in {target.parent, self._path}:
                _sync(folder)
        finally:
            draft.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        path = self._path / name
        # A checkpoint that was linked in from elsewhere keeps its files.
        (path.parent if self._is_linked(path.parent) else path).unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            (self._path / folder).rmdir()

    def duplicate(self, name: str, copy: str) -> None:
        with self.writing(copy) as draft:
            try:
                os.link(self._path / name, draft)
            except OSError:  # Some shared file systems have no hard links.
                shutil.copyfile(self._path / name, draft)

    def _is_linked(self, folder: Path) -> bool:
        return folder != self._path and folder.is_symlink()


class Remote:
    """An object appears only when its upload is complete."""

    def __init__(self, directory: str) -> None:
        self._directory = directory.rstrip("/")

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="kps-") as folder:
            path = Path(folder, Path(name).name)
            with self._open(name, "rb") as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy, _BLOCK)
            yield path

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="kps-") as folder:
            yield (path := Path(folder, Path(name).name))
            with path.open("rb") as source, self._open(name, "wb") as copy:
                shutil.copyfileobj(source, copy, _BLOCK)

    def _url(self, name: str) -> str:
        return f"{self._directory}/{name}" if name else self._directory

    def _open(self, name: str, mode: str) -> Any:
        raise NotImplementedError


class _Fsspec(Remote):
    def __init__(self, files: Any, directory: str) -> None:
        super().__init__(directory)
        self._files, self._listing = files, threading.Lock()
        # In S3, the calls that make and remove a folder would act on the bucket.
        self._has_folders = "s3" not in files.protocol

    def names(self, folder: str = "") -> list[str]:
        try:
            with self._listing:  # Another thread's older listing must not refill the cache.
                self._files.invalidate_cache()
                paths = self._files.ls(self._url(folder), detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self._url(name))

    def remove_folder(self, folder: str) -> None:
        if self._has_folders:
            with contextlib.suppress(OSError):
                self._files.rmdir(self._url(folder))

    def duplicate(self, name: str, copy: str) -> None:
        self._files.cp_file(self._url(name), self._url(copy))

    def _open(self, name: str, mode: str) -> Any:
        if mode == "wb" and self._has_folders:
            self._files.makedirs(self._url(name.rpartition("/")[0]), exist_ok=True)
        return self._files.open(self._url(name), mode)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
