"""How a newcomer learns which of a job's processes share its machine."""

import contextlib
import re
import socket
import time
from pathlib import Path

_PATIENCE_SECONDS = 2.0


class MachineMarker:
    """An abstract Unix socket whose name says what the job calls this machine.

    Args:
        machine: That name, or "" for the one that is in use here, if any is.
    """

    def __init__(self, job: str, incarnation: str, machine: str) -> None:
        prefix = f"kps machine {job[:16]}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as turn:
            if not machine:
                _take(turn, prefix)  # A machine's processes may all start at once.
                table = Path("/proc/net/unix").read_text(errors="replace")
                machine = min(
                    re.findall(rf"@{re.escape(prefix)} (\w+) ", table), default=incarnation
                )
            self._socket.bind(f"\0{prefix} {machine} {incarnation}")
        self.machine = machine

    def close(self) -> None:
        self._socket.close()


def _take(turn: socket.socket, name: str) -> None:
    """Without its turn, a process may at worst count as a machine of its own."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not turn.getsockname() and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return turn.bind(f"\0{name}")
        time.sleep(0.005)
