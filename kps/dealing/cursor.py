"""Reads one logical shard's batches by their numbers."""

import collections
from collections.abc import Callable, Iterator

from kps.dealing.walk import Batch, Source, Walk


class Cursor:
    """Keeps the latest batch, since a step may be made again.

    It goes back to an earlier one by reading the shard anew, unless that would give other batches.
    """

    def __init__(self, source: Source, walk_of: Callable[[Source], Walk]) -> None:
        self.source, self._walk_of = source, walk_of
        self._begin()

    def _begin(self) -> None:
        self.walk = self._walk_of(self.source)
        self._batches: Iterator[Batch] = iter(())
        self._epoch, self._next = -1, 0
        self._latest: Batch | None = None

    def at(self, epoch: int, number: int) -> Batch | None:
        """Returns None if the epoch has fewer batches."""
        if (epoch, number + 1) < (self._epoch, self._next) and not self.source.has_memory:
            self._begin()
        if epoch > self._epoch:
            if not self.walk.restarts:  # The pass may go on into the next epoch.
                collections.deque(self._batches, 0)
            self._batches = self.walk.epoch(epoch, number)
            self._epoch, self._next, self._latest = epoch, number, None
        while self._next <= number or not self._latest:
            if not (batch := next(self._batches, None)):
                return None
            self._latest, self._next = batch, self._next + 1
        return self._latest
