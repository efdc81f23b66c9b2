"""The thread that speaks for this process while a job's membership may change."""

import base64
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import zmq

from kps.clock import Clock
from kps.control import messages
from kps.control.journal import Journal
from kps.control.lines import Lines
from kps.control.membership import Membership
from kps.control.messages import Fetch, Hail, Join, Message, Page, Proposal, Record, Status
from kps.control.sockets import Sockets
from kps.errors import KpsError

T = TypeVar("T")

_BUSY_SECONDS, _IDLE_SECONDS = 0.02, 0.2
_PAGE_BYTES = 1 << 20
_LAST_WORDS_SECONDS = 0.5


class Launcher(Protocol):
    """Keeps each task's last record, and hands it to the others when that task has ended."""

    def fileno(self) -> int: ...
    def deposit(self, job: str, key: str, record: str) -> None: ...
    def receive(self) -> str: ...


class Presence:
    """Owns the control sockets from the end of the rendezvous on. Only its thread may touch them.

    Args:
        heard: The status of the member that a newcomer has found.

    Attributes:
        point: The point that this process is at.
        has_state: Whether it holds the job's state.
        has_candidates: Whether a task waits to be let in.
    """

    def __init__(
        self,
        sockets: Sockets,
        membership: Membership,
        seeds: set[str],
        peer_timeout: float,
        launcher: Launcher | None,
        heard: Status | None,
    ) -> None:
        self.journal = Journal()
        self.point = 0
        self.has_candidates, self.has_state = False, bool(membership.formed)
        self._sockets, self._membership, self._launcher = sockets, membership, launcher
        self._seeds = seeds - {membership.status.member.control}
        self._clock = Clock(1.5 * _IDLE_SECONDS)
        self._lines = Lines(sockets, peer_timeout)
        self._callers: dict[str, float] = {}  # Other addresses, and until when to hold a line.
        self._fetch: tuple[str, Fetch] | None = None
        self._page: Page | None = None
        self._deposited: Record | None = None
        self._hail = Hail(membership.status.member.control)
        self._turned = threading.Condition()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._closing = False
        self._crash: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="kps-presence", daemon=True)
        self._on_message(b"", heard, self._now())
        self._turn([])
        self._thread.start()

    def check(self) -> None:
        """Raises if the thread has ended: the others would wait for this task's votes in vain."""
        if crash := self._crash:
            raise KpsError(
                f"{self._membership.status.member.who} cannot stay in the job, since its "
                f"membership thread failed with {type(crash).__name__}: {crash}"
            ) from crash

    @contextlib.contextmanager
    def membership(self) -> Iterator[Membership]:
        self.check()
        with self._turned:
            before = self._membership.status
            self._membership.update(self.point, self.has_state)
            yield self._membership
            if self._membership.status is not before:
                os.eventfd_write(self._wakeup, 1)

    def watch(self, look: Callable[[Membership], T], seconds: float) -> T:
        """What `look` finds, once that is true or the time has passed."""
        self.check()
        with self._turned:
            return self._turned.wait_for(lambda: look(self._membership), seconds)

    def await_contacts(self, seconds: float) -> None:
        """Until each has been heard from or is silent. Training would slow their handshakes."""
        self.watch(lambda membership: not membership.unheard(membership.contacts()), seconds)

    def fetch(self, address: str, point: int, seconds: float) -> bytes | None:
        """An entry of that worker's journal, or None if it does not answer."""
        data, size = bytearray(), -1
        with self._turned:
            while len(data) != size:
                self._fetch, self._page = (address, Fetch(point, len(data))), None
                os.eventfd_write(self._wakeup, 1)
                page = self._turned.wait_for(lambda: self._page, seconds)
                self._fetch = None
                if not page or (data and page.size != size):  # The entry may have been replaced.
                    return None
                data += base64.b64decode(page.data)
                size = page.size
        return bytes(data)

    def leave(self, finished: int, error: str = "") -> None:
        """Tells the others that they need not count this process any more."""
        if self._crash:
            return
        with self.membership() as membership:
            membership.end(finished, error=error)

        def all_know(membership: Membership) -> bool:
            heard = (s for s in membership.heard() if self._lines.is_up(s.member.control))
            key = membership.status.record.key
            return all(any(record.key == key for record in status.ended) for status in heard)

        self.watch(all_know, _LAST_WORDS_SECONDS)

    def close(self) -> None:
        self._closing = True
        os.eventfd_write(self._wakeup, 1)
        self._thread.join()
        self._lines.close()
        self.journal.close()
        os.close(self._wakeup)

    def _run(self) -> None:
        try:
            self._serve()
        except Exception as crash:
            self._crash = crash

    def _serve(self) -> None:
        while not self._closing:
            waits = self._membership.status.waiting or not self._membership.formed
            busy = waits and not self._lines.are_settled(self._now())
            files = [self._wakeup, *([self._launcher.fileno()] if self._launcher else [])]
            watched = [*self._sockets.sources(), *self._lines.sockets(), *files]
            ready = zmq.select(watched, [], [], _BUSY_SECONDS if busy else _IDLE_SECONDS)[0]
            with self._turned:
                self._turn(ready)
                self._turned.notify_all()

    def _turn(self, ready: list[zmq.Socket[bytes] | int]) -> None:
        now, membership = self._now(), self._membership
        for request in self._sockets.requests(ready):
            self._on_message(*request, now)
        for source in ready:
            if source in self._sockets.sources():
                continue
            if source == self._wakeup:
                os.eventfd_read(self._wakeup)
            elif isinstance(source, int):
                assert self._launcher
                if isinstance(record := messages.decode(self._launcher.receive()), Record):
                    membership.on_ended(record)
            else:
                while source.poll(0):
                    self._on_message(b"", messages.decode(source.recv()), now)

        self._callers = {
            address: until
            for address, until in self._callers.items()
            if now < until or self._lines.is_up(address)
        }
        if membership.sees_strangers():  # Others need not hear of every call that the script makes.
            membership.update(self.point, self.has_state)
        addresses = membership.contacts() | self._callers.keys()
        addresses |= self._seeds if membership.seeks_restarts() else set()
        membership.on_lines(addresses, self._lines.keep(addresses, now))
        membership.advance()
        self.has_candidates = membership.has_candidates()
        self._speak(addresses, now)

    def _now(self) -> float:
        now = self._clock.read()
        if self._clock.skipped > _IDLE_SECONDS:
            self._lines.excuse(now)
        return now

    def _on_message(self, sender: bytes, message: Message | None, now: float) -> None:
        membership = self._membership
        match message:
            case Status() if message.job == membership.status.job:
                self._callers[message.member.control] = now + 5
                membership.on_status(message)
            case Hail():
                self._lines.greet_again(message.control)
            case Proposal():
                membership.on_proposal(message)
            case Join() if sender:
                self._sockets.reply(sender, messages.encode(membership.status))
            case Fetch() if sender and 0 <= message.point < len(self.journal):
                data, size = self.journal.page(message.point, message.offset, _PAGE_BYTES)
                page = Page(message, size, base64.b64encode(data).decode())
                self._sockets.reply(sender, messages.encode(page))
            case Page() if self._fetch and message.asked == self._fetch[1]:
                self._page = message

    def _speak(self, addresses: set[str], now: float) -> None:
        membership = self._membership
        status = membership.status
        # First, so that the launcher never knows less of this process than its peers do.
        if self._launcher and status.record != self._deposited:
            record = messages.encode(status.record).decode()
            self._launcher.deposit(status.job, status.record.key, record)
            self._deposited = status.record
        for address in addresses:
            self._lines.tell(address, status, now)
        for address in membership.unheard(addresses):
            self._lines.tell(address, self._hail, now)
        for member in membership.proposal.members if membership.proposal else ():
            assert membership.proposal
            self._lines.tell(member.control, membership.proposal, now)
        if self._fetch and not self._page:
            self._lines.tell(*self._fetch, now)
