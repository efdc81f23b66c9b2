"""Carries a worker's script through changes of membership.

Everything that workers do together has a position, which is the same on all of them. After a change
they compare positions. What some worker has completed is committed, and its result is handed to the
others. What none has completed is done again.

Outside `fit`, each eager collective is one point of the script, and its result goes into the
archive, from which a newcomer replays it. A whole `fit` is one point too. Nothing of its steps is
archived: a newcomer gets the state instead (`kps.elastic.recovery`).
"""

import copy
import json
import re
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from kps.control.membership import Membership
from kps.control.messages import name_in
from kps.engine.arrays import ArrayExchange
from kps.engine.library import Op
from kps.errors import ConfigError, KpsError, MismatchError, PeerLostError
from kps.log import logger
from kps.runtime import departure, encoding, rehoming
from kps.runtime.archive import Archive
from kps.runtime.group_results import GroupResults
from kps.runtime.job import Job

T = TypeVar("T")

_MOST_TRIES, _AFTER_ANY_CALLS = 20, 1 << 30


@encoding.message
class Position(NamedTuple):
    point: int
    epoch: int = 0
    phase: int = 0
    step: int = 0
    call: int = 0


@encoding.message
class _Standing(NamedTuple):
    at: Position
    known: Position
    since: int  # The generation in which it joined, or 0.
    entries: int
    steps: int
    fit: Any
    tables: list[rehoming.Known]
    groups: dict[str, int]


@encoding.message
class _Result(NamedTuple):
    title: str
    head: bytes
    blobs: list[encoding.Blob]
    lasting: bool


class Fit(Protocol):
    def report(self) -> Any:
        """Returns what the other workers need to know of this worker's fit."""

    def reconcile(self, reports: dict[int, Any], leader: int, behind: bool) -> None:
        """Runs on all workers at once, if all are in this fit."""

    def regrouped(self) -> None:
        """Runs after that, once this worker counts as having got as far as the leader."""

    def resume(self) -> None:
        """Runs before this worker's first exchange in a new generation."""


