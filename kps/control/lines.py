"""Connections to other tasks' control ports, and whether each of them answers.

ZeroMQ's own thread exchanges the heartbeats, so a task that holds its GIL still answers, and one
that is dead, frozen or cut off does not.
"""

import dataclasses
import queue
import threading

import zmq

from kps.cluster.tasks import Address
from kps.control import messages, network
from kps.control.messages import Message
from kps.control.sockets import Sockets

# How long a line may be down and still count as answering: at first, and after it has been up.
_FIRST_GRACE_SECONDS, _GRACE_SECONDS = 2.0, 0.5
_REDIAL_SECONDS = 2.0
_REPEAT_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_WRITABLE = int(zmq.POLLOUT)


@dataclasses.dataclass
class _Line:
    address: Address
    trusted_until: float
    patient_until: float  # While it has never been up, but its port takes connections.
    knock: network.Knock | None = None
    socket: zmq.Socket[bytes] | None = None
    ip: str | None = None  # Set by the resolver's thread.
    dialled: str | None = None
    redial_due: float = 0
    up: bool = False
    # By type: the last message, when to repeat it, and the pause before that.
    sent: dict[type, tuple[Message, float, float]] = dataclasses.field(default_factory=dict)

    def is_merely_slow(self, now: float) -> bool:
        """Asks the other end's kernel, once half of the grace has passed."""
        if not self.dialled or now >= min(self.patient_until, self.trusted_until):
            self.stop_knocking()
        elif now >= self.trusted_until - _FIRST_GRACE_SECONDS / 2:
            self.knock = self.knock or network.Knock(self.dialled, self.address.port)
            if self.knock.is_answered():
                self.stop_knocking()
                return True
        return False

    def stop_knocking(self) -> None:
        if self.knock:
            self.knock.close()
        self.knock = None


class Lines:
    def __init__(self, sockets: Sockets, peer_timeout: float) -> None:
        self._sockets, self._peer_timeout = sockets, peer_timeout
        self._lines: dict[str, _Line] = {}
        self._excused_until = 0.0
        self._encoded: tuple[Message | None, bytes] = (None, b"")
        # A name server may take seconds to say that a lost host has no name any more.
        self._unresolved: queue.SimpleQueue[tuple[str, _Line] | None] = queue.SimpleQueue()
        threading.Thread(target=self._resolve, name="kps-names", daemon=True).start()

    def keep(self, addresses: set[str], now: float) -> set[str]:
        """Holds lines to just these addresses, and returns those that do not answer."""
        for address in self._lines.keys() - addresses:
            line = self._lines.pop(address)
            line.stop_knocking()
            if line.socket:
                line.socket.close()
        for address in sorted(addresses - self._lines.keys()):  # Numbers need no name server.
            self._lines[address] = _Line(
                Address.parse(address, "A task"),
                now + _FIRST_GRACE_SECONDS,
                now + self._peer_timeout,
            )
        for line in self._lines.values():
            self._tend(line, now)
        return {address for address, line in self._lines.items() if now >= line.trusted_until}

    def are_settled(self, now: float) -> bool:
        """Whether no line is about to come up, or to count as silent."""
        return all(line.up or now >= line.trusted_until for line in self._lines.values())

    def excuse(self, now: float) -> None:
        """After a pause of this process, in which ZeroMQ may have given up on a heartbeat."""
        self._excused_until = now + _FIRST_GRACE_SECONDS
        for line in self._lines.values():
            if line.up:
                line.trusted_until = self._excused_until

    def is_up(self, address: str) -> bool:
        return address in self._lines and self._lines[address].up

    def sockets(self) -> list[zmq.Socket[bytes]]:
        return [line.socket for line in self._lines.values() if line.socket]

    def tell(self, address: str, message: Message, now: float) -> None:
        """Sends what is new, and repeats the rest ever more rarely. Call it on every turn."""
        line = self._lines.get(address)
        if not line or not line.socket or not line.up:
            return
        last, due, pause = line.sent.get(type(message), (None, 0, 0))
        is_new = last is not message and last != message
        if is_new or now >= due:
            pause = _REPEAT_SECONDS if is_new else min(4 * pause, _LONGEST_PAUSE_SECONDS)
            if self._encoded[0] is not message:
                self._encoded = (message, messages.encode(message))
            try:
                line.socket.send_multipart(self._sockets.frames(self._encoded[1]), zmq.DONTWAIT)
            except zmq.Again:
                return
            line.sent[type(message)] = (message, now + pause, pause)

    def greet_again(self, address: str) -> None:
        """For a process that is new, or has forgotten, though this line was not seen down."""
        if line := self._lines.get(address):
            line.sent.clear()

    def close(self) -> None:
        self._unresolved.put(None)
        for line in self._lines.values():
            line.stop_knocking()

    def _tend(self, line: _Line, now: float) -> None:
        address = line.address
        line.up = bool(line.socket and int(line.socket.get(zmq.EVENTS)) & _WRITABLE)
        if line.up:
            line.trusted_until = max(now + _GRACE_SECONDS, self._excused_until)
            line.redial_due, line.patient_until = now + _REDIAL_SECONDS, 0
            return line.stop_knocking()
        line.sent.clear()
        # A busy machine may take long over the handshake, and a new dial would begin it again.
        if line.is_merely_slow(now):
            line.trusted_until = line.redial_due = now + _FIRST_GRACE_SECONDS
        # Afresh, since the host may have a new address, and TCP retries ever more slowly.
        if now >= line.redial_due:
            line.redial_due, line.dialled = now + _REDIAL_SECONDS, None
            if self._unresolved.qsize() < len(self._lines):
                self._unresolved.put((address.host, line))
        if (ip := line.ip) and ip != line.dialled:
            if line.socket:
                line.socket.close(linger=0)
            line.socket = self._sockets.dial(Address(ip, address.port), self._peer_timeout)
            line.dialled = ip

    def _resolve(self) -> None:
        while entry := self._unresolved.get():
            entry[1].ip = network.resolve(entry[0]) or entry[1].ip
