"""One process's part in changing who is in the job: a state machine with no socket and no clock.

The oldest few workers are *seniors*. They exchange their `Status` with every process, and the rest
only with them, so a change takes a few messages for each process. Once the survivors all wait, the
oldest proposes the next generation, and that forms when every one of its members has accepted it.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from kps.control import links, quorum
from kps.control.messages import Generation, Member, Proposal, Record, Status, name_in

T = TypeVar("T")

_MOST_FORMER_ENDS = 16
_SENIORS = 3


def _kept(view: Callable[["Membership"], T]) -> Callable[["Membership"], T]:
    """Until the next event."""

    @functools.wraps(view)
    def kept(self: "Membership") -> T:
        if view not in self._views:
            self._views[view] = view(self)
        return self._views[view]  # type: ignore[return-value]

    return kept


class Membership:
    """
    Attributes:
        status: What the others are to be told.
        formed: The last generation that this process is to run.
        proposal: What the members that it names are to be told.
    """

    def __init__(self, status: Status, least: int, formed: Proposal | None) -> None:
        self.status, self.formed = status, formed
        self.proposal: Proposal | None = None
        self._least = least
        self._accepted: Proposal | None = None
        self._heard: dict[str, Status] = {}  # By control address.
        self._silent: set[str] = set()
        self._seated: set[str] = set()  # The keys of `formed`'s members,
        self._seats: dict[str, tuple[Member, int]] = {}  # and each with its ballot, by address.
        self._views: dict[object, object] = {}
        if formed:
            self._form(formed)

    def wait(self, member: Member, doubted: Sequence[int] = (), has_joined: bool = False) -> None:
        """This process has stopped, and `member` names the ports of its next engine.

        Args:
            doubted: The places in `formed` of the tasks to which its data links have failed.
            has_joined: Whether all of its links had been made before that.
        """
        keys = [self.formed.members[place].key for place in doubted] if self.formed else []
        self._vote(member=member, waiting=True, accepted="", doubted=keys, has_joined=has_joined)

    def resume(self) -> None:
        """This process, which is no member yet, has other things to do first."""
        self._vote(waiting=False, accepted="")

    def update(self, point: int, has_state: bool) -> None:
        self._say(point=point, has_state=has_state)

    def end(self, finished: int, why: str = "", error: str = "") -> None:
        """This process will agree to nothing more."""
        if self.status.record.key in self._ended():
            return
        record = dataclasses.replace(self.status.record, finished=finished, why=why, error=error)
        self._vote(record=record, waiting=False, accepted="")
        self.proposal = None
        self.on_ended(record)

    def on_lines(self, tried: set[str], silent: set[str]) -> None:
        """The control ports that this process keeps in touch with, and those that do not answer."""
        if changed := (silent ^ self._silent) | (self._heard.keys() - tried):
            for address in changed:
                self._heard.pop(address, None)
            self._silent = set(silent)
            self._views.clear()

    def on_status(self, theirs: Status) -> None:
        ours, known = self.status, self._heard.get(theirs.member.control)
        if (theirs.version, theirs.cluster, theirs.job) != (ours.version, ours.cluster, ours.job):
            return
        if known and known.record.key == theirs.record.key and known.serial > theirs.serial:
            return
        self._heard[theirs.member.control] = theirs
        self._views.clear()
        self.on_ended(*theirs.ended)

    def on_ended(self, *records: Record) -> None:
        """The last records of processes, from themselves or from their launcher."""
        if not (fresh := [record for record in records if record.key not in self._ended()]):
            return
        # One for each task is enough: forgetting an end can only delay a quorum.
        by_name = {name_in(record.key): record for record in self.status.ended}
        for record in fresh:
            name = name_in(record.key)
            by_name[name] = max(by_name.get(name, record), record, key=_recency)
        self._keep_ended(list(by_name.values()))

    def on_proposal(self, proposal: Proposal) -> None:
        # The ballot shows that the proposer knew all that this process had agreed to.
        if self.status.waiting and _ballot_in(proposal, self.status) == self.status.ballot:
            record = self.status.record
            attempts = [*record.attempts, proposal.generation]
            self._accepted = proposal
            self._vote(
                record=dataclasses.replace(record, attempts=attempts),
                accepted=proposal.generation.id,
            )

    def advance(self) -> None:
        """Does what the events since the last call have made possible."""
        self._say(cut_off=sorted(self.contacts() & self._silent), live=bool(self.survivors()))
        if not self.status.waiting:
            return
        self._say(left_out=self._left_out())
        if self.proposal and self._has_failed(self.proposal):
            self.proposal = None
        decides = not self.proposal and self._leads() and not self.awaited()
        self._say(dismissed=self._dismissals() if decides else {})
        self._say(shortage=self._shortage() if decides and not self.status.dismissed else "")
        if decides and not self.status.dismissed and not self.status.shortage:
            self.proposal = self._propose()
            self.on_proposal(self.proposal)
        if self._accepted and self.status.accepted and self._is_carried(self._accepted):
            self._form(self._accepted)

    @_kept
    def contacts(self) -> set[str]:
        """The control addresses to keep in touch with, besides those that call."""
        addresses = self._latest().contacts
        chosen = addresses if self.is_senior() else addresses[: self.seniors()]
        return set(chosen) - {self.status.member.control}

    @_kept
    def seniors(self) -> int:
        """How many there are. A process that needs one looks further, until one may be there."""
        latest, count = self._latest(), _SENIORS
        workers = latest.record.formed.workers
        may_be_there = (
            key in self._present()
            or not (at in self._heard or at in self._silent or key in self._ended())
            for key, at in zip(workers, latest.contacts, strict=False)
        )
        first = next((rank for rank, found in enumerate(may_be_there) if found), len(workers))
        while count <= first and (self.status.waiting or not self.formed):
            count *= 2
        return min(count, len(workers))

    def is_senior(self) -> bool:
        return self.status.record.key in self._latest().record.formed.workers[: self.seniors()]

    def unheard(self, addresses: set[str]) -> set[str]:
        """Those of these that are not silent, but whose status is unknown."""
        return addresses - self._silent - self._heard.keys()

    def seeks_restarts(self) -> bool:
        """Whether to tell every listed address of the job, since a task may be starting there."""
        return self.is_senior() or not self._latest().contacts

    def heard(self) -> list[Status]:
        return list(self._heard.values())

    @_kept
    def survivors(self) -> list[Status]:
        """The last generation's workers that it sees, oldest first. Only a senior sees all."""
        # A newcomer may learn from a dead task's record that it was let in, but has no state.
        present = self._present() if self._latest().record.formed.number else {}
        return [present[key] for key in self._last().workers if key in present]

    def awaited(self) -> list[str]:
        """Members that are alive, and have not stopped yet."""
        workers = set(self._last().workers)
        busy = [
            status.member.who
            for key, status in self._present().items()
            if not status.waiting and (key in workers or not status.member.works)
        ]
        return busy + [f"the task at {at}" for at in sorted(self.unheard(self.contacts()))]

    def obstacle(self) -> str:
        """Why there can be no next generation yet, if this process can tell."""
        if awaited := self.awaited():
            return f"{', '.join(awaited)} is alive, but has not reached its next kps call"
        if self.is_senior():
            return self._shortage()
        return next((leader.shortage for leader in self.survivors()), "")

    def dismissal(self) -> str:
        """Why this process is to leave, if it is."""
        key = self.status.record.key
        return next(filter(None, (each.dismissed.get(key) for each in self.survivors())), "")

    def _shortage(self) -> str:
        workers = [status for status in self._next() if status.member.works]
        here = {status.record.key for status in workers}
        records = [status.record for status in workers] or [self.status.record]
        generation = quorum.unconvinced(records, self.status.ended)
        # There is no minimum for what a worker that has finished got through.
        is_ending = any(record.finished > self.status.point for record in self.status.ended)
        if not generation and self.survivors() and (len(here) >= self._least or is_ending):
            return ""
        missing = sorted((generation or self._last()).all_names - set(map(name_in, here)))
        need = (
            "cannot rule out that the others train on, which takes a majority of them"
            if generation
            else f"KPS_MIN_WORKERS is {self._least}"
        )
        notes = {name_in(r.key): f" ({r.why[:-1]})" for r in self.status.ended if r.why}
        notes |= dict.fromkeys(self.early_finishers(), " (finished its script)")
        missing = [name + notes.get(name, "") for name in missing]
        return f"{len(here)} worker(s) remain, and {need}. Missing: {', '.join(missing)}"

    def early_finishers(self) -> set[str]:
        """The workers whose scripts ended without the call that this one is at."""
        ended = self.status.ended
        return {name_in(r.key) for r in ended if 0 < r.finished <= self.status.point}

    def sees_strangers(self) -> bool:
        """Whether some process, perhaps this one, is not in the generation that this one runs."""
        return not self._present().keys() <= self._seated

    def has_candidates(self) -> bool:
        """Whether a task waits to be let in. Only a senior can tell."""
        if not self.formed or not self.sees_strangers():
            return False
        return {status.record.key for status in self._next()} > self._seated

    def is_disturbed(self) -> bool:
        """Whether a member of the generation that has just formed will never connect to it."""
        assert self.formed
        for address in self._heard.keys() & self._seats.keys():
            theirs, (member, ballot) = self._heard[address], self._seats[address]
            has_moved = theirs.ballot > ballot or theirs.member.incarnation != member.incarnation
            if has_moved and theirs.accepted != self.formed.generation.id:
                return True
        return not self._silent.isdisjoint(self._seats)

    def is_dropped(self) -> bool:
        """Whether this worker was a member, and the job has gone on without it."""
        key, last = self.status.record.key, self._last()
        is_told = any(theirs.left_out.get(key, 0) > last.number for theirs in self._heard.values())
        return is_told or _is_left_out(self.status, last)

    def _left_out(self) -> dict[str, int]:
        """If only a junior has seen the last generation form, other juniors cannot know of it."""
        last = self._last()
        present = self._present() if last.number > self.status.record.formed.number else {}
        return {key: last.number for key, theirs in present.items() if _is_left_out(theirs, last)}

    def has_succeeded(self) -> bool:
        """Whether a worker of the last generation has come to the end of its script."""
        workers = self._last().workers
        return any(record.finished and record.key in workers for record in self.status.ended)

    def has_elders(self) -> bool:
        """Whether the process of an older worker than this one still exists."""
        workers = self._last().workers
        elders = itertools.takewhile(lambda key: key != self.status.record.key, workers)
        return bool({status.record.key for status in self._heard.values()} & set(elders))

    def _keep_ended(self, records: list[Record]) -> None:
        """Those that count in a quorum, and the latest of the rest: new tasks may come for ever."""
        own = self.status.record
        voters = {key for generation in (own.formed, *own.attempts) for key in generation.workers}
        voters.add(own.key)
        rest = [record for record in records if record.key not in voters]
        old = {record.key for record in sorted(rest, key=_recency)[:-_MOST_FORMER_ENDS]}
        self._say(ended=[record for record in records if record.key not in old])

    def _everyone(self) -> list[Status]:
        return [self.status, *self._heard.values()]

    @_kept
    def _ended(self) -> set[str]:
        return {record.key for record in self.status.ended}

    @_kept
    def _present(self) -> dict[str, Status]:
        reached = (theirs for at, theirs in self._heard.items() if at not in self._silent)
        by_key = {status.record.key: status for status in (self.status, *reached)}
        return {key: by_key[key] for key in by_key if key not in self._ended()}

    @_kept
    def _latest(self) -> Status:
        return max(self._everyone(), key=lambda status: status.record.formed.number)

    @_kept
    def _last(self) -> Generation:
        return quorum.last_formed([self._latest().record, *self.status.ended])

    def _leads(self) -> bool:
        return any(first is self.status for first in self.survivors()[:1]) and self.is_senior()

    @_kept
    def _next(self) -> list[Status]:
        """Survivors, new workers and ps tasks: of those that cannot reach each other, the first."""
        workers = set(self._last().workers)
        rest = sorted(
            (status for key, status in self._present().items() if key not in workers),
            key=lambda status: (not status.member.works, status.member.index, status.member.key),
        )
        chosen: dict[str, Status] = {}
        barred: set[str] = set()
        for status in self.survivors() + rest:
            member = status.member
            if member.works and status.record.key not in workers:
                caught_up = status.waiting and status.point == self.status.point
                is_twin = any(other.member.name == member.name for other in chosen.values())
                if not caught_up or is_twin or status.record.formed.number:
                    continue
            if member.control not in barred and chosen.keys().isdisjoint(status.cut_off):
                chosen[member.control] = status
                barred.update(status.cut_off)
        return list(chosen.values())

    def _dismissals(self) -> dict[str, str]:
        """Only after a trial: a link may also fail once, or because of a third task."""
        if not (self.formed and self.formed.tries_links):
            return {}
        tried = [
            each for each in self._next() if each.record.formed.id == self.formed.generation.id
        ]
        if not links.are_doubted(tried):
            return {}
        holders = {each.record.key for each in tried if each.member.works and each.has_state}
        return links.dismissals(tried, holders, self._least)

    def _propose(self) -> Proposal:
        chosen = self._next()
        records = [*(status.record for status in self._everyone()), *self.status.ended]
        number = 1 + max(g.number for record in records for g in (record.formed, *record.attempts))
        ballots = [(status.record.key, status.ballot) for status in chosen]
        generation = Generation(
            number,
            hashlib.sha256(repr((self.status.job, number, ballots)).encode()).hexdigest()[:32],
            [status.record.key for status in chosen if status.member.works],
            sorted(self._last().all_names - {status.member.name for status in chosen}),
        )
        machines = [status.machine for status in chosen]
        dismissed = {name_in(record.key) for record in self.status.ended if record.why}
        is_back = any(s.member.name in dismissed and not s.record.formed.number for s in chosen)
        return Proposal(
            generation,
            [status.member for status in chosen],
            [machines.index(machine) for machine in machines],
            [status.ballot for status in chosen],
            tries_links=is_back or links.are_doubted(chosen),
        )

    def _has_failed(self, proposal: Proposal) -> bool:
        """Not before all have answered: a late acceptance would spoil the next proposal in turn."""
        statuses = [self._present().get(member.key) for member in proposal.members]
        asked = zip(statuses, proposal.ballots, strict=True)
        if any(theirs and theirs.ballot == ballot for theirs, ballot in asked):
            return False
        return not all(theirs and theirs.accepted == proposal.generation.id for theirs in statuses)

    def _is_carried(self, proposal: Proposal) -> bool:
        statuses = (self._present().get(member.key) for member in proposal.members)
        return self._last().id == proposal.generation.id or all(
            theirs and theirs.accepted == proposal.generation.id for theirs in statuses
        )

    def _form(self, proposal: Proposal) -> None:
        self.formed, self.proposal = proposal, None
        self._seated = {member.key for member in proposal.members}
        seats = zip(proposal.members, proposal.ballots, strict=False)  # The first has no ballots.
        self._seats = {member.control: (member, ballot) for member, ballot in seats}
        self._silent -= self._seats.keys()  # Until shown otherwise.
        self._vote(
            record=Record(self.status.record.key, proposal.generation, []),
            waiting=False,
            doubted=[],
            shortage="",
            dismissed={},
            left_out={},
            contacts=[member.control for member in proposal.members],
        )

    def _vote(self, **changes: object) -> None:
        self._say(ballot=self.status.ballot + 1, **changes)

    def _say(self, **changes: object) -> None:
        """A status that has not changed stays the same object, and so is not sent again."""
        if any(getattr(self.status, name) != value for name, value in changes.items()):
            changes["serial"] = self.status.serial + 1
            self.status = dataclasses.replace(self.status, **changes)  # type: ignore[arg-type]
            self._views.clear()


def _is_left_out(status: Status, generation: Generation) -> bool:
    was_in = status.member.works and status.record.formed.number > 0
    return was_in and status.record.key not in generation.workers


def _ballot_in(proposal: Proposal, status: Status) -> int | None:
    pairs = zip(proposal.members, proposal.ballots, strict=False)
    return next((ballot for member, ballot in pairs if member.key == status.record.key), None)


def _recency(record: Record) -> tuple[int, int, str]:
    number = max(generation.number for generation in (record.formed, *record.attempts))
    return record.finished, number, record.key
