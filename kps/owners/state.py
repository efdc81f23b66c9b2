"""What a front end provides, so that sharded state can be moved, saved and undone."""

import abc
import collections
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kps.engine.arrays import Array
from kps.errors import ConfigError
from kps.owners import memory
from kps.owners.division import Division, Item, Range
from kps.runtime import encoding, session
from kps.runtime.job import Job

_OTHER_JOB = (
    "This optimizer's state was divided among the workers of a job that has ended, and this "
    "process has only its own part.\n  Save the optimizer before kps.shutdown(). To go on without "
    "its state, make a new one."
)


@encoding.message
class Slot(NamedTuple):
    """One array of the whole state, such as the momentum of one tensor.

    One that has its tensor's shape is divided as that is. Any other lies whole with every worker
    that holds some of the tensor.
    """

    name: str
    tensor: int
    shape: tuple[int, ...]
    dtype: str
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def bytes_held(self, division: Division, rank: int | None) -> list[Range]:
        held = division.held_by(rank, self.tensor)
        if self.shape != division.items[self.tensor].shape:
            return [(0, self.nbytes)] if held else []
        return [(start * self.itemsize, stop * self.itemsize) for start, stop in held]

    def bytes_owned(self, division: Division) -> list[Range]:
        """Those that this worker answers for, so that all workers' together are the slot."""
        spans = division.spans[self.tensor]
        if self.shape != division.items[self.tensor].shape:
            return [(0, self.nbytes)] if spans and spans[0].owner == division.rank else []
        own = (span for span in spans if span.owner == division.rank)
        return [(span.start * self.itemsize, span.stop * self.itemsize) for span in own]

    def own_shape(self, division: Division) -> tuple[int, ...]:
        """That of the array in which this worker keeps its values. A cut one is flat."""
        is_cut = division.is_cut(self.tensor) and self.shape == division.items[self.tensor].shape
        count = division.count(self.tensor)
        return self.shape if count and not is_cut else (count,)


# Gives those bytes of a slot, one range after the other.
Source = Callable[[Slot, Sequence[Range]], Array]
Runs = list[tuple[int, Array]]  # Bytes of a slot, each run with the place where it begins.


class Shards(abc.ABC):
    """This worker's part of one optimizer's state.

    Attributes:
        key: Tells the other workers which optimizer is meant.
        origin: Equal on workers that have loaded the same state, or none.
        is_lost: Whether some part has lost all its holders, until a checkpoint is loaded.
        spares: What it held under earlier divisions, while others may still need that.
    """

    division: Division

    def __init__(self) -> None:
        self.key = self.origin = ""
        self.is_lost = False
        self.spares: list[tuple[Division, dict[Slot, Runs]]] = []
        self._before_step: Any = None
        self._job: weakref.ref[Job] | None = None

    @abc.abstractmethod
    def slots(self) -> list[Slot]:
        """Returns at least those of which this worker holds something."""

    @abc.abstractmethod
    def read(self, slot: Slot) -> Array:
        """Returns this worker's bytes of it, which `take` leaves alone."""

    @abc.abstractmethod
    def take(self, slots: Sequence[Slot], source: Source) -> None:
        """Replaces the state by what `division` gives this worker.

        Any other slot gets its first value.
        """

    @abc.abstractmethod
    def copy(self) -> Callable[[], None]:
        """Returns what puts the present state back."""

    @property
    def is_fresh(self) -> bool:
        """Whether the state still has its first values, and any worker can make those."""
        return False

    @property
    def is_divided(self) -> bool:
        return self._job is not None

    def divide(self, items: Sequence[Item]) -> None:
        """Chooses this worker's part among the present workers. It moves nothing."""
        job = session.current()
        if not self.is_divided:
            self._job, self.key = weakref.ref(job), registry().add(self, items)
        self.division = division_of(items)

    def require_job(self) -> Job:
        job = session.current_if_any()
        if not job or not self._job or self._job() is not job:
            raise ConfigError(_OTHER_JOB)
        return job

    def forget(self) -> None:
        """Drops a part that the job's training has outdated."""
        if self.is_divided:
            self.division, self.spares = Division(self.division.items, [0], None), []
            self.take([], lambda *_: np.empty(0, "uint8"))

    def load(self, slots: Sequence[Slot], source: Source, origin: str) -> None:
        self.take(slots, source)
        self.origin, self.is_lost, self.spares = origin, False, []

    def runs(self, slot: Slot) -> Runs:
        ranges = slot.bytes_held(self.division, self.division.rank)
        data, at, found = self.read(slot) if ranges else np.empty(0, "uint8"), 0, []
        for start, stop in ranges:
            found.append((start, data[at : (at := at + stop - start)]))
        return found

    def begin_step(self) -> None:
        """Keeps a copy, since a step that loses a worker may have updated only some parts."""
        self._before_step = None  # Two copies would be one too many.
        memory.give_back(self.division)
        self._before_step = self.copy()

    def end_step(self, commits: bool = True) -> None:
        restore, self._before_step = self._before_step, None
        if restore and not commits:
            restore()


class Registry:
    """The sharded optimizers of one job.

    A worker whose script has dropped one must still answer for it while rank 0 saves. So those
    that have been used last are kept alive, until the next one is made.
    """

    def __init__(self) -> None:
        self._all: weakref.WeakSet[Shards] = weakref.WeakSet()
        self._counts: collections.Counter[str] = collections.Counter()
        self.in_use: set[Shards] = set()

    def add(self, shards: Shards, items: Sequence[Item]) -> str:
        self._all.add(shards)
        self.in_use.clear()
        form = encoding.digest([item.shape for item in items])
        self._counts[form] += 1
        return f"{form} {self._counts[form]}"

    def find(self, key: str) -> Shards | None:
        return next((each for each in self._all if each.key == key), None)


_registries: weakref.WeakKeyDictionary[Job, Registry] = weakref.WeakKeyDictionary()


def registry() -> Registry:
    return _registries.setdefault(session.current(), Registry())


def present_members() -> str:
    """Empty on a newcomer that has not been let in."""
    generation = session.current().generation
    return encoding.digest(generation.workers)[:8] if generation else ""


def division_of(items: Sequence[Item]) -> Division:
    job = session.current()
    if not job.generation:
        return Division(items, [0], None)
    hosts = [peer.host for peer in job.plan.peers[: job.size]]
    return Division(items, hosts, job.rank, bool(job.presence), present_members())


def bytes_of(array: Any) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view("uint8")


def cut_from(whole: Array, ranges: Sequence[Range]) -> Array:
    """Returns a copy of those bytes of an array."""
    data = bytes_of(whole)
    return np.concatenate([data[:0], *(data[start:stop] for start, stop in ranges)])


def in_groups(slots: Sequence[Slot], most: int = 32 << 20) -> Iterator[list[Slot]]:
    """Yields runs of slots that are small enough to be whole on one worker for a moment."""
    group: list[Slot] = []
    for slot in slots:
        if group and sum(each.nbytes for each in group) + slot.nbytes > most:
            yield group
            group = []
        group.append(slot)
    if group:
        yield group
