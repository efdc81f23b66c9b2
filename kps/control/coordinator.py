"""Who is in the job: a state machine of messages and time, with no socket and no clock."""

import dataclasses
import hashlib
import math
from dataclasses import dataclass

from kps.cluster.tasks import Cluster
from kps.control import origin
from kps.control.messages import Join, Message, Refuse, Roster, Start, Waiting, links_differ

Replies = list[tuple[bytes, Message]]

# A process that is heard this long after its rival first was is alive, and not just restarted.
_OVERLAP_SECONDS = 1.5


def claimed_twice(name: str) -> str:
    """Nothing tells which of the two processes belongs to this job, so it starts with neither."""
    return f"two tasks have one index: two processes claim to be {name}, perhaps of two jobs"


@dataclass
class _Entry:
    join: Join
    sender: bytes  # Empty for the coordinator's own process.
    heard: float
    rival: tuple[str, float] = ("", 0)  # Another process that claims this place, and since when.


class Coordinator:
    """Collects the processes, and starts the job once each has confirmed the same roster.

    Args:
        forget_after: Seconds of silence after which a process counts as missing again.
        min_workers: As the setting. A dynamic cluster starts once it has that many.
        secret: What the roster tells the members, and nobody else.

    Attributes:
        last_arrival: When a process last joined.
        excused: The tasks that the job may start without, if it has `min_workers`.
        failure: Why the job must not start at all. Every process is then refused.
    """

    def __init__(
        self,
        cluster: Cluster,
        version: str,
        forget_after: float,
        min_workers: int = 0,
        encrypts: bool = False,
        secret: str = "",
        rdma: bool = False,
    ) -> None:
        self.last_arrival, self.failure = 0.0, ""
        self._secret = secret
        self._contested = -math.inf  # When a second process last asked for a place that is taken.
        self.excused: set[str] = set()
        self._name = cluster.me.name
        self._digest = cluster.digest()
        self._version, self._encrypts, self._rdma = version, encrypts, rdma
        self._forget_after = forget_after
        self._min_workers, self._dynamic = min_workers, cluster.dynamic
        listed = () if cluster.dynamic else cluster.tasks
        self._entries: dict[str, dict[int, _Entry]] = {task.name: {} for task in listed}
        self._reasons: dict[str, str] = {}
        self._roster: Roster | None = None
        self._start: Start | None = None

    def on_join(self, sender: bytes, join: Join, now: float) -> Replies:
        if join.any_index:
            join = self._with_index(join)
        member = join.member
        if why := self.failure or self._objection(join):
            if member.task in self._entries:
                self._reasons[member.task] = why
            return [(sender, Refuse(why))]
        if self._start:
            late = Waiting({}) if self._min_workers else Refuse("the job has started without it")
            return [(sender, self._start if join.roster == self._start.roster else late)]

        slots = self._entries.setdefault(member.task, {})
        known = slots.get(member.slot)
        if known and known.join.member == member:
            known.join, known.heard = join, now
            known.sender = known.sender and sender  # A new connection has a new identity.
        elif known and (reply := self._contest(known, member.incarnation, now)):
            return [(sender, reply)]
        else:
            self._roster, self.last_arrival = None, now
            slots[member.slot] = _Entry(join, sender, now)
        self._reasons.pop(member.task, None)
        self._forget_the_silent(now)

        missing = self.missing()
        if missing and not (self.excused >= missing.keys() and self.has_enough()):
            return [(sender, Waiting(missing))]
        entries = self._in_order()
        if not self._roster:
            members = [entry.join.member for entry in entries]
            names = "".join(member.incarnation for member in members)
            roster_id = hashlib.sha256(names.encode()).hexdigest()
            self._roster = Roster(roster_id, members, self._secret, self._origin())
            return [(entry.sender, self._roster) for entry in entries]
        if join.roster != self._roster.id:
            return [(sender, self._roster)]
        if unready := self.unready():
            return [(sender, Waiting(unready))]
        if now < self._contested + _OVERLAP_SECONDS:  # That may be a restart, or a second job.
            return [(sender, Waiting({}))]
        self._start = Start(self._roster.id, [entry.join.machine for entry in entries], 1)
        return [(entry.sender, self._start) for entry in entries]

    def missing(self) -> dict[str, str]:
        """The tasks that have not joined, each with the reason if one is known."""
        missing = {}
        for task, slots in self._entries.items():
            wanted = max((entry.join.member.slots for entry in slots.values()), default=1)
            if not slots and not self._dynamic:
                missing[task] = self._reasons.get(task, "")
            elif 0 < len(slots) < wanted:
                missing[task] = f"only {len(slots)} of its {wanted} processes joined"
        workers = sum(entry.join.member.works for entry in self._in_order())
        if self._dynamic and workers < self._min_workers:
            missing["more workers"] = (
                f"{workers} joined, and KPS_MIN_WORKERS is {self._min_workers}"
            )
        return missing

    def has_enough(self) -> bool:
        workers = sum(entry.join.member.works for entry in self._in_order())
        return 0 < self._min_workers <= workers

    def has_heard_from(self, task: str) -> bool:
        return bool(self._entries.get(task))

    def unready(self) -> dict[str, str]:
        """The tasks that have joined, but have not confirmed the roster."""
        return {
            entry.join.member.task: "it joined, but cannot resolve the others' host names"
            for entry in self._in_order()
            if self._roster and entry.join.roster != self._roster.id
        }

    def senders(self) -> list[bytes]:
        return [entry.sender for entry in self._in_order()]

    def _origin(self) -> dict[str, str]:
        return {k: mark for entry in self._in_order() for k, mark in entry.join.origin.items()}

    def _in_order(self) -> list[_Entry]:
        entries = [slots[slot] for slots in self._entries.values() for slot in sorted(slots)]
        if self._dynamic:
            entries.sort(key=lambda entry: (not entry.join.member.works, entry.join.member.index))
        return entries

    def _with_index(self, join: Join) -> Join:
        """The index that this process has already, or a free one, or the longest silent one."""
        member = join.member

        def claim(slots: dict[int, _Entry]) -> float:
            if 0 not in slots:
                return -1
            return -2 if slots[0].join.member.incarnation == member.incarnation else slots[0].heard

        claims = [
            claim(slots) for task, slots in self._entries.items() if task.split()[0] == member.type
        ]
        index = claims.index(min(claims)) if claims else 0
        return dataclasses.replace(join, member=dataclasses.replace(member, index=index))

    def _contest(self, holder: _Entry, rival: str, now: float) -> Message | None:
        """The answer to a second process with one index, or None if it is to take the place."""
        if not holder.rival[0] or now > holder.rival[1] + 4 * _OVERLAP_SECONDS:
            holder.rival = (rival, now)
        if holder.rival[0] == rival and holder.heard > holder.rival[1] + _OVERLAP_SECONDS:
            self.failure = claimed_twice(holder.join.member.name)
            return Refuse(self.failure)
        if now > holder.heard + 2 * _OVERLAP_SECONDS:
            self._contested = -math.inf
            return None
        self._contested = now
        return Waiting(self.missing())

    def _objection(self, join: Join) -> str:
        if join.version != self._version:
            return f"it runs kps {join.version}, and {self._name} runs {self._version}"
        member = join.member
        known = (self._dynamic or member.task in self._entries) and 0 <= member.slot < member.slots
        if join.cluster != self._digest or not known:
            return f"it was given another cluster description than {self._name}"
        if join.min_workers != self._min_workers:
            theirs, ours = (count or "not set" for count in (join.min_workers, self._min_workers))
            return f"its KPS_MIN_WORKERS is {theirs}, and that of {self._name} is {ours}"
        if why := links_differ(member, self._encrypts, self._rdma, self._name):
            return why
        return origin.difference(join.origin, self._origin(), "the tasks that came first")

    def _forget_the_silent(self, now: float) -> None:
        for entry in self._in_order():
            if now - entry.heard > self._forget_after:
                member = entry.join.member
                del self._entries[member.task][member.slot]
                self._reasons[member.task] = "it joined, and then died or fell silent"
                self._roster = None
