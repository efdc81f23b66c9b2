"""A job's claim on a directory, which keeps a second job out for as long as the first one lives.

A claim is a small file that its holder keeps rewriting, so it needs no lock and works in an object
store. A process writes its own file before it looks for others, so of two that start together at
least one sees the other. No clocks are compared: a claim lapses when it is seen not to change.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple

from kps.clock import Clock
from kps.errors import ConfigError
from kps.log import logger
from kps.storage.directory import UNFINISHED, Storage

RENEWAL_SECONDS, LAPSE_SECONDS = 3.0, 15.0
_POLL_SECONDS = 0.25
_NAME = re.compile(r"claim-[0-9a-f]{16}-[0-9a-f]{8}")


class _Holder(NamedTuple):
    """The contents of a claim. The defaults stand for a file that cannot be read."""

    host: str = "an unknown host"
    pid: int = 0
    started: str = ""  # The process's start time, which tells it from a later one with that pid.
    system: str = ""  # Equal for processes that can see each other in /proc.
    location: str = ""
    holds: bool = False  # False while it is still looking for other claims.
    renewals: int = 0

    def is_running(self) -> bool | None:
        """Returns None if the process cannot be seen from here."""
        return _start_of(self.pid) == self.started if self.system == _system() else None


def is_claimed_by(job: str, storage: Storage) -> bool:
    return any(name.startswith(_prefix(job)) for name in storage.names())


class Claim:
    """One process's claim. Several processes of one job may each have one.

    Args:
        job: The job's id, or an empty string in a job of one.
    """

    def __init__(self, storage: Storage, location: str, job: str) -> None:
        self._storage, self._lock = storage, threading.Lock()
        self._prefix = _prefix(job or secrets.token_hex(16))
        self._name = self._prefix + secrets.token_hex(4)
        pid = os.getpid()
        self._own = _Holder(socket.gethostname(), pid, _start_of(pid), _system(), location)
        self._written = 0.0
        self._is_released = False

    def hold(self) -> None:
        """Takes or renews the claim. Call it before changing anything in the directory.

        Raises:
            ConfigError: Another job is using the directory.
        """
        with self._lock:
            if self._is_released:
                raise OSError("this process has given up its claim on the directory")
            names = self._storage.names()
            if self._name not in names:  # It may have lapsed while this process was suspended.
                self._write(holds=False)
                names = self._storage.names()
            try:
                self._outlast_rivals(names, competes=True)
            except ConfigError:
                self._storage.remove(self._name)
                raise
            self._write(holds=True)

    def check(self) -> None:
        """Raises the same error as `hold`, for a process that only reads. It writes no claim."""
        self._outlast_rivals(self._storage.names(), competes=False)

    def has_rivals(self) -> bool:
        return any(rival.holds for rival in self._rivals(self._storage.names()).values())

    def release(self, patience: float, whole_job: bool = False) -> None:
        """Ends the claim for good. With `whole_job`, removes those of lost workers too."""
        self._is_released = True
        if not self._own.renewals or not self._lock.acquire(timeout=patience):
            return
        try:
            for name in self._storage.names() if whole_job else [self._name]:
                if name.removeprefix(UNFINISHED).startswith(self._prefix):
                    self._storage.remove(name)
        except Exception as error:  # The claim lapses by itself.
            logger.debug("Cannot remove %s: %s", self._name, error)
        finally:
            self._lock.release()

    def _outlast_rivals(self, names: list[str], competes: bool) -> None:
        """Returns once no other job has a claim, and removes the claims that have lapsed."""
        clock = Clock(RENEWAL_SECONDS)
        first_seen: dict[str, tuple[int, float]] = {}  # Each claim's renewals then, and the time.
        while True:
            must_wait = False
            for name, rival in self._rivals(names).items():
                if name not in first_seen or (rival.renewals and not first_seen[name][0]):
                    first_seen[name] = rival.renewals, clock.read()
                renewals, since = first_seen[name]
                is_renewed = rival.renewals > renewals
                is_running, is_overdue = rival.is_running(), clock.read() - since > LAPSE_SECONDS
                # A suspended process still counts, unless this is only a copy of its directory.
                is_suspended = is_overdue and is_running and rival.location == self._own.location
                if is_running is False or (is_overdue and not is_renewed and not is_suspended):
                    with contextlib.suppress(OSError):  # A worker that only reads may not remove.
                        if UNFINISHED + name in names:  # It was killed while it renewed.
                            self._storage.remove(UNFINISHED + name)
                        self._storage.remove(name)
                    continue
                if not rival.holds and (self._own.holds or not competes):
                    continue  # That job has come later, and gives way.
                has_priority = rival.holds or name < self._name
                if is_overdue or (is_renewed and has_priority):
                    raise ConfigError(
                        f"Another job is using {self._own.location}: process {rival.pid} on "
                        f"{rival.host}.\n  Give each job a backup_dir of its own, or end that one."
                    )
                must_wait = True
            if not must_wait:
                return
            time.sleep(_POLL_SECONDS)
            if competes and time.monotonic() - self._written > RENEWAL_SECONDS:
                self._write(self._own.holds)
            names = self._storage.names()

    def _rivals(self, names: list[str]) -> dict[str, _Holder]:
        rivals = {}
        for name in names:
            if _NAME.fullmatch(name) and not name.startswith(self._prefix):
                try:
                    with self._storage.reading(name) as path:
                        rivals[name] = _Holder(**json.loads(path.read_bytes()))
                except Exception:  # It is damaged, or has just been replaced or removed.
                    rivals[name] = _Holder()
        return rivals

    def _write(self, holds: bool) -> None:
        own = self._own._replace(holds=holds, renewals=self._own.renewals + 1)
        with self._storage.writing(self._name) as path:
            path.write_text(json.dumps(own._asdict()))
        self._own, self._written = own, time.monotonic()


def _prefix(job: str) -> str:
    return f"claim-{hashlib.sha256(job.encode()).hexdigest()[:16]}-"


def _system() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"


def _start_of(pid: int) -> str:
    """Returns an empty string if that process has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ""
    return "" if state == "Z" else fields[18]
