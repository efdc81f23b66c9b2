"""Which batches make up an epoch. That depends on the seed and the epoch, and on no worker."""

import collections
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kps.dealing import chance

ENDLESS = sys.maxsize


class Batch(NamedTuple):
    """One batch of the whole job.

    Attributes:
        take: Loads the rows from a start to a stop.
        evidence: Arrays that are equal on workers that agree about this batch, if they may not.
    """

    rows: int
    take: Callable[[int, int], Any]
    evidence: Any = ()


class Source:
    """Data that yields the same batches on every worker.

    Attributes:
        length: The number of batches in a pass, `ENDLESS`, or None if it is not known.
        is_indexed: Whether a pass can begin at any batch.
        must_be_read: Whether later passes depend on how much of this one was read.
        has_memory: Whether a pass may depend on those before it, besides on its seed.
    """

    length: int | None = None
    is_indexed = must_be_read = False
    has_memory = True

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        """Begins a pass. `start` is 0 unless the data is indexed."""
        raise NotImplementedError

    def first(self, seed: int) -> Batch | None:
        """Returns a batch of indexed data, and leaves the data's own state alone."""
        raise NotImplementedError

    def begin_epoch(self) -> None:
        pass

    def end_epoch(self) -> None:
        pass


class Walk:
    """Goes through the data as Keras does, where a pass may last for several epochs.

    A worker that has missed epochs goes through them here too, since data may keep state from pass
    to pass. It reads only what it must.

    Args:
        steps: The most batches in an epoch.
        restarts: Whether each epoch begins a new pass, as each validation does.
    """

    def __init__(
        self, source: Source, seed: int, epoch: int, steps: int | None, restarts: bool
    ) -> None:
        self.seed, self._source, self._steps, self.restarts = seed, source, steps, restarts
        self._next_epoch, self._is_new = epoch, True
        self._pass, self._offset = epoch, 0  # A pass has the number of the epoch that began it.
        self._batches: Iterator[Batch] | None = None
        self._read = 0  # Of `_batches`.

    def peek(self) -> Batch | None:
        """Returns a batch before the first epoch, which still has all of its own."""
        if self._source.is_indexed:
            return self._source.first(self.seed)
        batches = self._source.open(chance.derived(self.seed, self._pass), 0)
        first = next(batches, None)
        self._batches = itertools.chain([first] if first else [], batches)
        return first

    def epoch(self, number: int, done: int | None) -> Iterator[Batch]:
        """Yields the epoch's batches but the first `done`. None stands for all of them."""
        self.catch_up(number)
        yield from self._epoch(ENDLESS if done is None else done)

    def catch_up(self, epoch: int) -> None:
        """Goes through the epochs before this one that have not been begun."""
        while self._next_epoch < epoch:
            collections.deque(self._epoch(ENDLESS), 0)

    def _epoch(self, done: int) -> Iterator[Batch]:
        source, number = self._source, self._next_epoch
        self._next_epoch += 1
        if self.restarts and not self._is_new:
            self._pass, self._offset, self._batches = number, 0, None
        with chance.seeded(self.seed, number, "begin"):
            if self._is_new or self.restarts:  # Keras rewinds the data in this way.
                source.end_epoch()
            source.begin_epoch()
        self._is_new = False
        stop = min(self._offset + (self._steps or ENDLESS), source.length or ENDLESS)
        self._offset = min(self._offset + done, stop)
        # Only reading can tell whether a pass of unknown length has ended within this epoch.
        must_read = source.must_be_read or (source.length is None and stop < ENDLESS)
        is_over = self._offset == ENDLESS and not must_read
        if self._offset < stop or source.must_be_read or (must_read and not self.restarts):
            is_over = not self._seek()
        while self._offset < stop and not is_over:
            assert self._batches
            if batch := next(self._batches, None):
                self._offset = self._read = self._offset + 1
                yield batch
            is_over = not batch
        if is_over or self._offset == source.length or self.restarts:
            self._end_pass(number + 1)
        with chance.seeded(self.seed, number, "end"):
            source.end_epoch()

    def _seek(self) -> bool:
        """Brings the open pass to the offset, and returns whether it lasts that long."""
        seed = chance.derived(self.seed, self._pass)
        if self._source.is_indexed and not (self._batches and self._read == self._offset):
            self._batches, self._read = self._source.open(seed, self._offset), self._offset
        elif not self._batches:
            self._batches, self._read = self._source.open(seed, 0), 0
        self._read += sum(1 for _ in itertools.islice(self._batches, self._offset - self._read))
        return self._read == self._offset

    def _end_pass(self, next_pass: int) -> None:
        source, seed = self._source, chance.derived(self.seed, self._pass)
        if not self._batches and source.has_memory:  # Beginning a pass moves a shuffle on.
            next(source.open(seed, self._offset if source.is_indexed else 0), None)
        elif self._batches and self._read == source.length:
            next(self._batches, None)  # A cache is kept only if its end has been read.
        self._pass, self._offset, self._batches = next_pass, 0, None
