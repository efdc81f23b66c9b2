"""One native engine: its sockets, its thread and its first error."""

import contextlib
import ctypes
import json
import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kps.config import Settings
from kps.engine import library
from kps.engine.library import CError, CPlan, CStats, CTask, State
from kps.errors import (
    ConfigError,
    DeadlineError,
    KpsError,
    MismatchError,
    PeerLostError,
    TerminatedError,
)
from kps.log import logger

# Native waits return this often, so that Python can run its signal handlers.
SIGNAL_SECONDS = 0.2

_KINDS = {
    1: ConfigError,
    2: MismatchError,
    3: PeerLostError,
    4: DeadlineError,
    6: TerminatedError,
    5: KpsError,
}


@dataclass(frozen=True)
class Peer:
    """A kps_task."""

    name: str
    incarnation: str
    address: str
    ip: str
    local_name: str
    port: int
    host: int
    share: float
    holds_tables: bool


@dataclass(frozen=True)
class Plan:
    """The processes of one generation: workers in rank order, then ps tasks."""

    peers: Sequence[Peer]
    workers: int
    me: int
    generation: int
    key: bytes
    tracing: bool
    threads: int = 1
    tls_key: bytes | None = None
    tries_links: bool = False
    rdma: bool = False


def to_exception(error: CError) -> KpsError:
    return _KINDS.get(error.kind, KpsError)(error.message.decode(errors="replace"))


class Engine:
    """Listens from the start, so that its ports can be announced before the plan is known."""

    def __init__(self, ip: str, port: int) -> None:
        self.library = library.load()
        error = CError()
        self.handle = self.library.kps_open(ip.encode(), port, error)
        if not self.handle:
            raise to_exception(error)
        self.who = "This task"
        self.is_lenient = False  # Whether an exchange that a loss has failed counts as cancelled.
        self._closing = threading.RLock()
        # By id: what holds memory that it may write to, even if its owner has dropped that.
        self.in_flight: dict[int, object] = {}
        self.port: int = self.library.kps_data_port(self.handle)
        self.local_name: str = self.library.kps_local_name(self.handle).decode()

    def inherit(self, last: "Engine") -> None:
        """Before `join`: stops the last engine, and takes over its links and tables."""
        self.library.kps_inherit(self.handle, last.handle)

    def join(self, plan: Plan, settings: Settings) -> None:
        """Begins to connect to the other tasks, and becomes the engine that the ops use."""
        tasks = [
            CTask(*(v.encode() if isinstance(v, str) else v for v in vars(peer).values()))
            for peer in plan.peers
        ]
        native = CPlan(
            (CTask * len(tasks))(*tasks),
            len(tasks),
            plan.workers,
            plan.me,
            plan.generation,
            tuple(plan.key),
            settings.peer_timeout,
            settings.stall_timeout,
            logger.isEnabledFor(logging.WARNING),
            plan.tracing,
            bytes(settings.timeline) if settings.timeline else None,
            plan.threads,
            plan.tls_key,
            plan.tries_links,
            plan.rdma,
        )
        self.who = f"{plan.peers[plan.me].name} at {plan.peers[plan.me].address}"
        error = CError()
        if self.library.kps_join(self.handle, native, error):
            raise to_exception(error)
        self.library.kps_set_default(self.handle)

    def reaches(self, state: State, seconds: float = SIGNAL_SECONDS) -> bool:
        return bool(self.library.kps_await_state(self.handle, state, seconds) >= state)

    def wait_until(self, state: State) -> None:
        """The engine keeps the deadlines: each one that passes closes it."""
        while not self.reaches(state):
            pass

    def leave(self) -> None:
        self.library.kps_leave(self.handle)

    def stay_for_groups(self) -> None:
        self.library.kps_stay_for_groups(self.handle)

    def count_step(self) -> None:
        self.library.kps_count_step(self.handle)

    def abort(self, error: KpsError) -> None:
        """Makes `error` the job's error on every task, unless it has one already."""
        kind = next(kind for kind, cls in _KINDS.items() if isinstance(error, cls))
        self.library.kps_abort(self.handle, kind, str(error).encode(errors="replace"))

    def interrupted(self, cause: BaseException) -> None:
        self.abort(PeerLostError(f"{self.who} was interrupted ({type(cause).__name__})."))

    def give_notice(self) -> None:
        self.library.kps_give_notice(self.handle)

    def heed_notices(self, heed: bool) -> bool:
        """Returns whether a task has given notice."""
        return bool(self.library.kps_heed_notices(self.handle, heed))

    def failure(self) -> tuple[KpsError, int] | None:
        """The job's first error and the index of the task that caused it (or -1)."""
        error = CError()
        if not self.library.kps_failure(self.handle, error):
            return None
        return to_exception(error), error.culprit

    def doubts(self, task: int) -> bool:
        return bool(self.library.kps_doubts(self.handle, task))

    def stats(self) -> CStats:
        stats = CStats()
        self.library.kps_read_stats(self.handle, ctypes.byref(stats))
        return stats

    def set_earlier_steps(self, steps: int) -> None:
        self.library.kps_set_earlier_steps(self.handle, steps)

    def note_script(self, script: str, started: int) -> None:
        self.library.kps_note_script(self.handle, script.encode(errors="replace"), started)

    def note_stacks(self, stacks: bytes) -> None:
        self.library.kps_note_stacks(self.handle, stacks)

    def survey(self, in_full: bool) -> None:
        """Asks every task for its account, which is described in csrc/status/witness.cc."""
        self.library.kps_survey(self.handle, in_full)

    def accounts(self, last: bool) -> list[dict[str, Any]]:
        """The answers so far, or the accounts that tasks gave when the job failed."""
        text = ctypes.create_string_buffer(0)
        while (size := self.library.kps_accounts(self.handle, last, text, len(text))) > len(text):
            text = ctypes.create_string_buffer(size)
        return list(json.loads(text.raw[:size].decode(errors="replace")))

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """For a thread that does not own it: whether it is open. It then stays so in the block."""
        with self._closing:
            yield bool(self.handle)

    def close(self) -> None:
        with self._closing:
            handle, self.handle = self.handle, None
        if handle:
            self.library.kps_close(handle)
            self.in_flight.clear()
