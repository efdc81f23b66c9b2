"""Writes checkpoints while training goes on, and keeps the job's claim on their directory."""

import concurrent.futures.thread  # noqa: F401 - Its exit hook must be registered before ours.
import contextlib
import os
import threading
import time
from collections.abc import Callable

from kps.checkpoint.files import CheckpointDirectory
from kps.errors import ConfigError, KpsError
from kps.log import logger
from kps.runtime import session
from kps.storage import claim

MOST_FAILURES = 3  # In a row.
# Where rank 0 may be lost, the next ranks keep claims too, so that the job never lacks one.
_ELASTIC_CLAIMS = 3

_open: dict[str, "Writer"] = {}  # By location. A writer outlasts a `fit` that an error has ended.


class Writer:
    """Makes one write at a time. One that has not begun gives way to the next, to bound memory.

    Attributes:
        saved: The name of the last checkpoint that it has written.
        owner: The thread that runs `fit`.
    """

    def __init__(self, directory: CheckpointDirectory) -> None:
        if earlier := _open.get(directory.location):
            earlier.close()
        self._job, self._directory = session.current(), directory
        self._patience = self._job.settings.stall_timeout
        self.claim = claim.Claim(directory.storage, directory.location, self._job.id)
        self.saved, self.owner = "", threading.current_thread()
        self._writes: list[Callable[[], str]] = []
        self._began, self._has_failed_job = 0.0, False
        self._failures: list[str] = []  # Since the last save that succeeded.
        self._changed, self._closed = threading.Condition(), threading.Event()
        _open[directory.location] = self
        self._job.unfinished.add(self)

    def keep_claim(self) -> None:
        """Renews the claim from now on, whenever this worker's rank calls for one."""
        if self._job.rank == 0 or self._job.presence:
            threading.Thread(target=self._renew, name="kps-claim", daemon=True).start()

    def start(self, write: Callable[[], str]) -> None:
        """Queues `write`, which returns the name of its checkpoint or raises."""
        with self._changed:
            if not self._writes:
                self._began = time.monotonic()
                threading.Thread(target=self._run, name="kps-checkpoint", daemon=True).start()
            self._writes[1:] = [write]

    def finish(self) -> str:
        """Waits for all writes. Returns why the last one has failed, or an empty string."""
        with self._changed:
            while self._writes and not self._is_stuck():
                self._changed.wait(self._began + self._patience - time.monotonic())
            return self.failure(at_least=1)

    def failure(self, at_least: int = MOST_FAILURES) -> str:
        """Returns an error's text if that many saves in a row have failed, or if one is stuck."""
        with self._changed:
            if self._is_stuck():
                why = f"a write has not ended after {self._patience:g} s (KPS_STALL_TIMEOUT)"
                return self._described(why)
            if len(self._failures) < at_least:
                return ""
            count = f" ({len(self._failures)} saves in a row)" if len(self._failures) > 1 else ""
            return self._described(self._failures[-1] + count)

    def close(self, whole_job: bool = False) -> None:
        """Finishes the writes, and gives up the claim."""
        if self._closed.is_set():
            return
        failure = self.finish()
        self._closed.set()
        self.claim.release(min(self._patience, claim.LAPSE_SECONDS), whole_job)
        if not failure and _open.get(self._directory.location) is self:  # Else `land` reports it.
            del _open[self._directory.location]

    def land(self) -> None:
        """Called as the process leaves the job, if its script has left `fit` by an exception."""
        self.close()
        if (failure := self.finish()) and not self._has_failed_job:
            raise self.fail(ConfigError(failure))

    def fail(self, error: KpsError) -> KpsError:
        """Ends the job with `error`, which it returns for raising, and frees the directory."""
        self._has_failed_job = True
        self.close()
        return self._job.fail(error)

    def _described(self, why: str) -> str:
        return f"Cannot save a checkpoint in {self._directory.path}: {why}. Earlier ones are kept."

    def _is_stuck(self) -> bool:
        return bool(self._writes) and time.monotonic() - self._began >= self._patience

    def _run(self) -> None:
        with self._changed:
            write = self._writes[0]
        while True:
            try:
                saved, failures = write(), []
            except Exception as error:  # Each file system has classes of its own.
                saved, failures = self.saved, [*self._failures, brief(error)]
                logger.error("%s", self._described(brief(error)))
            with self._changed:
                self.saved, self._failures, self._began = saved, failures, time.monotonic()
                del self._writes[0]
                self._changed.notify_all()
                if not self._writes:
                    return
                write = self._writes[0]

    def _renew(self) -> None:
        while not self._closed.wait(claim.RENEWAL_SECONDS):
            if session.current_if_any() is not self._job:
                return self.close()
            if self._job.rank < _ELASTIC_CLAIMS:
                with contextlib.suppress(Exception):  # The next save meets the same error.
                    self.claim.hold()


def brief(error: object) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def _close_all() -> None:
    for writer in list(_open.values()):
        # A thread that is still training closes its own writer.
        if writer.owner is threading.main_thread() or not writer.owner.is_alive():
            writer.close()


# An `atexit` handler would come too late: Python stops its thread pools before it runs those, and
# the clients of object stores resolve host names in one.
with contextlib.suppress(RuntimeError):  # The main thread has ended already.
    threading._register_atexit(_close_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_open.clear)
