"""What a task and `kps run` tell each other, as JSON datagrams: a kind, then its values.

When one task fails, the others follow within milliseconds and may well exit before it does. So
each says whom it blames, and the launcher names the right one.
"""

import contextlib
import json
import socket

from kps import config

SOCKET_VARIABLE = config.LAUNCHER_PREFIX + "SOCKET"
MAX_BYTES = 1 << 17
_PATIENCE_SECONDS = 10.0
_MOST_ERROR_CHARACTERS = 2000


def blame(task: str, culprit: str, error: str = "") -> None:
    tell("blame", task, culprit, error[:_MOST_ERROR_CHARACTERS])


def tell(*message: object) -> bool:
    """Returns whether a launcher has got it."""
    name = config.environment().get(SOCKET_VARIABLE)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        data = json.dumps(message).encode()
        return bool(name and link.sendto(data, socket.MSG_DONTWAIT, f"\0{name}"))
    return False


class Link:
    """The launcher of `kps.control.presence`.

    When all workers are lost, the restarted ones begin another job under the same launcher. So each
    record travels behind its job's id, and those of other jobs are dropped.
    """

    def __init__(self, name: str) -> None:
        self._launcher, self._job = f"\0{name}", ""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind("")
        self._socket.settimeout(_PATIENCE_SECONDS)

    @classmethod
    def if_any(cls) -> "Link | None":
        name = config.environment().get(SOCKET_VARIABLE)
        return cls(name) if name else None

    def fileno(self) -> int:
        return self._socket.fileno()

    def deposit(self, job: str, key: str, record: str) -> None:
        self._job, message = job, json.dumps(["record", key, f"{job} {record}"])
        with contextlib.suppress(OSError):
            self._socket.sendto(message.encode(), self._launcher)

    def receive(self) -> str:
        data, sender = self._socket.recvfrom(MAX_BYTES)
        job, _, record = data.decode(errors="replace").partition(" ")
        return record if sender == self._launcher.encode() and job == self._job else ""

    def close(self) -> None:
        self._socket.close()
