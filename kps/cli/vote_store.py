"""What a launcher knows of a job's processes, and which of an elastic job's failures count."""

import math
import signal
from collections.abc import Iterable
from dataclasses import dataclass

from kps.control import messages
from kps.control.messages import Record

_SIGNALLED = 128  # A shell or an agent adds this to the number of a signal.
_SSH_FAILED = 255


@dataclass
class Life:
    """One process of a task.

    Attributes:
        stage: "joining" once it has called `kps.init()`, and "joined" once that has found the job.
        leaving: "finished", "failed" or "lost", if it has said why it leaves. It is "waited" if the
            job did not start in time.
        key: Its name in an elastic job, once it is in touch with that.
        record: Its job's id and its last vote, once it has ended.
        culprit: The task that it blames for the job's failure, or "" if that is nobody's fault.
        error: The job's first error, as this process saw it.
        troubled_at: When the launcher first heard of any trouble from it.
        is_stopped: Whether the launcher has signalled it.
    """

    name: str
    serves: bool
    host: str = ""
    is_restart: bool = False
    stage: str = ""
    leaving: str = ""
    key: str = ""
    record: str = ""
    culprit: str | None = None
    error: str = ""
    troubled_at: float = math.inf
    status: int | None = None
    is_stopped: bool = False
    out_of_memory: bool = False

    @property
    def job(self) -> str:
        return self.record.partition(" ")[0]

    def last_record(self) -> Record | None:
        record = messages.decode(self.record.partition(" ")[2])
        return record if isinstance(record, Record) else None

    def has_finished(self) -> bool:
        record = self.last_record()
        return bool(
            self.status is not None and not self.has_failed() and record and record.finished
        )

    def has_failed(self) -> bool:
        """Whether it has ended badly, and not just because the launcher ended it."""
        return bool(self.status) and not self.is_stopped

    def is_loss(self) -> bool:
        """For a process that has failed: whether an elastic job may go on without it."""
        status, record = self.status or 0, self.last_record()
        if self.leaving == "failed" or self.culprit is not None:
            return False
        was_member = bool(record and record.formed.number)
        is_outside = not was_member and (self.is_restart or bool(self.stage))
        is_killed = status < 0 or _SIGNALLED < status <= _SIGNALLED + signal.SIGRTMAX
        is_cut_off = status == _SSH_FAILED and bool(self.host) and not self.leaving
        return self.serves or self.leaving == "lost" or is_outside or is_killed or is_cut_off


class VoteStore:
    def __init__(self) -> None:
        self._lives: list[Life] = []
        self._ended: list[Life] = []  # In the order of their ends.

    def begin(self, name: str, serves: bool, host: str) -> Life:
        is_restart = any(life.name == name for life in self._lives)
        self._lives.append(Life(name, serves, host, is_restart))
        return self._lives[-1]

    def end(self, life: Life, status: int) -> None:
        life.status = status
        self._ended.append(life)

    def records(self) -> list[str]:
        """The last one of each task."""
        return list({life.name: life.record for life in self._lives if life.record}.values())

    def last_workers(self) -> list[str] | None:
        """The keys of those with which the job has succeeded, if it has."""
        return _latest_workers(life for life in self._ended if life.has_finished()) or None

    def latecomers(self) -> list[str]:
        """Workers that still run, though the job has succeeded without them."""
        last = self.last_workers()
        return [
            life.name
            for life in self._lives
            if last and life.status is None and not life.serves and life.key not in last
            if life.key or life.is_restart  # Else its key is still on the way.
        ]

    def losses(self) -> list[Life] | None:
        """Those that count, once a worker has come to the end of its script. None before that.

        Others may have gone on without that worker, so only the last generation's workers count.
        If one of them has finished, the rest may be killed, but for rank 0, which was to save.
        """
        job = next((life.job for life in self._ended if life.has_finished()), None)
        if job is None:
            return None
        # A job that lost all its workers before this one began may have had later generations.
        last = _latest_workers(life for life in self._ended if life.job == job)
        members = [life for life in self._ended if life.key in last]
        finished = any(life.has_finished() for life in members)
        return [
            life
            for life in members
            if life.has_failed()
            if not finished or life.key == last[0] or 0 < (life.status or 0) < _SIGNALLED
        ]


def _latest_workers(lives: Iterable[Life]) -> list[str]:
    records = filter(None, (life.last_record() for life in lives if not life.serves))
    formed = [record.formed for record in records]
    return max(formed, key=lambda generation: generation.number).workers if formed else []
