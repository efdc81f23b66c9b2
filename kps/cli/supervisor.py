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

from kps.cli.keep_alives import HEARTBEAT_SECONDS, Mailbox, Relayed, Watchdog
from kps.cli.logs import LastAccounts, LogDir
from kps.cli.memory_kills import MemoryKills
from kps.cli.output import Console
from kps.cli.vote_store import Life, VoteStore
from kps.errors import ConfigError, DeadlineError
from kps.runtime.launcher import SOCKET_VARIABLE
from kps.runtime.signals import TERMINATED_STATUS
from kps.status.picture import Roll

# After a failure, the tasks get this long to print their own errors; after a signal, to obey it.
_GRACE_SECONDS = 5.0
_SAVING_SECONDS = 60.0  # After SIGTERM, on which they may write a checkpoint.
_SSH_STATUSES = {
    255: "Check that ssh reaches that host with no password and no question",
    127: "It needs the same Python, kps and working directory, at the same paths",
}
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
        elastic: Whether the job goes on when a task fails.
        restarts: How often each task of such a job is started again.

    Attributes:
        stopped_by: The signal that this launcher got, if any.
    """

    def __init__(
        self,
        launches: list[Launch],
        elastic: bool = False,
        restarts: int = 0,
        logs: LogDir | None = None,
        console: Console | None = None,
    ) -> None:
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
        self._failures: dict[str, Life] = {}  # In the order in which they were seen.
        self._blames: dict[str, str] = {}
        self._errors: dict[str, str] = {}  # By task, the job's first error as it saw it.
        self.stopped_by: int | None = None
        self._ended: set[str] = set()  # Tasks that this launcher has signalled.
        self._next_signal: tuple[float, int] | None = None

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
        return self._conclude()

    def _watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, handler)

    def _watch_signals(self, stack: contextlib.ExitStack) -> None:
        reader, writer = map(stack.enter_context, socket.socketpair())
        writer.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in (*_STOP_SIGNALS, signal.SIGCHLD):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        self._watch(reader.fileno(), lambda: self._on_signals(reader.recv(4096)))

    def _start(self, launch: Launch) -> None:
        mailbox = self._mailboxes[launch.name] = Mailbox()
        life = self._lives[launch.name] = self._votes.begin(launch.name, launch.serves)
        self._errors.pop(launch.name, None)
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
        for key, _ in events:
            key.data()
        if self._next_signal and time.monotonic() >= self._next_signal[0]:
            self._escalate(self._next_signal[1])
        return bool(events)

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
                case ["blame", str(task), str(culprit), str(error)]:
                    self._blames.setdefault(task, culprit)
                    self._errors.setdefault(task, error)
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
            self._ended.add(name)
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
                del self._running[name]
                self._update_watchdog()
                self._on_exit(name, process.wait())
        only_servers = all(each.serves for each in self._launches if each.name in self._running)
        if ((self._failures and not self._elastic) or only_servers) and not self._next_signal:
            self._next_signal = (time.monotonic() + _GRACE_SECONDS, signal.SIGTERM)

    def _on_exit(self, name: str, status: int) -> None:
        self._read_mail(name)
        mailbox = self._mailboxes.pop(name)
        self._selector.unregister(mailbox.fileno())
        mailbox.close()
        life = self._lives[name]
        self._votes.end(life, 0 if name in self._ended else status)
        life.out_of_memory |= self._memory_kills.explain(life.status or 0)
        if record := mailbox.record or life.record:
            self._on_last_record(life, record)
        if not life.status:
            return
        launch = next(each for each in self._launches if each.name == name)
        if self._restarts[name] and not self._next_signal and not self._votes.last_workers():
            self._restarts[name] -= 1
            self.console.say(f"{name} {_ending(launch, life)}, and is started again.")
            self._start(launch)
        else:
            self._failures[name] = life
            if self._elastic:
                self.console.say(f"{name} {_ending(launch, life)}.")

    def _escalate(self, number: int) -> None:
        self._signal_all(number)
        asked_to_save = number == signal.SIGTERM and not self._next_signal
        grace = _SAVING_SECONDS if asked_to_save else _GRACE_SECONDS
        self._next_signal = (time.monotonic() + grace, signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        self._ended.update(self._running)
        self._tell_agents(number)
        for process in self._running.values():
            # An agent passes a signal on. When its ssh is killed, it kills its task.
            if not process.stdin or number == signal.SIGKILL:
                os.killpg(process.pid, number)

    def _conclude(self) -> int:
        if (counting := self._votes.failures()) is not None:
            self._failures, self._blames = counting, {}
        if not self._failures:
            if self.stopped_by:
                self.console.say(f"stopped by {signal.Signals(self.stopped_by).name}.")
            return 128 + self.stopped_by if self.stopped_by else 0
        if all(life.status == TERMINATED_STATUS for life in self._failures.values()):
            self.console.say("the job has stopped, since a task was told to end (SIGTERM).")
            return TERMINATED_STATUS
        if text := self._accounts.report():
            self.console.logs.add_report(text)
            self.console.say(text)
        # A ps task that reports an error of the whole job, such as a mismatch, is not its cause.
        bystanders = {each.name for each in self._launches if each.serves} & self._blames.keys()
        seen_first = min(self._failures, key=bystanders.__contains__)
        first = _culprit(seen_first, self._blames)
        life = self._failures.get(first, self._failures[seen_first])
        launch = next((each for each in self._launches if each.name == first), None)
        witnesses = [first, *(task for task, blamed in self._blames.items() if blamed == first)]
        error = next(filter(None, map(self._errors.get, witnesses)), "")
        if not launch:
            how = "is another machine's task, and this one followed it"
        elif first not in self._failures and error.startswith(DeadlineError.__name__):
            how = "did not come to the others' exchange in time"
        elif first not in self._failures:
            how = (
                "stopped responding"
                if first in self._ended
                else "ended before the others were done"
            )
        else:
            how = _ending(launch, life)
        if error:
            self.console.say(error)
        self.console.say(f"{first} failed first: it {how}.")
        assert life.status
        return life.status if life.status > 0 else 128 - life.status


def _culprit(task: str, blames: dict[str, str]) -> str:
    """A task that was still connecting knows only whom it could not reach, and that one knows why.

    Where tasks blame each other, as across a broken link, the first one's word stands.
    """
    chain = [task]
    while (blamed := blames.get(chain[-1])) and blamed != chain[-1]:
        if blamed in chain:
            return chain[1]
        chain.append(blamed)
    return chain[-1]


def _ending(launch: Launch, life: Life) -> str:
    status, where = life.status or 0, f" on {launch.host}" if launch.host else ""
    if life.out_of_memory:
        return f"ran out of memory{where}, so the kernel killed it"
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"
    if launch.host and status in _SSH_STATUSES:
        return f"could not be run on {launch.host}. {_SSH_STATUSES[status]}"
    return f"exited with status {status}{where}"


def _tell_agent(process: subprocess.Popen[bytes], order: int | str) -> None:
    if process.stdin:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{json.dumps(order)}\n".encode())
