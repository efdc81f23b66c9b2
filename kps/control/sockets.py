"""A task's ZeroMQ sockets: its control port, its line to the coordinator, and other lines."""

import collections
import contextlib
import errno
import os
import socket
from collections.abc import Callable, Sequence

import zmq
from zmq.utils.monitor import recv_monitor_message

from kps.cluster.tasks import Address, Cluster
from kps.control import endpoints, messages, network
from kps.control.admission import Admission, Verdict
from kps.control.keys import Trust
from kps.control.messages import Answer, Ask, Ended, Follow, Message, Rival
from kps.control.trust import Credentials
from kps.errors import ConfigError

_HANDSHAKE_MS = 5000
_MOST_AT_ONCE = 1024  # So that a flood of requests cannot hold up the thread's other work.
_LAST_WORDS_MS = 1000
_MOST_FOLLOWERS = 256
# Tasks must still agree on whom to do without, where a link drops large packets.
_SEGMENT_BYTES = 512
_FAILED_HANDSHAKE = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


Source = zmq.Socket[bytes] | int
Request = tuple[bytes, Message]


class Sockets:
    """Listens when it is made.

    Args:
        rival: What to tell the process that holds this task's port, if another one does.

    Attributes:
        admission: Judges the senders, where the listed addresses are the trust.
        picture: Gives, without waiting, what `kps status` is to be told.
        last_word: What those who follow this task are told when the port closes.
    """

    def __init__(self, cluster: Cluster, own: Credentials, elastic: bool, rival: Rival) -> None:
        keys = own.keys
        by_address = keys.trust is Trust.ADDRESSES
        self.admission = Admission(cluster, keys, own.token) if by_address else None
        self._requests: collections.deque[Request] = collections.deque()
        self.picture: Callable[[], str] = str
        self.last_word: Ended | None = None
        self._followers: collections.deque[bytes] = collections.deque(maxlen=_MOST_FOLLOWERS)
        self._keys, self._elastic = keys, elastic
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 16384)
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.HANDSHAKE_IVL, _HANDSHAKE_MS)
        self.port = self._context.socket(zmq.ROUTER)
        # A port whose queue is full stops answering heartbeats.
        most_bytes, most_queued = (
            (messages.MAX_STATUS_BYTES, 64) if elastic else (messages.MAX_JOIN_BYTES, 4)
        )
        self.port.setsockopt(zmq.MAXMSGSIZE, most_bytes)
        self.port.setsockopt(zmq.RCVHWM, most_queued)
        self.port.setsockopt(zmq.SNDHWM, 16)
        self.port.setsockopt(zmq.LINGER, _LAST_WORDS_MS)  # The coordinator's must get out.
        keys.protect_listener(self.port)
        self._line = self._dealer()
        self._line.setsockopt(zmq.SNDHWM, 8)
        # Only a key file may differ among the tasks with nobody having made a mistake.
        self._handshakes = [
            each.get_monitor_socket(_FAILED_HANDSHAKE)
            for each in (self.port, self._line)
            if keys.trust is Trust.HOME
        ]
        self._dialled: str | None = None
        self._listed = cluster.me.address if cluster.slot == 0 else None
        self._own_port = 0
        self._far_ends: set[tuple[str, int]] = set()
        if self._listed:
            self._listen(cluster, self._listed.port, rival)

    def _dealer(self) -> zmq.Socket[bytes]:
        line = self._context.socket(zmq.DEALER)
        line.setsockopt(zmq.MAXMSGSIZE, messages.MAX_BYTES)
        line.setsockopt(zmq.IPV6, 1)
        self._keys.protect_dialler(line)
        return line

    def own_address(self, ip: str, host: str) -> Address:
        """Where others reach the control port. A process that is not listed takes a free one."""
        if self._listed:
            return self._listed
        self._bind(ip, 0)
        return Address(host, self._own_port)

    def dial(self, address: Address, peer_timeout: float) -> zmq.Socket[bytes]:
        """A line that is writable only while the other end answers."""
        line, interval = self._dealer(), min(1.0, peer_timeout / 5)
        line.setsockopt(zmq.IMMEDIATE, 1)
        line.setsockopt(zmq.HEARTBEAT_IVL, int(1000 * interval))
        line.setsockopt(zmq.HEARTBEAT_TIMEOUT, int(1000 * min(peer_timeout - interval, 1e6)))
        line.connect(f"tcp://{address}")
        self._far_ends.add((address.host, address.port))
        return line

    def frames(self, data: bytes) -> list[bytes]:
        """What to send to another task's port, for one encoded message."""
        return [data, *(self.admission.tokens() if self.admission else [])]

    def failed_handshakes(self) -> tuple[int, int]:
        """How often, since the last call, the port met another key and the line was hung up on."""
        events: list[list[int]] = [[], []]
        for monitor, found in zip(self._handshakes, events, strict=False):
            while monitor.poll(0):
                found.append(recv_monitor_message(monitor)["value"])
        return events[0].count(zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC), len(events[1])

    def end_rendezvous(self) -> None:
        self._stop_monitors()
        self._line.close()

    def _stop_monitors(self) -> None:
        """ZeroMQ's thread would block on a monitor that nobody reads."""
        for each, monitor in zip((self.port, self._line), self._handshakes, strict=False):
            each.disable_monitor()
            monitor.close()
        self._handshakes = []

    def disown(self) -> None:
        """For a forked child, which would keep the port taken after its parent's death."""
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET6, 0) as copy:
                if copy.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) != socket.IPPROTO_TCP:
                    continue
                if copy.getsockname()[1] != self._own_port:
                    ip, port = copy.getpeername()[:2]
                    if (ip.removeprefix("::ffff:"), port) not in self._far_ends:
                        continue
                os.close(fd)

    def _bind(self, ip: str, port: int) -> None:
        family = network.family_of(ip)
        listener = socket.create_server(
            (ip, port), family=family, backlog=4096, dualstack_ipv6=ip == "::"
        )
        if self._elastic:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
        listener.setblocking(False)
        self._own_port = listener.getsockname()[1]
        self.port.setsockopt(zmq.IPV6, ":" in ip)
        self.port.setsockopt(zmq.USE_FD, listener.detach())
        self.port.bind(f"tcp://{Address(ip, self._own_port)}")

    def _listen(self, cluster: Cluster, port: int, rival: Rival) -> None:
        ip = endpoints.for_control(cluster)
        try:
            self._bind(ip, port)
        except OSError as error:
            advice = "Give this task another port."
            if error.errno == errno.EADDRINUSE:
                advice = f"It is held by {network.holder_of(port)}. End that, or use another port."
                self._line.setsockopt(zmq.LINGER, _LAST_WORDS_MS)
                self.send(Address("127.0.0.1" if ip == network.wildcard() else ip, port), rival)
            self.close()
            if cluster.job and cluster.me == cluster.coordinator:
                advice += " KPS_COORDINATOR=HOST:PORT chooses one under srun and mpirun."
            raise ConfigError(
                f"{cluster.me} cannot listen on port {port}: {os.strerror(error.errno or 0)}.\n"
                f"  {advice}"
            ) from None

    def send(self, address: Address, message: Message) -> None:
        """Drops the message if the way is not open, since the next one says it all again."""
        # A name may resolve late, or to a new address after its host was replaced.
        ip = network.resolve(address.host)
        if ip and self.admission and network.is_another_users(ip, address.port):
            return self._hang_up()
        if ip and (endpoint := f"tcp://{Address(ip, address.port)}") != self._dialled:
            self._hang_up()
            self._line.connect(endpoint)
            self._dialled = endpoint
        if self._line.poll(0, zmq.POLLOUT):
            self._line.send_multipart(self.frames(messages.encode(message)))
        else:  # ZeroMQ gives up for good on a peer that does not speak its protocol.
            self._hang_up()

    def _hang_up(self) -> None:
        endpoint, self._dialled = self._dialled, None
        if endpoint:
            with contextlib.suppress(zmq.ZMQError):
                self._line.disconnect(endpoint)

    def reply(self, receiver: bytes, data: bytes) -> None:
        self.port.send_multipart([receiver, data])

    def receive(self, seconds: float) -> tuple[bytes | None, Message | None]:
        """A request and its sender, or a reply and None."""
        if not self._requests:
            ready = zmq.select([*self.sources(), self._line], [], [], max(seconds, 0))[0]
            if self._line in ready:
                return None, messages.decode(self._line.recv())
            self._requests.extend(self.requests(ready))
        return self._requests.popleft() if self._requests else (None, None)

    def sources(self) -> list[Source]:
        """What the port's thread has to watch, and to pass to `requests` when it is readable."""
        return [self.port, *([self.admission.fileno()] if self.admission else [])]

    def requests(self, ready: Sequence[Source]) -> list[Request]:
        """The messages that have come to the port and may be trusted, each with its sender.

        `kps status` gets its answer here.
        """
        admission, verdicts = self.admission, list[Verdict | None]()
        for _ in range(_MOST_AT_ONCE if self.port in ready else 0):
            if not self.port.poll(0):
                break
            sender, data, *tokens = self.port.recv_multipart()
            if message := messages.decode(data):
                verdicts.append(
                    admission.judge(sender, message, tokens)
                    if admission
                    else Verdict(sender, message)
                )
        if admission and admission.fileno() in ready:
            verdicts += admission.settle()
        found: list[Request] = []
        for sender, message, is_reply in filter(None, verdicts):
            if is_reply:
                self.reply(sender, messages.encode(message))
            elif isinstance(message, Ask):
                self.reply(sender, messages.encode(Answer(self.picture())))
            elif isinstance(message, Follow):
                if sender not in self._followers:
                    self._followers.append(sender)
            else:
                found.append((sender, message))
        return found

    def close(self) -> None:
        while self.last_word and self._followers and not self.port.closed:
            self.reply(self._followers.pop(), messages.encode(self.last_word))
        self._stop_monitors()
        self._context.destroy()
        if self.admission:
            self.admission.close()
