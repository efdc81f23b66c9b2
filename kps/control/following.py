"""How `kps status --watch` learns whether a job that has vanished has succeeded."""

import contextlib
import socket
from collections.abc import Sequence

import zmq

from kps.cluster.tasks import Address
from kps.control import asking, messages, network, status_server
from kps.control.keys import Keys
from kps.control.messages import Ended, Follow

_MOST_ADDRESSES = 32


class Follower(contextlib.ExitStack):
    """Keeps connections to the tasks of one job, on which each says how it ended."""

    def __init__(self, keys: Keys) -> None:
        super().__init__()
        self._keys, self._context = keys, self.enter_context(zmq.Context())
        self._here: dict[status_server.Sign, socket.socket] = {}
        self._there: dict[Address, zmq.Socket[bytes]] = {}
        self._ends: list[Ended | None] = []  # None stands for a task that died with no word.

    def follow(self, signs: Sequence[status_server.Sign], addresses: Sequence[Address]) -> None:
        """Call this before each look at the job. It also gathers the ends since the last call."""
        self._gather()
        for sign in set(signs) - self._here.keys():
            connection = self.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            with contextlib.suppress(OSError):
                connection.connect(f"\0{sign.name}")
                if network.is_own_user(connection):
                    connection.send(messages.encode(Follow(self._keys.for_status())))
                    self._here[sign] = connection
        for address in addresses[:_MOST_ADDRESSES]:
            if address not in self._there:
                line = asking.dial(self._context, address, self._keys)
                self._there[address] = self.enter_context(line)
            with contextlib.suppress(zmq.Again):  # A restarted task has to be told again.
                self._there[address].send(messages.encode(Follow()), zmq.DONTWAIT)

    def saw_it_alive(self) -> None:
        """The job has outlasted the tasks whose ends have been gathered, so they do not decide."""
        self._ends.clear()

    def has_succeeded(self) -> bool:
        """The verdict on a job of which no task listens any more."""
        self._gather()
        words = [end for end in self._ends if end]
        if not words or not all(end.has_succeeded for end in words):
            return False
        return None not in self._ends or words[0].bears_losses

    def _gather(self) -> None:
        for sign, connection in list(self._here.items()):
            try:
                word = messages.decode(connection.recv(messages.MAX_JOIN_BYTES))
            except BlockingIOError:
                continue
            except OSError:
                word = None
            self._ends.append(word if isinstance(word, Ended) else None)
            self._here.pop(sign).close()
        for line in self._there.values():
            while line.poll(0):
                if isinstance(word := messages.decode(line.recv()), Ended):
                    self._ends.append(word)
