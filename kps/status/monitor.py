"""The thread that tells a job's owner what the job is doing."""

import contextlib
import dataclasses
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from kps import config
from kps.clock import Clock
from kps.cluster.tasks import SERVING_TYPES, Cluster
from kps.control.keys import Keys
from kps.control.status_server import StatusServer
from kps.engine.engine import Engine, Plan
from kps.engine.library import State
from kps.errors import ConfigError, KpsError, PeerLostError, TerminatedError
from kps.log import logger
from kps.status import picture, report
from kps.status.picture import Account, Picture, Roll
from kps.status.stacks import Stacks

if TYPE_CHECKING:
    from kps.status.metrics import Exporter

_TICK_SECONDS = 0.5
_FRESH_SECONDS = 0.5
_ANSWER_SECONDS = 1.0  # After this long, a task counts as silent.
_SCRAPE_SECONDS = 5.0
_IDLE_SECONDS = 60.0  # As long as the engine lets a worker wait before that is reported.
_STALL_REPORT_SECONDS = 600.0  # A step that is slow again and again must not flood the log.


class _Followed(NamedTuple):
    engine: Engine
    roll: Roll
    me: int


class Monitor:
    """
    Args:
        tell: Sends a message to the launcher, and returns whether there is one.

    Attributes:
        between: The picture while no engine runs.
    """

    def __init__(
        self, cluster: Cluster, settings: config.Settings, keys: Keys, tell: Callable[..., bool]
    ) -> None:
        self.between: Callable[[], Picture] = lambda: Picture("starting")
        self._cluster, self._settings, self._tell = cluster, settings, tell
        self._keys, self._started = keys, int(time.time())
        # Without its arguments, which may hold a token.
        self._script = "" if cluster.me.type in SERVING_TYPES else "".join(sys.argv[:1])
        is_unknown = config.environment().get(config.MADE_SECRET_VARIABLE)
        self.server = StatusServer(cluster, "" if is_unknown else keys.for_status(), self.answer)
        self._stacks = Stacks()
        self._exporter: Exporter | None = None
        self._followed: _Followed | None = None
        self._seen = (0, 0, 0)  # The engine's exchanges, steps and stalls at the last tick.
        self._clock = Clock(2 * _TICK_SECONDS)
        self._idle_since = 0.0  # Infinite once this spell of idleness has been looked into.
        self._stall_reported = self._idleness_reported = -math.inf
        self._latest = (-math.inf, Picture("starting"))
        self._wanted = self._closing = self._port_taken = False
        self._error = ""  # The job's, once it has been reported.
        self._taken, self._concluding = threading.Condition(), threading.RLock()
        self._thread = threading.Thread(target=self._run, name="kps-status", daemon=True)
        self._thread.start()

    def export(self, ip: str) -> None:
        """Serves the metrics, if the settings ask for that."""
        if port := self._settings.metrics_port:
            from kps.status.metrics import Exporter

            exporter = Exporter(self._cluster.digest(), ip, port, self._look, self._keys)
            with contextlib.ExitStack() as closing:
                closing.callback(exporter.close)
                exporter.serve_if_nobody_does()
                closing.pop_all()
            self._exporter = exporter

    def follow(self, engine: Engine, plan: Plan) -> None:
        names, addresses = [p.name for p in plan.peers], [p.address for p in plan.peers]
        roll = Roll(names, addresses, plan.workers, plan.generation)
        engine.note_stacks(b"")
        engine.note_script(self._script, self._started)
        self._followed = _Followed(engine, roll, plan.me)

    def answer(self) -> str:
        """A fresh picture as JSON, or "" until there is one. Any thread may ask."""
        taken, latest = self._latest
        if time.monotonic() - taken < _FRESH_SECONDS:
            return latest.to_json()
        self._wanted = True
        self.server.wake()
        return ""

    def conclude(self) -> None:
        """Reports the job's failure, once. Call it before the error is raised, which comes last."""
        with self._concluding:
            followed = self._followed
            if self._error or not followed:
                return
            engine, roll, me = followed
            with engine.held() as is_open:
                failure = engine.failure() if is_open else None
            if not failure or not self._deserves_report(failure[0]):
                return
            self._error = error = str(failure[0]) or repr(failure[0])
            is_loss = isinstance(failure[0], PeerLostError)
            if is_loss and failure[1] == 0:  # Rank 0 would have gathered the accounts.
                own = [each for each in self._gather(engine, 1, last=True) if each["task"] == me]
                if not own or self._tell("account", dataclasses.asdict(roll), own[0], error):
                    return
                if me == 1 and report.tells_much(own):
                    logger.warning("%s", report.compose(roll, own, error))
            elif me == 0:
                accounts = self._gather(engine, len(roll.names) - is_loss, last=True)
                if report.tells_much(accounts):
                    self._publish(report.compose(roll, accounts, error))

    def close(self) -> None:
        self._closing = True
        self.server.wake()
        self._thread.join()
        self.release()

    def release(self, forked: bool = False) -> None:
        """Closes the descriptors, as a forked child must too."""
        if self._exporter:
            self._exporter.close(forked)
        self._stacks.close()
        self.server.close()

    def _deserves_report(self, error: KpsError) -> bool:
        goes_on = self._settings.min_workers and isinstance(error, PeerLostError)
        return not goes_on and not isinstance(error, TerminatedError)

    def _publish(self, text: str) -> None:
        self._tell("report", text)
        logger.warning("%s", text)

    def _look(self) -> Picture:
        with self._taken:
            if not self._taken.wait_for(lambda: self._closing or self.answer(), _SCRAPE_SECONDS):
                raise TimeoutError("The job's status could not be taken.")
        return self._latest[1]

    def _run(self) -> None:
        try:
            next_tick = 0.0
            while not self._closing:
                if time.monotonic() >= next_tick:
                    self._tick()
                    next_tick = time.monotonic() + _TICK_SECONDS
                if self._wanted:
                    self._take_picture()
                self.server.serve(max(next_tick - time.monotonic(), 0))
        except Exception as error:
            self._stacks.disarm()  # The engine would take this thread's silence for a held GIL.
            logger.warning("%s can no longer show its status: %r", self._cluster.me.name, error)

    def _tick(self) -> None:
        if self._exporter:
            try:
                self._exporter.serve_if_nobody_does()
            except ConfigError as error:
                if not self._port_taken:
                    logger.warning("%s", error)
                self._port_taken = True
        if not (followed := self._followed):
            return
        engine, roll, _ = followed
        with engine.held() as is_open:
            if not is_open:
                return
            stats, (exchanges, steps, stalls) = engine.stats(), self._seen
            self._seen = (stats.exchanges, stats.steps, stats.stalls)
            engine.note_stacks(self._stacks.take() if stats.exchanges == exchanges else b"")
        if (
            stats.stalls > stalls
            and time.monotonic() > self._stall_reported + _STALL_REPORT_SECONDS
        ):
            self._stall_reported = time.monotonic()
            if accounts := self._survey(engine, roll, in_full=True):
                self._publish(report.compose(roll, accounts))
        if (stats.exchanges, stats.steps) != (exchanges, steps):
            self._idle_since = self._clock.read()
        self._report_idleness(followed)
        self.conclude()

    def _report_idleness(self, followed: _Followed) -> None:
        """The engine reports a worker that others wait for. This covers a job where none waits."""
        engine, roll, me = followed
        idle = self._clock.read() - self._idle_since
        # The first worker whose GIL is free reports. They look in turn, to spread the surveys.
        patience = min(_IDLE_SECONDS, self._settings.stall_timeout / 3) + me * _TICK_SECONDS
        is_due = time.monotonic() > self._idleness_reported + _STALL_REPORT_SECONDS
        if me >= roll.workers or idle < patience or not is_due:
            return
        self._idle_since = math.inf
        accounts = self._survey(engine, roll, in_full=False) or []
        workers = [each for each in accounts if each["task"] < roll.workers]
        known = picture.negotiations(accounts)
        is_first = min((each["task"] for each in workers if not each["busy"]), default=-1) == me
        # A worker with no batch left is idle while the others still train.
        trains = any(each["step"] and each["since_step"] < idle / 2 for each in workers)
        if not is_first or trains or known["waits"] or len(known["left"]) == roll.workers:
            return
        self._idleness_reported = time.monotonic()
        if accounts := self._survey(engine, roll, in_full=True) or []:
            self._publish(report.of_idleness(roll, accounts, idle))

    def _take_picture(self) -> None:
        followed = self._followed
        accounts = self._survey(*followed[:2], in_full=False) if followed else None
        if followed and accounts is not None:
            latest = picture.of_running(followed.roll, accounts)
        else:
            self.conclude()
            latest = (
                Picture("failed", self._error.split("\n")[0]) if self._error else self.between()
            )
        if latest.started is None:
            latest = dataclasses.replace(latest, script=self._script or None, started=self._started)
        with self._taken:
            self._latest, self._wanted = (time.monotonic(), latest), False
            self._taken.notify_all()

    def _survey(self, engine: Engine, roll: Roll, in_full: bool) -> list[Account] | None:
        """None if the engine does not run."""
        with engine.held() as is_open:
            if not is_open or not engine.reaches(State.RUNNING, 0) or engine.failure():
                return None
            engine.survey(in_full)
        accounts = self._gather(engine, len(roll.names), last=False)
        with engine.held() as is_open:
            return accounts if is_open and not engine.failure() else None

    def _gather(self, engine: Engine, expected: int, last: bool) -> list[Account]:
        deadline, pause = time.monotonic() + _ANSWER_SECONDS, 0.002
        while True:
            with engine.held() as is_open:
                if not is_open:
                    return []
                is_over = engine.reaches(State.CLOSED, 0) or time.monotonic() > deadline
                accounts: list[Account] = [*engine.accounts(last)]
            heard = {each["task"] for each in accounts}.union(
                picture.negotiations(accounts)["left"]
            )
            if is_over or len(heard) >= expected:
                return accounts
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
