"""What ties tasks to their launcher."""

import contextlib
import json
import re
import secrets
import socket
import subprocess
from collections.abc import Iterable

from kps.runtime.launcher import MAX_BYTES

HEARTBEAT_SECONDS = 5.0
# After this, an agent passes on a task's report, up to the end of the line.
REPORT_MARK = b"\x1ekps "

_RELAYED = re.compile(REPORT_MARK + rb"(.*)\n")

_WATCH = 'while read -r line; do groups=$line; done; [ -z "$groups" ] || kill -9 $groups 2>&-'


class Watchdog(subprocess.Popen[bytes]):
    """Kills some process groups when its input ends, as it does even if this process is killed."""

    def __init__(self) -> None:
        super().__init__(
            ["/bin/sh", "-c", _WATCH], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def __enter__(self) -> "Watchdog":
        return self

    def guard(self, groups: Iterable[int]) -> None:
        """Replaces the list."""
        assert self.stdin
        with contextlib.suppress(BrokenPipeError):
            self.stdin.write(" ".join(f"-{group}" for group in groups).encode() + b"\n")


class Relayed:
    """Takes an agent's reports out of its output, which may come in pieces of any size."""

    def __init__(self) -> None:
        self._begun = b""

    def split(self, data: bytes) -> tuple[list[bytes], bytes]:
        """The reports, and the task's own bytes. Empty data ends the stream."""
        whole, self._begun = self._begun + data, b""
        start = whole.rfind(REPORT_MARK[:1], whole.rfind(b"\n") + 1)
        is_marked = start >= 0 and REPORT_MARK.startswith(whole[start : start + len(REPORT_MARK)])
        if data and is_marked and len(whole) - start < 2 * MAX_BYTES:
            whole, self._begun = whole[:start], whole[start:]
        return _RELAYED.findall(whole), _RELAYED.sub(b"", whole)


class Mailbox:
    """The launcher's end of `kps.runtime.launcher`, for one process.

    Attributes:
        record: The last that the process has agreed to.
    """

    def __init__(self) -> None:
        self.name = f"kps-run-{secrets.token_hex(8)}"
        self.record = self._key = ""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{self.name}")
        self._socket.setblocking(False)
        self._task: bytes | None = None
        self._unsent: list[str] = []

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> list[bytes]:
        """Takes all that has come, and returns what the supervisor needs of it now."""
        reports = []
        with contextlib.suppress(BlockingIOError):
            while True:
                data, sender = self._socket.recvfrom(MAX_BYTES)
                if data.startswith(b'["record"'):
                    _, key, record = json.loads(data)
                    reports += [] if key == self._key else [json.dumps(["key", key]).encode()]
                    self._key, self.record, self._task = key, record, sender
                else:
                    reports.append(data)
        self.announce()
        return reports

    def announce(self, *records: str) -> None:
        """Passes on the records of processes that have ended, once this one listens."""
        self._unsent += records
        with contextlib.suppress(OSError):
            while self._task and self._unsent:
                self._socket.sendto(self._unsent[0].encode(), self._task)
                del self._unsent[0]

    def close(self) -> None:
        self._socket.close()
