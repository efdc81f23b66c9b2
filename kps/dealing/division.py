"""The logical shards of a script that calls `kps.shard`, and which worker holds which.

A `fit` keeps the shards that it began with, whoever is there to train on them. So a step has the
same rows on any number of workers.
"""

from typing import NamedTuple

from kps.runtime import encoding

_MOST_SHARERS = 8  # Each of them reads all of a stream.


@encoding.message
class Division(NamedTuple):
    """What decides the batches of every shard.

    Attributes:
        batch: The rows of one shard's batch, or 0 until a batch has been seen.
        steps: The most batches in an epoch, or 0.
    """

    shards: int
    batch: int
    steps: int
    seed: int

    @property
    def rows(self) -> int:
        """The size of the joined batch."""
        return self.shards * self.batch

    def following(self, earlier: "Division") -> "Division | None":
        """Returns the earlier shards, unless the script has asked for batches of another size.

        A script may have worked out its batch size or its steps from the number of workers.
        """
        has_changed, steps = self.shards != earlier.shards, self.steps
        is_joined_alike = abs(self.rows - earlier.rows) < max(self.shards, earlier.shards)
        if self.batch != earlier.batch and not (has_changed and is_joined_alike):
            return None
        apart = abs(steps * self.rows - earlier.steps * earlier.rows)
        if has_changed and steps and earlier.steps and apart < max(self.rows, earlier.rows):
            steps = earlier.steps
        return earlier._replace(steps=steps)


class Portion(NamedTuple):
    """One of so many parts of each batch of a shard."""

    shard: int
    part: int = 0
    parts: int = 1

    def of(self, rows: int) -> tuple[int, int]:
        """Returns its first row, and the one after its last. The first part is never empty."""
        start, stop = (-(-rows * each // self.parts) for each in (self.part, self.part + 1))
        return start, stop


def portions(rank: int, workers: int, division: Division, cuts_batches: bool) -> list[Portion]:
    """Gives every worker as many whole shards, and shares out the batches of those left over."""
    each, left = divmod(division.shards, workers)
    whole = [Portion(rank + i * workers) for i in range(each)]
    if not left:
        return whole
    part, spare = divmod(rank, left)
    most = min(_MOST_SHARERS, max(division.batch, 1)) if cuts_batches else 1
    parts = min(len(range(spare, workers, left)), most)
    return [*whole, Portion(each * workers + spare, part, parts)] if part < parts else whole
