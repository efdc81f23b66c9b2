"""The logical shards of one `fit` or `evaluate`, and those of them that this worker holds."""

from typing import Any, NamedTuple

import numpy as np

from kps.collectives import objects
from kps.dealing import chance
from kps.dealing.cursor import Cursor
from kps.dealing.division import Division, Portion, portions
from kps.dealing.walk import Batch, Source, Walk
from kps.errors import ConfigError
from kps.frontends import arrays, shards
from kps.frontends.keras.dealt import sources
from kps.frontends.keras.logical.inputs import Inputs
from kps.log import logger
from kps.runtime import encoding, session

_OWN = (
    "Each worker has %s of its own (%s), which would be lost with it, but "
    "KPS_MIN_WORKERS=%d lets the job go on without one of its %d workers.\n  Pass what kps.shard "
    "returns straight to Keras, or use kps.distribute(). Or set KPS_MIN_WORKERS=%d, and the job "
    "waits for a lost worker to return."
)
RAGGED = (
    "A worker that stands in for another must join their batches, but these differ in shape.\n  "
    "Pad all batches to one length, or use kps.distribute(). Or keep all %d workers: set "
    "KPS_MIN_WORKERS to that number, if you set it."
)
_NOT_ITS_DATA = (
    "%s has data of its own, but not that with which it began this fit.\n  A restarted worker has "
    "another rank, and draws other random numbers. Divide the data with kps.shard."
)
_OTHER_DATA = (
    "The checkpoint is from the middle of an epoch %s, so going on would miss some examples and "
    "repeat others.\n  Finish that epoch with the same data and batches, and give any "
    "random split a seed. Or load "
    "the checkpoint's model.weights.h5 with model.load_weights, pass initial_epoch to fit, and use "
    "another backup_dir."
)
_SCALED = (
    "The checkpoint is from the middle of an epoch on %d workers, whose joined batch kps would "
    "keep. But the script now has another schedule of the learning rate, or another count in take "
    "or skip.\n  Put %d in place of kps.size() there, or resume on that many workers."
)
_ANEW = (
    "The checkpoint is of %d workers, but the script's batches or learning rate do not fit those. "
    "From here on, a step joins the batches of %d."
)
_RESIZED = (
    "The script has read that there are now %d workers, so kps joins that many batches in a step, "
    "and no longer %d. To keep the joined batch as it was, read kps.size() only at the top."
)
_ORDER_UNKNOWN = "%s, so the rest of this epoch may miss some examples and repeat others."


@encoding.message
class _Offer(NamedTuple):
    name: str
    asked: Division
    cut: str  # Is equal on workers that can make each other's shards. Empty if this one cannot.


@encoding.message
class _Sight(NamedTuple):
    """What a worker has seen of its data. Only data of its own has `looks`."""

    name: str
    batches: int | None
    rows: int
    shapes: str
    looks: list[str]


