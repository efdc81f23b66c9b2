"""Runs a job's processes, and ends them together or, in an elastic job, starts them again."""

import contextlib
import functools
import json
import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

from kps.cli import verdict
from kps.cli.keep_alives import HEARTBEAT_SECONDS, Mailbox, Relayed, Watchdog
from kps.cli.logs import LastAccounts, LogDir
from kps.cli.memory_kills import MemoryKills
from kps.cli.output import Console
from kps.cli.vote_store import Life, VoteStore
from kps.errors import ConfigError
from kps.runtime.launcher import SOCKET_VARIABLE
from kps.runtime.signals import TERMINATED_STATUS
from kps.status.picture import Roll

# After a failure, the tasks get this long to print their own errors; after a signal, to obey it.
_GRACE_SECONDS = 5.0
_SAVING_SECONDS = 60.0  # After SIGTERM, on which they may write a checkpoint.
_MOST_READS = 32  # Before an exit is judged. Other tasks may write without a pause.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Launch:
    name: str
    command: list[str]
    environment: dict[str, str]
    serves: bool = False  # Whether it has no purpose once the workers are gone.
    orders: str = ""  # If the command runs kps.cli.agent: what that is to do,
    host: str = ""  # and where.


class Supervisor:
    """
    Args:
        elastic: Whether the job goes on when a task is lost.
        restarts: How often each lost task of such a job is started again.
        must_join: Whether it is an error if no worker ever joins the job.

    Attributes:
        stopped_by: The signal that this launcher got, if any.
        has_error: Whether a task has failed in a way that no job outlasts.
    """

    def __init__(
        self,
        launches: list[Launch],
        elastic: bool = False,
        restarts: int = 0,
        logs: LogDir | None = None,
        console: Console | None = None,
        must_join: bool = False,
    ) -> None:
        self._must_join, self._has_joined = must_join, False
        self._launches, self._elastic = launches, elastic
        self._restarts = {launch.name: restarts if elastic else 0 for launch in launches}
        self._mailboxes: dict[str, Mailbox] = {}
        self._votes = VoteStore()
        self._lives: dict[str, Life] = {}
        self._memory_kills = MemoryKills()
        self.console = console or Console.standard([launch.name for launch in launches])
        self.console.logs = logs or LogDir()
        self._accounts = LastAccounts()
        self._selector = selectors.DefaultSelector()
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._losses: list[Life] = []
        self._errors: list[Life] = []
        self._absent: Life | None = None  # A worker that ended while others waited for it to join.
        self.stopped_by: int | None = None
        self._next_signal: tuple[float, int] | None = None

    @property
    def has_error(self) -> bool:
        return bool(self._errors)

    def run(self) -> int:
        """Returns the exit status for the whole job."""
        with contextlib.ExitStack() as stack:
            self._watchdog = stack.enter_context(Watchdog())
            self._watch_signals(stack)
            for launch in self._launches:
                self._start(launch)
            beat = time.monotonic()
            while self._running:
                if time.monotonic() >= beat:
                    self._tell_agents(0)
                    self._memory_kills.look()
                    for mailbox in self._mailboxes.values():
                        mailbox.announce()
                    beat = time.monotonic() + HEARTBEAT_SECONDS
                self._turn(
                    min(beat, self._next_signal[0] if self._next_signal else beat)
                    - time.monotonic()
                )
            last_words = time.monotonic() + 1
            while self._turn(0) and time.monotonic() < last_words:
                pass
        status, lines = self._conclude()
        for line in lines:
            self.console.say(line)
        return status

    def _watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, handler)

    def _watch_signals(self, stack: contextlib.ExitStack) -> None:
        reader, writer = map(stack.enter_context, socket.socketpair())
        writer.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in (*_STOP_SIGNALS, signal.SIGCHLD):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        self._signals = reader.fileno()
        self._watch(self._signals, lambda: self._on_signals(reader.recv(4096)))

    def _start(self, launch: Launch) -> None:
        mailbox = self._mailboxes[launch.name] = Mailbox()
        life = self._lives[launch.name] = self._votes.begin(launch.name, launch.serves, launch.host)
        self._watch(mailbox.fileno(), lambda: self._read_mail(launch.name))
        try:
            process = self._running[launch.name] = subprocess.Popen(
                launch.command,
                env=launch.environment | {SOCKET_VARIABLE: mailbox.name},
                bufsize=0,
                stdin=subprocess.PIPE if launch.orders else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # So that its own children can be ended with it.
            )
        except OSError as error:
            raise ConfigError(f"Cannot start {launch.command[0]}: {error.strerror}.") from None
        self._update_watchdog()
        if process.stdin:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(f"{launch.orders}\n".encode())
            os.set_blocking(process.stdin.fileno(), False)
        for record in self._votes.records():
            self._announce(launch.name, record)
        for stream, pipe in enumerate((process.stdout, process.stderr)):
            assert pipe
            fd = os.dup(pipe.fileno())
            pipe.close()
            self._watch(fd, functools.partial(self._on_output, life, stream, fd, Relayed()))

    def _update_watchdog(self) -> None:
        self._watchdog.guard(process.pid for process in self._running.values())

    def _tell_agents(self, number: int) -> None:
        for process in self._running.values():
            _tell_agent(process, number)

    def _announce(self, name: str, record: str) -> None:
        self._mailboxes[name].announce(record)
        _tell_agent(self._running[name], record)

    def _read_mail(self, name: str) -> None:
        for report in self._mailboxes[name].read() if name in self._mailboxes else ():
            self._on_report(self._lives[name], report)

    def _turn(self, seconds: float) -> bool:
        events = self._selector.select(seconds)
        # Signals come last, since their handler reads and closes the other descriptors.
        for key, _ in sorted(events, key=lambda event: event[0].fd == self._signals):
            key.data()
        self._end_if_over()
        if self._next_signal and time.monotonic() >= self._next_signal[0]:
            self._escalate(self._next_signal[1])
        return bool(events)

    def _catch_up(self) -> None:
        """Reads what tasks have said by now, which decides what an exit means."""
        for _ in range(_MOST_READS):
            ready = [key for key, _ in self._selector.select(0) if key.fd != self._signals]
            for key in ready:
                key.data()
            if not ready:
                break

    def _on_output(self, life: Life, stream: int, fd: int, relayed: Relayed) -> None:
        data = os.read(fd, 1 << 16)
        reports, shown = relayed.split(data)
        for report in reports:
            self._on_report(life, report)
        if shown:
            self.console.write(life.name, stream, shown)
        if not data:
            self.console.write(life.name, stream, b"")
            self._selector.unregister(fd)
            os.close(fd)

    def _on_report(self, life: Life, data: bytes) -> None:
        with contextlib.suppress(ValueError):
            match json.loads(data):
                case ["blame", str(), str(culprit), str(error)] if life.culprit is None:
                    life.culprit, life.error = culprit, error
                    life.troubled_at = min(life.troubled_at, time.monotonic())
                case ["stage", str(stage)]:
                    life.stage, life.leaving = stage, ""
                    self._has_joined |= stage == "joined"
                case ["leaving", str(why)]:
                    life.leaving = why
                    if why == "failed":
                        life.troubled_at = min(life.troubled_at, time.monotonic())
                case ["report", str(text)]:
                    self.console.logs.add_report(text)
                case ["account", dict(roll), dict(account), str(error)]:
                    self._accounts.add(Roll(**roll), account, error)
                case ["key", str(key)]:
                    life.key = key
                case ["out of memory"]:
                    life.out_of_memory = True
                case ["record", str(record)]:  # An agent sends it once its task has ended.
                    self._on_last_record(life, record)

    def _on_last_record(self, life: Life, record: str) -> None:
        life.record = record
        for other in self._running:
            self._announce(other, record)
        for name in self._votes.latecomers():
            self._lives[name].is_stopped = True
            os.killpg(self._running[name].pid, signal.SIGKILL)

    def _on_signals(self, numbers: bytes) -> None:
        for number in numbers:
            if number in _STOP_SIGNALS:
                self._escalate(signal.SIGKILL if self.stopped_by else number)
                self.stopped_by = self.stopped_by or number
        for name, process in list(self._running.items()):
            # Not reaped yet, so that its group's number cannot have passed to another process.
            if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                os.killpg(process.pid, signal.SIGKILL)
                self._catch_up()
                del self._running[name]
                self._update_watchdog()
                self._on_exit(name, process.wait())

    def _end_if_over(self) -> None:
        if self._next_signal:
            return
        lives = self._lives.values()
        if not self._has_joined and any(self._lives[n].stage == "joining" for n in self._running):
            gone = (life for life in lives if life.status == 0 and not (life.stage or life.serves))
            self._absent = next(gone, None)
        if self._errors or self._absent or all(self._lives[n].serves for n in self._running):
            self._next_signal = (time.monotonic() + _GRACE_SECONDS, signal.SIGTERM)

    def _on_exit(self, name: str, status: int) -> None:
        self._read_mail(name)
        mailbox = self._mailboxes.pop(name)
        self._selector.unregister(mailbox.fileno())
        mailbox.close()
        life = self._lives[name]
        self._votes.end(life, status)
        life.troubled_at = min(life.troubled_at, time.monotonic())
        life.out_of_memory |= life.has_failed() and self._memory_kills.explain(status)
        if record := mailbox.record or life.record:
            self._on_last_record(life, record)
        if not life.has_failed():
            return
        if not self._elastic or not life.is_loss():
            self._errors.append(life)
            return
        is_over = self._next_signal or self._errors or self._votes.last_workers()
        if self._restarts[name] and not is_over:
            self._restarts[name] -= 1
            self.console.say(f"{name} {verdict.ending(life)}, and is started again.")
            self._start(next(each for each in self._launches if each.name == name))
        else:
            self._losses.append(life)
            self.console.say(f"{name} {verdict.ending(life)}.")

    def _escalate(self, number: int) -> None:
        self._signal_all(number)
        asked_to_save = number == signal.SIGTERM and not self._next_signal
        grace = _SAVING_SECONDS if asked_to_save else _GRACE_SECONDS
        self._next_signal = (time.monotonic() + grace, signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        for name in self._running:
            self._lives[name].is_stopped = True
        self._tell_agents(number)
        for process in self._running.values():
            # An agent passes a signal on. When its ssh is killed, it kills its task.
            if not process.stdin or number == signal.SIGKILL:
                os.killpg(process.pid, number)

    def _conclude(self) -> verdict.Verdict:
        counting = self._votes.losses()
        failures = self._errors or (self._losses if counting is None else counting)
        if self._absent:
            return verdict.of_absence(self._absent)
        if self.stopped_by and (not failures or (self._elastic and not self._errors)):
            return verdict.of_stop(self.stopped_by, self._lives)
        if not failures:
            is_apart = self._must_join and not self._has_joined
            return verdict.NOBODY_JOINED if is_apart else verdict.Verdict(0, [])
        if all(life.status == TERMINATED_STATUS for life in failures):
            line = "the job has stopped, since a task was told to end (SIGTERM)."
            return verdict.Verdict(TERMINATED_STATUS, [line])
        if text := self._accounts.report():
            self.console.logs.add_report(text)
            self.console.say(text)
        return verdict.of_failure(failures, self._lives)


def _tell_agent(process: subprocess.Popen[bytes], order: int | str) -> None:
    if process.stdin:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{json.dumps(order)}\n".encode())
