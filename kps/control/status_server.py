"""Where a task answers `kps status`: a socket for its own user and host, and its control port."""

import contextlib
import hmac
import os
import re
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import zmq

from kps.cluster.tasks import Cluster
from kps.control import messages, network
from kps.control.messages import Answer, Ask, Ended, Follow, Message, Refuse
from kps.control.sockets import Sockets

PATIENCE_SECONDS = 0.3


class Sign(NamedTuple):
    """What the name of a status server's abstract Unix socket says."""

    name: str
    cluster: str
    port: int  # The control port under which its task is listed, or 0.


def signs() -> list[Sign]:
    """Of this user's tasks on this host, in the order of their ports."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    found = set(re.findall(rf"@(kps status {os.geteuid()} (\w+) (\d+) \w+)$", table, re.MULTILINE))
    return sorted((Sign(name, job, int(port)) for name, job, port in found), key=lambda s: s.port)


class StatusServer:
    """
    Args:
        proof: What a question must carry, or "".
        picture: Gives the answer without waiting.

    Attributes:
        sockets: Set once no other thread reads the control port, if that is to stay open.
        last_word: What the followers are told when the server closes.
    """

    def __init__(self, cluster: Cluster, proof: str, picture: Callable[[], str]) -> None:
        self.sockets: Sockets | None = None
        self.last_word: Ended | None = None
        self._followers: list[socket.socket] = []
        self._proof, self._picture = proof, picture
        port = cluster.me.address.port if cluster.me.address else 0
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(
            f"\0kps status {os.geteuid()} {cluster.digest()} {port} {secrets.token_hex(4)}"
        )
        self._listener.listen()
        self._listener.setblocking(False)
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def serve(self, seconds: float) -> None:
        """Returns after one question, after `wake`, or after that long."""
        sockets, listener = self.sockets, self._listener.fileno()
        watched = [self._wakeup, listener, *([sockets.port] if sockets else [])]
        for source in zmq.select(watched, [], [], seconds)[0]:
            if source == self._wakeup:
                os.eventfd_read(self._wakeup)
            elif source == listener:
                with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
                    if network.is_own_user(connection):
                        connection.settimeout(PATIENCE_SECONDS)
                        question = messages.decode(connection.recv(messages.MAX_JOIN_BYTES))
                        answer = self._answer(question)
                        if answer:
                            connection.sendall(messages.encode(answer))
                        else:
                            self._followers.append(connection.dup())
            elif sockets:
                sockets.requests([source])

    def wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    def close(self) -> None:
        for follower in self._followers:
            with contextlib.suppress(OSError), follower:
                if self.last_word:
                    follower.sendall(messages.encode(self.last_word))
        self._listener.close()
        os.close(self._wakeup)

    def _answer(self, question: Message | None) -> Message | None:
        """Returns None for a follower, whose answer comes at the end."""
        proof = question.proof if isinstance(question, Ask | Follow) else ""
        if self._proof and not (proof.isascii() and hmac.compare_digest(proof, self._proof)):
            return Refuse(f"it has a secret, and KPS_SECRET is {'another' if proof else 'not set'}")
        return None if isinstance(question, Follow) else Answer(self._picture())