class ReplayLog:
    """One worker's position in the script, and the results that others may still need.

    Attributes:
        known: The last position that this worker has completed, or has been handed.
        junior: Whether rank 0 has been in the job for longer than this worker.
        fatal: The error with which a regrouping has failed. This worker is then out of the job.
    """

    def __init__(self, job: Job) -> None:
        assert job.presence
        self._job, self._presence, self._archive = job, job.presence, Archive(job.presence.journal)
        self._thread, self._nested = threading.current_thread(), False
        self._fit: Fit | None = None
        self._at = self.known = Position(0)
        self._lasting = True
        self._results: dict[Position, _Result] = {}
        self._groups = GroupResults()
        self._since = 1 if job.generation else 0  # The generation in which it joined.
        self._resumed = True
        self._has_fitted = False
        self.fatal: KpsError | None = None
        self._dismissed: set[str] = set()  # Those that have been reported.
        self.junior = False
        if not job.generation:
            self._catch_up()
            self._stand_in(*json.loads(job.presence.journal[0]))
        self._next_point()

    @property
    def in_fit(self) -> bool:
        return self._fit is not None

    @property
    def at(self) -> Position:
        return self._at

    def run(
        self,
        title: str,
        action: Callable[[], T],
        *,
        root: int | None = None,
        otherwise: Callable[[], T] | None = None,
    ) -> T:
        """Does `action` together with the other workers, whoever they are by then.

        Args:
            action: Returns plain data or tensors. Those come back as arrays if they are handed on.
            root: A rank that cannot be done without.
            otherwise: What to return if others have completed this, and its result is gone.
        """
        if not self._is_outermost():
            return action()
        self._nested = True
        try:
            self._at = self._at._replace(call=self._at.call + 1)
            result = self._complete(title, action, root, otherwise)
            if not self._fit:
                self._archive.count_call(self._close_point(None))
                self._results = {}
            return result
        finally:
            self._nested = False

    def run_alone(self, action: Callable[[], T], is_step: bool = False) -> T:
        """Does an action that has no position, since each worker does it at its own time."""
        if not self._is_outermost():
            return action()
        self._nested, tries = True, 0
        try:
            while not self.fatal:
                try:
                    if is_step:
                        self._presence.check()
                        self._resume()
                    return action()
                except PeerLostError as error:
                    if is_step:
                        departure.refuse_early_finishers(self._job, self._at.point)
                    self._recover(str(error), tries := tries + 1)
            raise self.fatal
        finally:
            self._nested = False

    def run_in_group(self, key: str, action: Callable[[], T]) -> T:
        """Does an action with the other members of a group."""
        if not self._is_outermost():
            return action()
        return self.run_alone(self._groups.call(key, action))

    def enter(self, fit: Fit) -> None:
        """Begins a fit. Then `known` tells how far the others are in it."""
        if self._fit:  # The script has caught a KeyboardInterrupt or a SystemExit from the last.
            self._close_point(None)
        self._fit, self._at = fit, Position(self._at.point, epoch=-1)
        self._nested = True
        try:
            self._catch_up()
        finally:
            self._nested = False

    def move(self, epoch: int, phase: int, step: int = 0, *, lasting: bool = True) -> None:
        """Begins a section of the fit. A lasting one's results are kept for the whole epoch."""
        if (epoch, phase, step) != self._at[1:4]:
            self._at, self._lasting = Position(self._at.point, epoch, phase, step), lasting

    def suspend(self, is_on: bool) -> None:
        """Meanwhile calls have no position, and a loss gives them only this worker's own values."""
        self._nested = self._job.engine.is_lenient = is_on
        self._job.engine.library.kps_add_checkers(1 if is_on else -1)

    def skip_calls(self) -> None:
        """Gives the next call one position on all workers, whichever have made calls before it."""
        self._at = self._at._replace(call=_AFTER_ANY_CALLS)

    def repeat(self) -> None:
        """Goes back to the start of the section, which no worker has completed."""
        self._at = self._at._replace(call=0)

    def outcome(self) -> tuple[Any, Any] | None:
        """Returns the arguments of the others' `exit`, if they have ended this fit.

        The state is None if they no longer keep it.
        """
        point = self._at.point
        return self._entry(point)[1] if point < len(self._archive) else None

    def exit(self, summary: Any, state: Any, owner: object) -> None:
        """Ends the fit. `owner` stands for the model whose final `state` that is."""
        self._has_fitted, without_state = True, (self._results, (summary, None))
        self._archive.count_fit(self._close_point((summary, state)), owner, without_state)

    def _complete(
        self,
        title: str,
        action: Callable[[], T],
        root: int | None,
        otherwise: Callable[[], T] | None,
    ) -> T:
        self._presence.check()
        self._catch_up()
        needed, first = self._key_of(root), self._key_of(0)
        # Between fits, a barrier is how a script waits for what rank 0 saves.
        awaits_saving = title == "barrier" and self._has_fitted and not self._fit and self._since
        tries = 0
        while self._at > self.known:
            if self.fatal:
                raise self.fatal
            departure.refuse_early_finishers(self._job, self._at.point)
            if awaits_saving and self._key_of(0) != first:
                raise PeerLostError(
                    f"{name_in(first)} was rank 0, and was lost between fit and kps.barrier(). "
                    "Whatever it was to save there may be missing or incomplete.\n  Start the job "
                    "again."
                )
            if self._key_of(root) != needed:
                raise PeerLostError(
                    f"{name_in(needed)} was rank {root} and the root of {title}, but the job's "
                    "workers changed before it had sent anything."
                )
            try:
                self._resume()
                result = action()
            except PeerLostError as error:
                departure.refuse_early_finishers(self._job, self._at.point)
                tries += 1
                self._recover(str(error), tries)
            else:
                self._remember(title, result)
                return result
        if not self._fit and self._at not in self._results and self._at.point < len(self._archive):
            self._results = self._entry(self._at.point)[0]
        theirs, head, blobs, _ = self._results.get(self._at, _Result("", b"", [], False))
        if theirs == title:
            outline = encoding.read_head(head)[0]
            return encoding.join(outline, self._apart(blobs))  # type: ignore[no-any-return]
        if otherwise:
            return otherwise()
        raise MismatchError(
            f"{self._job.name} started {title}, where the other workers "
            + (f"did {theirs}" if theirs else "made no such call")
            + ".\n  A restarted worker must make the same kps calls as the first ones."
        )

    def _is_outermost(self) -> bool:
        return not (self._nested or self._job.forked) and threading.current_thread() is self._thread

    def _resume(self) -> None:
        if not self._resumed and self._fit:
            self._fit.resume()
        self._resumed = True

    def _key_of(self, rank: int | None) -> str:
        workers = self._job.generation.workers if self._job.generation else []
        return workers[rank] if rank is not None and rank < len(workers) else ""

    def _remember(self, title: str, result: object) -> None:
        at = self.known = self._at
        self._results = {
            position: kept
            for position, kept in self._results.items()
            if position[:4] == at[:4] or (kept.lasting and position[:2] == at[:2])
        }
        head, blobs = encoding.split(result)
        self._results[at] = _Result(title, head, self._apart(blobs), self._lasting)

    def _apart(self, blobs: list[encoding.Blob]) -> list[encoding.Blob]:
        """Copies a result within a fit. Outside one, it is archived before the script has it."""
        return list(map(copy.copy, blobs)) if self._fit else blobs

    def _close_point(self, outcome: Any) -> int:
        point = self._at.point
        if point == len(self._archive):
            self._archive.add(*encoding.pieces((self._results, outcome)))
        self._fit = None
        self._next_point()
        return point

    def _next_point(self) -> None:
        self._at, self._lasting = Position(self._at.point + 1), True
        self._presence.point = self._at.point

    def _catch_up(self) -> None:
        """Returns once this worker is a member, or has the archive's entry for its point."""
        point = self._at.point

        def source(membership: Membership) -> str:
            ahead = (status for status in membership.survivors() if status.point > point)
            return next((status.member.control for status in ahead), "")

        while not self._job.generation and point >= len(self._archive):
            if address := self._presence.watch(source, 0):
                self._fetch_entry(address, point)
            elif self._job.regroup("", unless=source):
                self._recover("", 0, regrouped=True)
        if 0 < point < len(self._archive) and self.known.point <= point:
            self._results = self._entry(point)[0]
            self.known = Position(point + 1, epoch=-2)  # Before anything at the next point.

    def _fetch_entry(self, address: str, point: int) -> None:
        entry = self._presence.fetch(address, point, self._job.settings.peer_timeout)
        if entry is not None:
            self._archive.add(entry)

    def _entry(self, point: int) -> Any:
        if not (entry := self._archive.read(point)):
            raise ConfigError(
                f"{self._job.name} cannot catch up with the job: the results of the script's kps "
                "calls outside fit have outgrown the other workers' disks, and are gone.\n  The "
                "job goes on without it. To take workers back, point TMPDIR at more free space."
            )
        return entry

    def _stand_in(self, founders: dict[str, list[int] | None], has_gpus: bool) -> None:
        """Shows a newcomer the job as it began, until it is let in. It is never rank 0."""
        job, names = self._job, list(founders)
        own = names.index(job.name) if job.name in founders else len(names)
        job.has_gpus = has_gpus
        job.size, job.first_size = max(len(names), own + 1, 2), len(names)
        job.rank = own or job.size - 1
        job.local_rank, job.local_size = founders.get(job.name) or (job.local_rank, job.local_size)

    def _recover(self, cause: str, tries: int, regrouped: bool = False) -> None:
        job, began = self._job, time.monotonic()
        before = job.generation.workers if job.generation and not regrouped else None
        first_cause = cause
        try:
            while True:
                if tries >= _MOST_TRIES:
                    raise PeerLostError(f"{cause}\n  {tries} attempts to regroup ended so.")
                if not regrouped:
                    job.regroup(cause)
                try:
                    if self._reunite():
                        break
                except PeerLostError as error:
                    cause, tries, regrouped = str(error), tries + 1, False
                else:
                    raise PeerLostError("Every worker that held the job's state is lost.")
        except KpsError as error:
            self.fatal = error
            raise error from None
        if job.termination.requested and job.generation and job.generation.workers == before:
            return  # They have regrouped only to stop at one step.
        if job.rank == 0 and job.generation and before is not None:
            lost = [name_in(key) for key in before if key not in job.generation.workers]
            new = [name_in(key) for key in job.generation.workers if key not in before]
            ended = self._presence.watch(lambda membership: membership.status, 0).ended
            # A silent link's first report may blame either end.
            whys = [r.why for r in ended if r.why and r.key not in self._dismissed]
            self._dismissed = {record.key for record in ended if record.why}
            logger.warning(
                "%s The job goes on with %d worker(s) after %.1f s%s%s.",
                " ".join(whys) or _headline(first_cause),
                job.size,
                time.monotonic() - began,
                f", without {', '.join(lost)}" if lost else "",
                f", now with {', '.join(new)}" if new else "",
            )

    def _reunite(self) -> bool:
        job = self._job
        fit = self._fit.report() if self._fit else None
        steps, tables = job.counters().steps, rehoming.known_here()
        numbers = self._since, len(self._archive), steps
        own = _Standing(self._at, self.known, *numbers, fit, tables, self._groups.counts)
        parts = self._gather("regrouping", own)
        loaded = {part: encoding.loads(part) for part in set(parts.values())}  # Most are alike.
        reports: dict[int, _Standing] = {rank: loaded[part] for rank, part in parts.items()}
        holders = [rank for rank, report in reports.items() if report.since]
        if not holders:
            return False
        # The next gather keeps the other workers from the tables meanwhile.
        if job.rank == 0 and (tables := [t for report in reports.values() for t in report.tables]):
            with job.explaining(KpsError):
                rehoming.rehome(job, tables)
        leader = max(holders, key=lambda rank: (reports[rank].known, -rank))
        known, fewest = reports[leader].known, min(r.entries for r in reports.values())
        parcel = (self._archive.since(fewest), self._results) if job.rank == leader else ([], {})
        of_groups = self._groups.parcel(job.rank, {r: each.groups for r, each in reports.items()})
        parcels = self._gather("catching up", (parcel, of_groups))
        loaded = {part: encoding.loads(part) for part in set(parcels.values())}
        entries, results = loaded[parcels[leader]][0]
        for _, of_groups in loaded.values():
            self._groups.take(of_groups)
        fits = {rank: report.fit for rank, report in reports.items()}
        are_in_fit = all(r.fit and r.at.point == self._at.point for r in reports.values())
        if self._fit and are_in_fit:
            self._fit.reconcile(fits, leader, self._at <= known)

        for entry in entries[len(self._archive) - fewest :]:
            self._archive.add(entry)
        job.count_steps_from(max(report.steps for report in reports.values()))
        self._results |= results
        self.known = max(self.known, known)
        assert job.generation
        self._since = self._since or job.generation.number
        self.junior = self._since > (reports[0].since or job.generation.number)
        self._resumed, self._presence.has_state = False, True
        if self._fit and are_in_fit:
            self._fit.regrouped()
        return True

    def _gather(self, title: str, value: object) -> dict[int, bytes]:
        data = np.frombuffer(encoding.dumps(value), "uint8")
        with self._job.explaining(KpsError):
            parts = ArrayExchange(self._job.engine, Op.GATHER, [data], title=title).result()
        return {rank: part.tobytes() for rank, part in parts.items()}


def _headline(message: str) -> str:
    """Returns its first line, but for what Keras has wrapped around an error from a layer."""
    lines = re.sub(r"\x1b\[\d+m", "", message).splitlines()
    return next((line for line in lines if line and "Exception encountered" not in line), message)
