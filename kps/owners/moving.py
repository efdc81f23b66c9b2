"""Moves bytes of sharded state from the workers that hold them straight to those that need them."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from kps.engine.arrays import Array, ArrayExchange
from kps.engine.library import OWNERS, Op
from kps.errors import KpsError, MismatchError
from kps.owners import memory
from kps.owners.division import Item, Range
from kps.owners.state import Runs, Shards, Slot, division_of, present_members, registry
from kps.runtime import encoding, session

T = TypeVar("T")
Ranges = dict[int, dict[Slot, list[Range]]]  # By rank.
_MOST_MOVE_BYTES, _MOST_BATCH_BYTES = 4 << 20, 32 << 20
_LOADED_APART = (
    "With shard_state each worker loads its own part of the optimizer's state, but rank %d has "
    "loaded another state than rank %d, or only one of them has.\n  Load the same file on every "
    "worker."
)


class StateLostError(KpsError):
    """Some part of the optimizer's state has lost every worker that held it.

    Attributes:
        is_final: Whether the job has looked for a checkpoint since, and found none.
    """

    cause = "Both owners of a part of the optimizer's state are lost."

    def __init__(self, is_final: bool = False) -> None:
        advice = (
            "Start the job again. It resumes from its latest checkpoint, if it has written any."
        )
        super().__init__(f"{self.cause} Training cannot go on from here.\n  {advice}")
        self.is_final = is_final


class _Move(NamedTuple):
    slot: Slot
    start: int
    stop: int
    source: int
    target: int
    place: int  # Among the target's bytes of the slot.


@encoding.message
class _Standing(NamedTuple):
    key: str
    origin: str
    members: str  # Those of its division.
    is_fresh: bool
    is_lost: bool
    has_spares: bool
    items: list[Item]


def survey(title: str, report: T) -> dict[int, T]:
    """As `kps.collectives.objects.survey`, but among all workers, and with no position."""
    data = np.frombuffer(encoding.dumps(report), "uint8")
    with session.current().explaining(KpsError):
        parts = (started := _start(Op.GATHER, [data], title)).result()
    _require_done(started)
    return {rank: encoding.loads(part.tobytes()) for rank, part in parts.items()}


def spread(shards: Shards) -> None:
    """Gives every present worker its part, after any change of the workers. All of them call it.

    Raises:
        StateLostError: On all workers alike. They then have parts with first values.
    """
    job, division = shards.require_job(), shards.division
    flags = shards.is_fresh, shards.is_lost, bool(shards.spares)
    own = _Standing(shards.key, shards.origin, division.members, *flags, division.items)
    reports = survey("the comparison of owners", own)
    holders = {rank: theirs for rank, theirs in reports.items() if theirs.members} or reports
    lowest, first = next(iter(holders.items()))
    for rank, theirs in holders.items():
        if theirs.origin != first.origin:
            raise job.fail(MismatchError(_LOADED_APART % (rank, lowest)))
    if [item.shape for item in first.items] != [item.shape for item in division.items]:
        problem = (
            f"The optimizer of rank {job.rank} has other variables than that of rank {lowest}."
        )
        raise job.fail(MismatchError(f"{problem}\n  Every worker must build the same model."))
    shards.key, shards.origin = first.key, first.origin
    shards.is_lost = any(theirs.is_lost for theirs in holders.values())
    registry().in_use.add(shards)
    stay = (each.members == present_members() and not each.has_spares for each in reports.values())
    if not all(stay):
        _divide_anew(shards, first.items, all(theirs.is_fresh for theirs in holders.values()))
    if shards.is_lost:
        raise StateLostError


def _divide_anew(shards: Shards, items: list[Item], is_fresh: bool) -> None:
    """Nobody drops its old part before all have their new ones, since more workers may be lost."""
    division, found = division_of(items), {}
    memory.give_back(division)
    try:
        if not (is_fresh or shards.is_lost):
            slots = slots_in(held := holdings(shards))
            wanted = {rank: {s: s.bytes_held(division, rank) for s in slots} for rank in held}
            found = fetched(shards, held, wanted)
    except StateLostError:
        shards.is_lost = True
    shards.spares.append((shards.division, {slot: shards.runs(slot) for slot in shards.slots()}))
    shards.division = division
    shards.take(list(found), lambda slot, _: found.pop(slot))
    survey("the end of moving the optimizer's state", None)
    shards.spares = []


def holdings(shards: Shards) -> Ranges:
    """Returns which bytes each worker holds. All of them call it."""
    division = shards.division
    own = {slot: slot.bytes_held(division, division.rank) for slot in shards.slots()}
    for _, spare in shards.spares:
        for slot, runs in spare.items():
            own[slot] = own.get(slot, []) + [(start, start + len(data)) for start, data in runs]
    # A slot that is made on first use would leave no trace, if all that held it were lost.
    divisions = [division, *(earlier for earlier, _ in shards.spares)]
    values = [[r for each in divisions for r in each.held(i)] for i in range(len(division.items))]
    reports = survey("the search for the optimizer's state", (list(own.items()), values))
    for item, *ranges in zip(
        division.items, *(theirs for _, theirs in reports.values()), strict=True
    ):
        end = 0
        for start, stop in sorted(itertools.chain(*ranges)):
            end = max(end, stop) if start <= end else end
        if end < item.size:
            raise StateLostError
    return {rank: dict(theirs) for rank, (theirs, _) in reports.items()}


def slots_in(held: Ranges) -> list[Slot]:
    return list(dict.fromkeys(slot for theirs in held.values() for slot in theirs))


def fetched(shards: Shards, held: Ranges, wanted: Ranges) -> dict[Slot, Array]:
    """Returns the bytes that this worker wants. All call it with the same arguments."""
    job, moves = session.current(), list(_moves(held, wanted))
    found = {
        slot: np.empty(sum(stop - start for start, stop in ranges), "uint8")
        for slot, ranges in wanted.get(job.rank, {}).items()
    }

    known = set(shards.slots())

    @functools.lru_cache(1)  # Reading may be a copy from a GPU.
    def runs(slot: Slot) -> Runs:
        own = shards.runs(slot) if slot in known else []
        return own + [run for _, spare in shards.spares for run in spare.get(slot, ())]

    def read(move: _Move) -> Array:
        return next(
            data[move.start - start : move.stop - start]
            for start, data in runs(move.slot)
            if start <= move.start and move.stop <= start + len(data)
        )

    def write(move: _Move, data: Array) -> None:
        found[move.slot][move.place : move.place + len(data)] = data

    for move in moves:
        if move.source == move.target == job.rank:
            write(move, read(move))
    for batch in _batches([move for move in moves if move.source != move.target]):
        sent = {i: read(move) for i, move in enumerate(batch) if move.source == job.rank}
        order = sorted(sent, key=lambda i: batch[i].target)
        splits = np.zeros(job.size, "int32")
        for i in order:
            splits[batch[i].target] += len(sent[i])
        data = np.concatenate([np.empty(0, "uint8"), *(sent[i] for i in order)])
        with job.explaining(KpsError):
            started = _start(Op.ALLTOALLV, [splits, data], "moving the optimizer's state")
            data = started.joined()[0]
        _require_done(started)
        for move in sorted((m for m in batch if m.target == job.rank), key=lambda m: m.source):
            write(move, data[: move.stop - move.start])
            data = data[move.stop - move.start :]
    return found


def _moves(held: Ranges, wanted: Ranges) -> Iterator[_Move]:
    """Each target takes what it can from itself, and the rest from whoever has sent least."""
    sent: collections.Counter[int] = collections.Counter()
    for slot in slots_in(wanted):
        offers = [(rank, *each) for rank, theirs in held.items() for each in theirs.get(slot, ())]
        for target, theirs in wanted.items():
            place = 0
            for at, stop in theirs.get(slot, ()):
                while at < stop:
                    near = [(rank, end) for rank, start, end in offers if start <= at < end]
                    if not near:
                        raise StateLostError
                    source, end = min(near, key=lambda x: (x[0] != target, sent[x[0]]))
                    end = min(end, stop, at + _MOST_MOVE_BYTES)
                    yield _Move(slot, at, end, source, target, place)
                    sent[source] += (end - at) * (source != target)
                    place, at = place + end - at, end


def _batches(moves: Sequence[_Move]) -> Iterator[list[_Move]]:
    """Bounds what each worker sends and receives at once."""
    batch: list[_Move] = []
    loads: collections.Counter[int] = collections.Counter()
    for move in moves:
        if max(loads[move.source], loads[move.target]) >= _MOST_BATCH_BYTES:
            yield batch
            batch, loads = [], collections.Counter()
        batch.append(move)
        loads.update(dict.fromkeys((move.source, move.target), move.stop - move.start))
    if batch:
        yield batch


def _start(op: Op, arrays: list[Array], title: str) -> ArrayExchange:
    return ArrayExchange(session.current().engine, op, arrays, title=title, name=OWNERS)


def _require_done(exchange: ArrayExchange) -> None:
    if exchange.was_cancelled:
        session.current().check()
        raise KpsError("A worker has stopped training while the optimizer's state was on its way.")
