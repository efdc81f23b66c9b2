"""Judges the senders at a control port, where the listed addresses are all that a job trusts.

Each message comes with its sender's tokens: one that the processes of its machine share, and the
job's secret once it has that. For an unknown token, the port dials the listed address of the task
that the sender claims to be, and asks for the fingerprints of the tokens that are held there. The
message waits for that answer. Only a process that listens at a listed address can give one.
"""

import hashlib
import os
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import zmq

from kps.cluster.tasks import Address, Cluster
from kps.control import messages, network
from kps.control.keys import Keys
from kps.control.messages import Ask, Identify, Identity, Join, Message, Refuse, Status, Waiting

_ANSWER_SECONDS = 5.0
_SLOW_SECONDS = 1.0  # After this long, a sender is told why it has to wait.
_MOST_HELD_OF_A_TASK = 32
_MOST_WITNESSES = 4
_MOST_AT_ONCE = 16  # Questions. Each takes several threads and descriptors.
_UNCONFIRMED = (
    "{} gets no answer at that address. A task must be reachable where it is listed, unless "
    "KPS_SECRET is set"
)


class Verdict(NamedTuple):
    """A message that may be acted on, or else the reply that its sender is to get."""

    sender: bytes
    message: Message
    is_reply: bool = False


class _Held(NamedTuple):
    message: Join | Status
    fingerprints: set[str]
    since: float


def _fingerprints(tokens: Iterable[bytes]) -> set[str]:
    return {hashlib.sha256(token).hexdigest() for token in tokens if token}


class Admission:
    """Belongs to the thread that reads the port. Its questions run on threads of their own.

    Attributes:
        impostor: The last task that a process at another address has claimed to be.
    """

    def __init__(self, cluster: Cluster, keys: Keys, token: bytes) -> None:
        self.impostor = ""
        self._me, self._keys, self._token = cluster.me.name, keys, token
        self._addresses = {task.name: task.address for task in cluster.tasks if task.address}
        self._trusted: set[str] = set()
        self._held: dict[str, dict[bytes, _Held]] = {name: {} for name in self._addresses}
        self._asked: dict[str, float] = {}  # By task: when the question that is under way began.
        self._answers: queue.SimpleQueue[tuple[str, Identity | None]] = queue.SimpleQueue()
        self._turns = threading.Semaphore(_MOST_AT_ONCE)
        self._lock = threading.Lock()  # No thread may write to the descriptor once it is closed.
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def tokens(self) -> list[bytes]:
        """The frames that follow each message that this process sends."""
        return [self._token, self._keys.job_secret.encode()]

    def fileno(self) -> int:
        """The descriptor is readable when `settle` has work to do."""
        return self._wakeup

    def judge(self, sender: bytes, message: Message, tokens: list[bytes]) -> Verdict | None:
        """Returns None for a message that is dropped, or held until `settle`."""
        own, theirs = _fingerprints(self.tokens()), _fingerprints(tokens[:2])
        if isinstance(message, Identify):
            answer = Identity(sorted(own) if message.task == self._me else [])
            return Verdict(sender, answer, is_reply=True)
        if theirs & own or theirs & self._trusted:
            return Verdict(sender, message)
        if isinstance(message, Ask):
            why = "it has no KPS_SECRET, so it answers only its own user, on one of its hosts"
            return Verdict(sender, Refuse(why), is_reply=True)
        if not isinstance(message, Join | Status):
            return None
        task, now = message.member.task, time.monotonic()
        if task not in self._held:
            why = f"it was given another cluster description than {self._me}"
            return Verdict(sender, Refuse(why), is_reply=True)
        held = self._held[task]
        since = held.pop(sender).since if sender in held else now
        held[sender] = _Held(message, theirs, since)
        if len(held) > _MOST_HELD_OF_A_TASK:
            del held[next(iter(held))]
        for witness in self._witnesses(message):
            self._ask(witness)
        if isinstance(message, Join) and now - since > _SLOW_SECONDS:
            return Verdict(sender, Waiting({task: _UNCONFIRMED.format(self._me)}), is_reply=True)
        return None

    def settle(self) -> Iterator[Verdict]:
        """Decides on the held messages that the answers so far bear on."""
        os.eventfd_read(self._wakeup)
        while not self._answers.empty():
            task, identity = self._answers.get()
            asked = self._asked.pop(task)
            self._trusted.update(identity.fingerprints if identity else ())
            for held in self._held.values():
                for sender in [s for s in held if held[s].fingerprints & self._trusted]:
                    yield Verdict(sender, held.pop(sender).message)
            # An answer says nothing about a process that may have started after the question.
            for sender, each in list(self._held[task].items()) if identity else ():
                if each.since <= asked and isinstance(self._held[task].pop(sender).message, Join):
                    self.impostor = task
                    why = f"two tasks have one index: another process is at the address of {task}"
                    yield Verdict(sender, Refuse(why), is_reply=True)

    def close(self) -> None:
        with self._lock:
            if self._wakeup >= 0:
                os.close(self._wakeup)
            self._wakeup = -1

    def _witnesses(self, message: Join | Status) -> list[str]:
        """Any member can confirm a running job's secret, and the sender's own task may be lost."""
        keys = message.record.formed.workers if isinstance(message, Status) else []
        members = (messages.name_in(key).partition(".")[0] for key in keys)
        tasks = dict.fromkeys([message.member.task, *members])
        return [task for task in tasks if task in self._addresses][:_MOST_WITNESSES]

    def _ask(self, task: str) -> None:
        if task not in self._asked:
            self._asked[task] = time.monotonic()
            threading.Thread(target=self._inquire, args=[task], name="kps-ask", daemon=True).start()

    def _inquire(self, task: str) -> None:
        identity = None
        try:
            with self._turns:
                identity = _identity_of(task, self._addresses[task], self._keys)
        finally:
            self._answers.put((task, identity))
            with self._lock:
                if self._wakeup >= 0:
                    os.eventfd_write(self._wakeup, 1)


def _identity_of(task: str, address: Address, keys: Keys) -> Identity | None:
    if not (ip := network.resolve(address.host)):
        return None
    with zmq.Context() as context, context.socket(zmq.DEALER) as line:
        line.setsockopt(zmq.LINGER, 0)
        line.setsockopt(zmq.IPV6, 1)
        line.setsockopt(zmq.MAXMSGSIZE, messages.MAX_JOIN_BYTES)
        keys.protect_dialler(line)
        line.connect(f"tcp://{Address(ip, address.port)}")
        line.send(messages.encode(Identify(task)))
        answer = messages.decode(line.recv()) if line.poll(int(1000 * _ANSWER_SECONDS)) else None
    if not isinstance(answer, Identity) or network.is_another_users(ip, address.port):
        return None
    return answer
