"""What SIGTERM does during `fit`: the task leaves, or the whole job saves and stops."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from kps.engine.library import State
from kps.errors import DeadlineError, PeerLostError, TerminatedError
from kps.log import logger
from kps.runtime import encoding, session
from kps.runtime.signals import TERMINATED_STATUS

# Rank 0 may wait for the write under way, for the tables and for its own write.
_WAITS_FOR_WRITES = 3
UNSAVED = "Stopping on a SIGTERM, without a checkpoint of this step. "


@encoding.message
class ShutdownRequest(NamedTuple):
    leaves: bool = False  # Whether this worker, or a ps task that it speaks for, has had a SIGTERM.
    halts: bool = False  # Whether it knows that the whole job is to save and stop.


class Preemption:
    """Holds SIGTERM back during one `fit`, and decides with the other workers what it means.

    Attributes:
        halting: Whether the workers are to stop at once, and save.
    """

    def __init__(self, saves: bool) -> None:
        self._job, self._saves = session.current(), saves
        self._hears_servers = saves and not self._job.alone and not self._job.replay
        self.halting = False
        self._job.termination.defer()
        self._has_notice()

    def request(self) -> ShutdownRequest:
        return ShutdownRequest(self._job.termination.requested or self._has_notice(), self.halting)

    def decide(self, requests: Iterable[ShutdownRequest]) -> None:
        leaving, halting = zip(*requests, strict=True)
        least = self._job.settings.min_workers if self._job.replay else len(leaving)
        too_few = any(leaving) and len(leaving) - sum(leaving) < least
        self.halting = any(halting) or (too_few and self._saves)

    def halt(self, save: Callable[[], str]) -> NoReturn:
        """Ends every task, with status 143 only if the checkpoint is saved.

        Args:
            save: Called on rank 0. It returns the checkpoint's path, or ends the job with an error.
        """
        job = self._job
        if job.rank == 0:
            try:
                path = save()
            except SystemExit:  # A task was lost meanwhile, and too few were left to regroup.
                raise PeerLostError(
                    f"{UNSAVED}A task has left before its tables were saved."
                ) from None
            logger.info("%s", job.fail(TerminatedError(f"Stopping on a SIGTERM. Saved {path}.")))
            raise SystemExit(TERMINATED_STATUS)
        if job.attendant:  # Rank 0 ends the job when it has all parts.
            with contextlib.suppress(PeerLostError):
                job.attendant.attend()
        # This is no exchange, which would make the workers regroup if rank 0 were killed.
        deadline = time.monotonic() + _WAITS_FOR_WRITES * job.settings.stall_timeout
        while not job.engine.reaches(State.CLOSED) and time.monotonic() < deadline:
            pass
        try:
            job.check()
        except PeerLostError:
            # Here any task may leave on a SIGTERM, so only rank 0's status tells how the save went.
            if job.presence:
                raise SystemExit(TERMINATED_STATUS) from None
            raise
        raise job.fail(
            DeadlineError(
                f"{job.name} is stopping on a SIGTERM, but rank 0 has not saved a checkpoint. "
                "If it is only slow, raise KPS_STALL_TIMEOUT."
            )
        )

    def leave_if_asked(self) -> None:
        if self._job.termination.requested and not self.halting:
            logger.info("%s is leaving on a SIGTERM.", self._job.name)
            raise SystemExit(TERMINATED_STATUS)

    def end(self) -> None:
        self.close()
        self.leave_if_asked()

    def close(self) -> None:
        """Lets a SIGTERM end the process at once again."""
        self._job.termination.release()
        if self._hears_servers and session.current_if_any() is self._job:
            self._job.engine.heed_notices(False)

    def _has_notice(self) -> bool:
        return self._hears_servers and self._job.engine.heed_notices(True)
