"""How far each logical shard has got in an epoch, where the workers go at their own pace."""

from collections.abc import Iterable, Sequence

import numpy as np

from kps.collectives import objects
from kps.collectives.backend import for_arrays
from kps.collectives.request import Request
from kps.engine.library import Op
from kps.replica.mode import Mode
from kps.runtime import session

_FINISHED = 2**31
_STREAM = 2**62  # Those of variables count from 1.


class Progress:
    """Counts a batch as used only while the weights that the job would go on with have its update.

    Attributes:
        done: By shard. Those of this worker's shards are exact, and the others may be behind.
        saved: The counts for a checkpoint, if it is made now.
    """

    def __init__(self) -> None:
        self._mode = Mode()
        self.go_to(-1, [])

    def go_to(self, epoch: int, done: Sequence[int]) -> None:
        self.epoch, self.done, self.saved = epoch, list(done), list(done)
        self._first, self._sure, self._pulled = list(done), list(done), list(done)
        self._tally, self._skipped = np.zeros((2, len(done)))

    def begin(self, epoch: int, first: list[int], mode: Mode) -> None:
        """Sets the counts to `first`, unless that epoch has them already."""
        if epoch != self.epoch:
            self.go_to(epoch, first)
        self._mode = mode
        mode.carry(self.done)

    def skip(self, shard: int) -> None:
        """Passes over a batch of which that shard has no row."""
        self.done[shard] += 1
        self._skipped[shard] += 1

    def count(self, shard: int) -> None:
        """Called after a step on a batch of that shard."""
        mode = self._mode
        self.done[shard] += 1
        mode.carry(self.done)
        if mode.has_own_pace:
            self.saved = _greatest([self._first, mode.carried()])
        elif mode.servers_hold_weights and session.current().replay:
            self._sure = _greatest([self.done, self._sure])
            session.current().check()  # A step that met a loss has pulled nothing.
            # What was counted before this step pulled its weights is surely in them.
            self._sure = _greatest([self._sure, self._pulled])
            gain, self._skipped = self._skipped, np.zeros(len(self.done))
            gain[shard] += 1
            tensors = [self._tally + gain, gain]
            request = Request(Op.UPDATE, tensors, "counting batches", "", -1, stream=_STREAM)
            self._tally = for_arrays().run([request]).tensors[0][0]
            # The servers add a part of each change, which this worker's own count tells.
            gains = self._tally * (self.done[shard] - self._first[shard]) / self._tally[shard]
            self._pulled = (self._first + gains + 1e-6).astype(int).tolist()

    def collect(self, held: Iterable[int], is_mid_epoch: bool) -> None:
        """Sets `saved`, while no worker makes a step. One that is absent has no batch left."""
        reports = objects.survey("the progress of each shard", [(i, self.done[i]) for i in held])
        found = {shard: count for theirs in reports.values() for shard, count in theirs}
        self.saved = [found.get(shard, _FINISHED) for shard in range(len(self.done))]
        if is_mid_epoch:
            self._mode.catch_up()
        self._sure = self.saved

    def report(self) -> list[int]:
        """Returns the epoch, and then the counts of what this worker's state holds."""
        if self._mode.servers_hold_weights:
            return [self.epoch, *self._sure]
        return [self.epoch, *_greatest([self.done, self._mode.carried()])]

    def regroup(self, reports: dict[int, list[int]], leader: int, mode: Mode) -> None:
        """In asynchronous mode all take the leader's weights. Otherwise they keep their steps."""
        epoch, *done = reports[leader]
        level = [theirs[1:] for theirs in reports.values() if theirs[0] == epoch]
        self.go_to(epoch, done if mode.servers_hold_weights else _greatest([done, *level]))
        mode.carry(self.done)


def _greatest(counts: list[list[int]]) -> list[int]:
    """Returns the greatest count of each shard, from the lists that are as long as the first."""
    alike = (each for each in counts if len(each) == len(counts[0]))
    return [max(each) for each in zip(*alike, strict=True)]