class Holding:
    """Every worker makes one at the same point, where they agree on the shards.

    Args:
        epoch: The first, or None if each epoch is to begin a new pass, as validation does.
        salt: What the order depends on, besides the script's seed and the epoch.

    Attributes:
        is_cut: Whether any worker can make any shard. Otherwise each has only its own.
        cuts_batches: Whether workers may share a shard, by taking some rows of each batch.
        first: A batch of this worker's, if it has any.
        is_complete: Whether every worker has such a batch.
    """

    def __init__(
        self, inputs: Inputs, steps: int, per_call: int, epoch: int | None, salt: int
    ) -> None:
        self._job = job = session.current()
        self._given, self._per_call, self._epoch = inputs, per_call, epoch
        self._cursors: dict[int, Cursor] = {}
        self._held: dict[int, Portion] = {}
        self._followed: object = None
        self.cuts_batches = True
        # NumPy's state follows from the script's seed, and reading it draws nothing.
        seed = chance.derived(inputs.seed or encoding.digest(np.random.get_state()), salt)
        asked = Division(inputs.workers, inputs.batch, steps, seed)
        own = _Offer(job.name, asked, str(inputs.fixed) if inputs.origin else "")
        offers = objects.survey("the division of the data", own)
        self.is_cut = all(own.cut and theirs.cut == own.cut for theirs in offers.values())
        self._owners = sorted(theirs.name for theirs in offers.values())
        self.division = offers[0].asked
        if not self.is_cut:
            self.division = self.division._replace(shards=len(offers), batch=0, steps=steps)
        self._look()
        if self.is_cut and job.rank == 0 and self.division.shards != (job.first_size or 1):
            session.warn_once(_RESIZED % (self.division.shards, job.first_size))

    @property
    def has_moved(self) -> bool:
        """Whether this worker may hold other shards than when it last asked."""
        return self._followed != self._situation()

    def held(self) -> list[Portion]:
        """Returns this worker's portions among the present workers."""
        job = self._job
        if self.has_moved:
            found = portions(job.rank, job.size, self.division, self.cuts_batches)
            if not self.is_cut:
                found = [Portion(i) for i, name in enumerate(self._owners) if name == job.name]
            self._held, self._followed = {each.shard: each for each in found}, self._situation()
            self._cursors = {i: each for i, each in self._cursors.items() if i in self._held}
        return list(self._held.values())

    def cursor(self, shard: int) -> Cursor:
        def share(rows: int) -> tuple[int, int]:
            return self._held.get(shard, Portion(shard)).of(rows)

        def walk_of(source: Source) -> Walk:
            limit = -(-division.steps // self._per_call) * self._per_call  # As in Keras.
            return Walk(
                source, self._seed_of(shard), self._epoch or 0, limit, restarts=self._epoch is None
            )

        inputs, division = self._given, self.division
        if shard not in self._cursors:
            source = inputs.shard(shard, division, share) if self.is_cut else inputs.as_given()
            self._cursors[shard] = Cursor(source, walk_of)
        return self._cursors[shard]

    def adopt(self, division: Division) -> None:
        if not self.is_cut:  # Each worker may have steps of its own.
            division = self.division._replace(seed=division.seed)
        if division != self.division:
            self.division, self._followed = division, None
            for shard, cursor in list(self._cursors.items()):
                if cursor.source.has_memory:
                    cursor.walk.seed = self._seed_of(shard)
                else:
                    del self._cursors[shard]

    def longest(self) -> int | None:
        """Returns the most batches that any shard has in an epoch, if this worker can know."""
        if self.division.steps or not self.is_cut:
            return self.division.steps if self.is_cut else None
        return self._given.shard(0, self.division, sources.all_rows).length

    def cut_for_present_workers(self) -> None:
        if self.is_cut:
            self.adopt(self._asked._replace(shards=self._job.size, seed=self.division.seed))

    def go_with(self, count: int, saved: Division | None) -> None:
        """Has validation use as many shards as training, and a checkpoint's batches if it can."""
        kept = saved and self._following(saved, joins=False)
        self.adopt((kept or self._asked)._replace(shards=count))

    def refuse_losses(self, joins: bool) -> None:
        """Ends the job if it could go on without a worker whose batches no other can take over."""
        job, least, sights = self._job, self._job.settings.min_workers, self._sights
        if not job.replay:
            return
        if self.is_cut:
            if joins and self._is_ragged and least < self.division.shards:
                raise job.fail(ConfigError(RAGGED % self.division.shards))
            return
        alike = all(shards.look_alike(sights[0].looks, each.looks) for each in sights)
        if self._epoch is None and alike:  # Any worker has all of such validation data.
            return
        what = "data" if self._epoch is not None else "data to evaluate"
        counts = ", ".join(f"{each.name}: {_batches(each)}" for each in sights)
        if least < (workers := max(len(sights), job.listed_workers)):
            raise job.fail(ConfigError(_OWN % (what, counts, least, workers, workers)))
        if job.rank == 0:
            logger.info("Each worker has %s of its own (%s), which waits for it.", what, counts)

    def order(self, rates: str) -> dict[str, Any]:
        """Returns what a checkpoint needs to go on with the same batches, as JSON."""
        origin, own = self._given.origin, [[*each[1:3], each.looks] for each in self._sights]
        return {
            "division": list(self.division),
            "looks": origin.looks if origin and self.is_cut else None,
            "own": None if self.is_cut else own,
            "is_ragged": self._is_ragged,
            "fixed": str(self._given.fixed),
            "scaled": [str(self._given.counts), rates],
        }

    def resume(self, order: dict[str, Any], is_mid_epoch: bool, joins: bool, rates: str) -> None:
        """Takes a checkpoint's `order`. One from the end of an epoch fits any data.

        Args:
            rates: Describes how the learning rate changes.
        """
        job = self._job
        if "division" not in order:
            if is_mid_epoch and order:
                raise job.fail(ConfigError(_OTHER_DATA % "under kps.distribute()"))
            if is_mid_epoch and job.rank == 0:
                logger.warning(_ORDER_UNKNOWN, "The checkpoint does not tell the data's order")
            return
        saved = Division(*order["division"])
        self._is_ragged |= order["is_ragged"]
        kept = self._following(saved, joins)
        counts, is_resized = str(self._given.counts), saved.shards != self._asked.shards
        is_scaled = is_resized and order["scaled"] != [counts, rates]
        if is_mid_epoch and is_scaled and kept:
            raise job.fail(ConfigError(_SCALED % (saved.shards, saved.shards)))
        if is_mid_epoch and (misfit := self._misfit(order, saved, kept)):
            raise job.fail(ConfigError(_OTHER_DATA % misfit))
        if is_resized and (is_scaled or not kept) and job.rank == 0:
            logger.warning(_ANEW, saved.shards, self._asked.shards)
        kept = None if is_scaled else kept
        self.adopt(kept or self._asked._replace(seed=saved.seed))

    def _misfit(self, order: dict[str, Any], saved: Division, kept: Division | None) -> str:
        origin, workers = self._given.origin, f"on {saved.shards} workers"
        if (order["own"] is None) != self.is_cut:
            return "on data that was divided in another way"
        if origin and self.is_cut:
            if not kept and self._asked.shards != saved.shards:
                return f"{workers} with batches of {saved.batch}, and this data has other batches"
            if not kept or kept.steps != saved.steps:
                return "with another batch_size or steps_per_epoch"
            if order["fixed"] != str(self._given.fixed) or order["scaled"][0] != str(
                self._given.counts
            ):
                return "with other seeds or counts in its tf.data steps, or on other cores"
            return "" if shards.look_alike(origin.looks, order["looks"]) else "on other data"
        if saved.shards != len(self._owners):
            return f"{workers} that each had data of their own, or had changed their shards"
        batches, rows, looks = order["own"][self._owners.index(self._own.name)]
        return "" if self._is_as(batches, rows, looks) else "on other data, or in other batches"

    def _is_as(self, batches: int | None, rows: int, looks: list[str]) -> bool:
        """Compares this worker's own data with what it was.

        A stream that `steps_per_epoch` cuts may be random by design, and have no place to keep.
        """
        own, may_differ = self._own, self._is_stream and bool(self.division.steps)
        is_same = (own.batches, own.rows) == (batches, rows) and shards.look_alike(own.looks, looks)
        if may_differ and not is_same:
            logger.warning(_ORDER_UNKNOWN, f"The data of {own.name} begins otherwise than it did")
        return is_same or may_differ

    def _following(self, earlier: Division, joins: bool = True) -> Division | None:
        kept = self._asked.following(earlier) if self.is_cut else None
        if not kept or (kept.batch != self._asked.batch and not self._given.batch):
            return None
        return None if joins and self._is_ragged and self._job.size < kept.shards else kept

    def _look(self) -> None:
        """Reads a batch, and tells the other workers what it is like."""
        job, self.first, self._is_stream = self._job, None, False
        own = _Sight(job.name, 0, 0, "", [])
        for shard in [each.shard for each in self.held()[:1]] + [0] * self.is_cut:
            source = (cursor := self.cursor(shard)).source
            if (first := cursor.walk.peek()) and first.rows:
                leaves = sources.leaves_of(first.take(0, 1))
                shapes = str([leaf.shape[1:] for leaf in leaves])
                looks = [] if self.is_cut else _looks_of(source, first)
                own = _Sight(job.name, source.length, first.rows, shapes, looks)
                self.first, self._is_stream = first, source.has_memory and not source.is_indexed
                break
        sights = objects.survey("the first batches", own)
        self._own, self._sights = own, sorted(sights.values(), key=lambda each: each.name)
        self.is_complete = all(each.rows for each in self._sights)
        self._is_ragged = len({each.shapes for each in self._sights if each.rows}) > 1
        if self.is_cut and not self.division.batch:
            self.division = self.division._replace(batch=sights[0].rows)
        self._asked = self.division
        # A newcomer is told what the first workers had.
        if not self.is_cut and self._epoch is not None and own not in self._sights:
            theirs = [each for each in self._sights if each.name != own.name]
            before = [each for each in self._sights if each.name == own.name]
            is_theirs = any(any(own.looks) and own.looks == each.looks for each in theirs)
            if is_theirs or not before or not self._is_as(*before[0][1:3], before[0].looks):
                raise ConfigError(_NOT_ITS_DATA % own.name)

    def _seed_of(self, shard: int) -> int:
        is_shared = self.is_cut and self._given.shares_seed
        return chance.derived(self.division.seed, -1 if is_shared else shard)

    def _situation(self) -> object:
        job = self._job
        return job.generation and job.generation.number, self.division, self.cuts_batches


def _looks_of(source: Source, first: Batch) -> list[str]:
    """Describes a batch that does not depend on the job's seed, where it can."""
    if source.is_indexed or not source.has_memory:
        first = (source.first(0) if source.is_indexed else next(source.open(0, 0))) or first
    return arrays.fingerprints(sources.leaves_of(first.take(0, first.rows)))


def _batches(sight: _Sight) -> str:
    is_known = sight.batches is not None and sight.batches < 2**62
    count = sight.batches if is_known else "an unknown number of"
    return f"{count} {'batch' if count == 1 else 'batches'} of {sight.rows}"
