"""A directory of built libraries that several processes may fill at once."""

import contextlib
import fcntl
import grp
import hashlib
import os
import pwd
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from kps.errors import ConfigError, DeadlineError
from kps.log import logger

BUILD_SECONDS = 900.0


def cached(directory: Path, name: str, build: Callable[[Path], None]) -> Path:
    """Returns the library `name`, after calling `build` with a path if no intact copy exists."""
    spare = Path(tempfile.gettempdir()) / f"kps-{os.getuid()}"
    try:
        return _fill(directory.resolve(), name, build)
    except OSError as error:
        problem = f"The op cache {directory} cannot be used ({error.strerror})"
    try:
        spare.mkdir(mode=0o700, exist_ok=True)
        library = _fill(spare.resolve(), name, build)
    except OSError as error:
        raise ConfigError(
            f"{problem}, nor can {spare} ({error.strerror}).\n  Set KPS_CACHE_DIR to a directory "
            "that only you can write to, or run `kps build` when making the image."
        ) from None
    logger.warning("%s, so %s is used. Set KPS_CACHE_DIR to choose.", problem, spare)
    return library


def _fill(directory: Path, name: str, build: Callable[[Path], None]) -> Path:
    library = directory / name
    for folder in (*reversed(directory.parents), directory):
        if not folder.exists():
            folder.mkdir(mode=0o755, exist_ok=True)
        # In a sticky directory, such as /tmp, others cannot replace what is ours.
        _require_private(folder, sticky_will_do=folder != directory)
    if library.exists():
        _require_private(library)
    if _intact(library):
        return library
    with _locked(library.with_suffix(".lock")):
        if _intact(library):
            return library
        if library.exists():
            logger.warning("%s is damaged, and is built again.", library)
        with tempfile.TemporaryDirectory(dir=directory, prefix="building-") as scratch:
            fresh = Path(scratch) / name
            build(fresh)
            fresh.chmod(0o755)
            _checksum_file(library).write_text(_checksum(fresh))
            fresh.replace(library)
    return library


def _intact(library: Path) -> bool:
    # Loading a truncated library kills the process with SIGBUS, so look first.
    try:
        return _checksum_file(library).read_bytes() == _checksum(library).encode()
    except OSError:
        return False


def _checksum(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()


def _checksum_file(library: Path) -> Path:
    return library.with_suffix(".sha256")


def _require_private(path: Path, sticky_will_do: bool = False) -> None:
    """Code is loaded from the cache, so no user but this one and root may have a hand in it."""
    status = path.lstat()
    others = stat.S_IWOTH | (0 if _is_own_group(status.st_gid) else stat.S_IWGRP)
    is_open = status.st_mode & others and not (sticky_will_do and status.st_mode & stat.S_ISVTX)
    if is_open or status.st_uid not in (0, os.getuid()):
        raise PermissionError(0, f"others can write to {path}")


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of that name, and let it write to the user's files."""
    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.getuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info("Waiting for another process to build the ops.")
            # flock has no timeout of its own.
            waiter = threading.Thread(target=fcntl.flock, args=(file, fcntl.LOCK_EX), daemon=True)
            waiter.start()
            waiter.join(BUILD_SECONDS)
            if waiter.is_alive():
                raise DeadlineError(
                    f"Another process has held {path} for {BUILD_SECONDS:.0f} s while building the "
                    "ops.\n  End that process, or set KPS_CACHE_DIR to another directory."
                ) from None
        except OSError:
            pass  # Some network file systems have no locks. Then each process builds.
        yield
