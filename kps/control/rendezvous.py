"""Joins a job: the one place where control messages meet sockets and clocks."""

import dataclasses
import itertools
import secrets
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from kps.clock import patient_clock
from kps.cluster.tasks import WORKER_TYPES, Cluster, Task
from kps.config import Settings
from kps.control import home_keys, latecomers, messages, network, origin
from kps.control.coordinator import Coordinator, claimed_twice
from kps.control.keys import Keys, Trust
from kps.control.messages import (
    CallOff,
    Generation,
    GiveUp,
    Join,
    Member,
    Message,
    Proposal,
    Refuse,
    Rival,
    Roster,
    Start,
    Status,
    Waiting,
)
from kps.control.sockets import Sockets
from kps.errors import ConfigError, DeadlineError
from kps.log import logger

_REPEAT_SECONDS = 0.5
_REPORT_SECONDS = 10.0
_MOST_REPORTED = 6  # Each task knocks at those that it names, and a job may have hundreds.
_START_ONCE = "Start every task once, with the same kps, cluster and settings."
_NO_SHARED_HOME = "If the hosts share no home directory, set KPS_SECRET on every task."
_SELF = b""  # In place of a sender.


class Rendezvous:
    """Speaks to the coordinator and, on one task, for it.

    Attributes:
        origin: The marks of this process, and after `join` those of the whole job.
    """

    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        version: str,
        sockets: Sockets,
        keys: Keys,
        marks: dict[str, str],
    ) -> None:
        self.origin, self._keys = marks, keys
        self._mismatch = home_keys.KeyMismatch(cluster, sockets)
        self._cluster, self._settings, self._version = cluster, settings, version
        self._sockets, self._clock = sockets, patient_clock(settings.start_timeout)
        self._own_replies: list[Message] = []
        self._missing: dict[str, str] = {}
        self._coordinator: Coordinator | None = None
        self._gather_at(cluster.coordinator)
        self._patience = latecomers.patience(settings.start_timeout)
        self._scout_ahead, self._scout_missing = latecomers.Scout(), latecomers.Scout()
        self._late: dict[Task, str] = {}

    def join(self, member: Member) -> Proposal | Status:
        """Returns the first generation once every task has joined, or a running job's status.

        Raises:
            ConfigError: The coordinator refused this process.
            DeadlineError: Some task did not join in time.
        """
        cluster, least = self._cluster, self._settings.min_workers
        join = Join(self._version, cluster.digest(), member, cluster.any_index, min_workers=least)
        join = dataclasses.replace(join, origin=self.origin)
        # Where workers do not know each other, any ps task can tell of a job that is running.
        seeds = itertools.cycle(
            [task for task in cluster.tasks if task != cluster.me] or [cluster.me]
        )
        began = self._clock.read()
        deadline, next_report = began + self._settings.start_timeout, began + _REPORT_SECONDS
        next_repeat = heard = began
        missing: dict[str, str] = {}
        roster = None
        while (now := self._clock.read()) < deadline:
            if now >= next_repeat:
                unanswered = cluster.dynamic and now - heard > 2 * _REPEAT_SECONDS
                if least and not cluster.dynamic and not self._own_replies:
                    self._look_for_a_coordinator(now - began, now - heard)
                    self._excuse_the_late(now, is_urgent=deadline - now < self._patience)
                self._send(join, next(seeds) if unanswered else self._gatherer)
                next_repeat = now + _REPEAT_SECONDS
            if self._mismatch.is_certain(now, self._gatherer):
                raise self._call_off(home_keys.WHY)
            if self._coordinator and self._coordinator.failure:
                raise self._call_off(f"{self._coordinator.failure}.\n  {_START_ONCE}")
            if now - heard > self._settings.peer_timeout:
                missing = {}
            if now >= next_report:
                next_report += _REPORT_SECONDS
                threading.Thread(target=self._report, args=(member, missing), daemon=True).start()
            self._missing = missing
            reply = self._receive(min(next_repeat, deadline) - now)
            heard = self._clock.read() if reply else heard
            match reply:
                case Waiting():
                    missing = reply.missing
                case Roster() if reply.id != join.roster:
                    found = {
                        host: network.resolve(host) for host in {m.host for m in reply.members}
                    }
                    missing = {m.task: network.NO_NAME for m in reply.members if not found[m.host]}
                    if not missing:
                        roster, self._keys.job_secret = reply, reply.secret
                        near = (network.reaches_local(m.local_name) for m in reply.members)
                        machine = next(i for i, reached in enumerate(near) if reached)
                        join = dataclasses.replace(join, roster=reply.id, machine=machine)
                        next_repeat = now
                case Start() if roster and reply.roster == roster.id:
                    self.origin = roster.origin
                    return Proposal(self._first(roster), roster.members, reply.machines, [])
                case Status() if least and reply.live and reply.job != join.roster:
                    self._check_running_job(join, reply)
                    self.origin, self._keys.job_secret = reply.origin, reply.secret
                    return reply
                case Refuse():
                    raise ConfigError(
                        f"{self._gatherer} refused {member.name}: {reply.why}.\n  {_START_ONCE}"
                    )
                case CallOff():
                    raise self._call_off(reply.why)
                case Rival() if reply.cluster == join.cluster:
                    if not origin.difference(reply.origin, join.origin, member.name):
                        raise self._call_off(f"{claimed_twice(member.task)}.\n  {_START_ONCE}")
                case GiveUp():
                    missing = reply.missing
                    break
        raise self._give_up(member, missing, self._clock.read() - began)

    def _check_running_job(self, join: Join, theirs: Status) -> None:
        member, who = join.member, theirs.member.who
        if (theirs.version, theirs.cluster) != (join.version, join.cluster):
            raise ConfigError(
                f"{member.name} cannot join the running job of {who}, which has another version "
                "of kps or another cluster description."
            )
        why = messages.links_differ(member, theirs.member.encrypts, theirs.member.rdma, who)
        if why := why or origin.difference(join.origin, theirs.origin, "the running job"):
            raise ConfigError(f"{member.name} cannot join the running job: {why}.")

    def _call_off(self, why: str) -> ConfigError:
        """Returns the error to raise. The coordinator first tells it to all who have joined."""
        for sender in filter(None, self._coordinator.senders() if self._coordinator else ()):
            self._sockets.reply(sender, messages.encode(CallOff(why)))
        return ConfigError(f"The job cannot start: {why}")

    def awaited(self) -> list[str]:
        """Any thread may ask."""
        return list(self._missing or [self._gatherer.name])

    def _gather_at(self, task: Task) -> None:
        cluster, settings, self._gatherer = self._cluster, self._settings, task
        if task != cluster.me or cluster.slot:
            self._coordinator = None
        elif not self._coordinator:
            self._coordinator = Coordinator(
                cluster,
                self._version,
                settings.peer_timeout,
                settings.min_workers,
                settings.encrypt is not False,
                secrets.token_hex(16),
                settings.rdma,
            )

    def _look_for_a_coordinator(self, waited: float, unanswered: float) -> None:
        """If that is late itself, the first worker that runs stands in for it."""
        cluster = self._cluster
        if waited < self._patience or not (self._coordinator or unanswered > 3 * _REPEAT_SECONDS):
            return
        workers = [task for task in cluster.tasks if task.type in WORKER_TYPES and task.address]
        if cluster.coordinator not in workers or cluster.coordinator == cluster.me:
            return
        ahead = list(itertools.takewhile(lambda task: task != cluster.me, workers))
        if (found := self._scout_ahead.findings(ahead)) is not None:
            running = [task for task in ahead if found[task] == network.RUNNING]
            self._gather_at([*running, *workers[len(ahead) :], cluster.coordinator][0])

    def _excuse_the_late(self, now: float, is_urgent: bool) -> None:
        if not (coordinator := self._coordinator) or not coordinator.has_enough():
            return
        if not is_urgent and now - coordinator.last_arrival < self._patience:
            coordinator.excused = set()
            return
        missing = coordinator.missing()
        absent = [task for task in self._cluster.tasks if not coordinator.has_heard_from(task.name)]
        if (found := self._scout_missing.findings(absent)) is not None:
            may_start = latecomers.may_start_without(self._cluster, found)
            coordinator.excused, self._late = set(missing) if may_start else set(), found

    def _first(self, roster: Roster) -> Generation:
        cluster, workers = self._cluster, [m for m in roster.members if m.works]
        here = {member.task for member in roster.members}
        if late := [
            f"{t} ({why or 'not heard from'})"
            for t, why in self._late.items()
            if t.name not in here
        ]:
            logger.warning(
                "The job starts without %s, and lets them in during `fit`.", ", ".join(late)
            )
        # They have a place in the job, as if they had been lost from it.
        listed = () if cluster.dynamic else cluster.tasks
        absent = [task for task in listed if task.type in WORKER_TYPES and task.name not in here]
        former = [
            dataclasses.replace(workers[0], type=task.type, index=task.index, slot=slot).name
            for task in absent
            for slot in range(workers[0].slots)
        ]
        return Generation(1, roster.id, [member.key for member in workers], former)

    def _send(self, join: Join, task: Task) -> None:
        if not (address := task.address):
            return
        if self._coordinator:
            self._answer(_SELF, join)
            # If that address is another machine's, a second task there may have this index too.
            ip = network.resolve(address.host)
            if not ip or network.is_own(ip):
                return
        self._sockets.send(address, join)

    def _answer(self, sender: bytes, join: Join) -> None:
        assert self._coordinator
        encoded: dict[int, bytes] = {}
        for receiver, reply in self._coordinator.on_join(sender, join, self._clock.read()):
            if receiver == _SELF:
                self._own_replies.append(reply)
                continue
            if id(reply) not in encoded:
                encoded[id(reply)] = messages.encode(reply)
            self._sockets.reply(receiver, encoded[id(reply)])

    def _receive(self, seconds: float) -> Message | None:
        if self._own_replies:
            return self._own_replies.pop(0)
        sender, message = self._sockets.receive(seconds)
        if sender and self._coordinator and isinstance(message, Join):
            self._answer(sender, message)
        return message if not sender or isinstance(message, Status | Rival) else None

    def _report(self, me: Member, missing: Mapping[str, str]) -> None:
        few = dict(itertools.islice(missing.items(), _MOST_REPORTED))
        more = f" and {len(missing) - len(few)} more" if few != missing else ""
        hint = f" {_NO_SHARED_HOME}" if self._keys.trust is Trust.HOME and not missing else ""
        awaited = ", ".join(self._explained(few))
        logger.info("%s is waiting for %s%s.%s", me.name, awaited, more, hint)

    def _explained(self, missing: Mapping[str, str]) -> list[str]:
        """With nobody known to be missing, it is the coordinator that has not answered."""
        known = missing or {self._gatherer.name: ""}

        def explain(task: Task) -> str:
            unlisted = "not heard from: not started, cut off, or with another KPS_SECRET"
            why = known[task.name] or (network.diagnose(task.address) if task.address else unlisted)
            return f"{task} ({why})"

        with ThreadPoolExecutor(32) as pool:
            listed = list(pool.map(explain, (t for t in self._cluster.tasks if t.name in known)))
        names = {task.name for task in self._cluster.tasks}
        return listed + [f"{name} ({why})" for name, why in known.items() if name not in names]

    def _give_up(self, me: Member, missing: dict[str, str], waited: float) -> DeadlineError:
        cluster = self._cluster
        if self._coordinator:
            missing = self._coordinator.missing() or missing or self._coordinator.unready()
            for sender in filter(None, self._coordinator.senders()):
                self._sockets.reply(sender, messages.encode(GiveUp(missing)))
        progress = f"{len(cluster.tasks) - len(missing)} of {len(cluster.tasks)} tasks joined"
        if cluster.dynamic:
            progress = "too few tasks joined"
        if not missing:
            progress = f"{self._gatherer.name}, which gathers the others, did not answer"
        lines = "".join(f"  Missing: {line}.\n" for line in self._explained(missing))
        if self._sockets.admission and (claimed := self._sockets.admission.impostor):
            lines += f"  A process at another address claimed to be {claimed}: check its index.\n"
        if self._keys.trust is Trust.HOME:
            lines += f"  {_NO_SHARED_HOME}\n"
        return DeadlineError(
            f"{me.name} waited {waited:.0f} s for the job to start; {progress}.\n{lines}"
            "  Check that it was started with the same cluster, or run `kps doctor` on both hosts. "
            "If it is only slow to start, raise KPS_START_TIMEOUT."
        )
