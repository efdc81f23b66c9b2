"""The batches of a `fit` or `evaluate` that may lose workers, or resume on other ones.

Step k has batch k of every logical shard. A worker joins the rows that it holds of them. In local
and asynchronous mode no step is joined, so there a worker takes its shards' batches in turn.
"""

import contextlib
import itertools
import types
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kps.collectives.objects import survey
from kps.dealing.division import Division
from kps.dealing.progress import Progress
from kps.dealing.walk import ENDLESS, Batch
from kps.errors import ConfigError
from kps.frontends import shards
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native as keras_native
from kps.frontends.keras.dealt import parts, sources
from kps.frontends.keras.dealt.backends import native
from kps.frontends.keras.logical import inputs
from kps.frontends.keras.logical.calendar import BEGIN, END, REWIND, Calendar
from kps.frontends.keras.logical.holding import RAGGED, Holding
from kps.frontends.keras.logical.whole import Whole
from kps.frontends.keras.replica import replica_of
from kps.frontends.keras.step import Part
from kps.frontends.keras.tables import keys, links
from kps.log import logger
from kps.replica.interface import Call
from kps.replica.mode import Mode
from kps.runtime import encoding, session


class ShardFeed:
    """Gives the batches of `evaluate`, and is the base of `TrainingFeed`.

    Args:
        data: The arguments `x`, `y` and `sample_weight`.
        pick: Takes a side of `validation_split`, which splits each shard by itself.
        epoch: As in `Holding`, and so is `salt`.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        batch_size: int | None,
        steps: int | None,
        *,
        pick: inputs.Pick | None = None,
        epoch: int | None = None,
        salt: int = 0,
        shuffle: Any = False,
        class_weight: Any = None,
    ) -> None:
        keras_native.refuse_replicas(model)
        self._model, self.x, self._job = model, data[0], session.current()
        self._has_tables, steps = bool(links.tables_in(model)), sources.limited(steps)
        options = {"batch_size": batch_size, "steps_per_epoch": steps, "shuffle": shuffle}
        given = inputs.inputs_of(data, pick, options | {"class_weight": class_weight})
        given = Whole(given) if self._job.dealing else given
        self.holding = Holding(given, steps or 0, model.steps_per_execution, epoch, salt)
        self._calendar = Calendar(given.hooks, epoch)
        self._epoch, self._ahead, self._is_split = -1, 0, pick is not None
        self.number = 0  # Of the next evaluation.
        self.first = self._example()
        if epoch is None:
            self.holding.refuse_losses(joins=False)

    @property
    def length(self) -> int | None:
        """The number of batches of this worker's longest shard."""
        return max(self._lengths(), key=lambda length: length or ENDLESS, default=0)

    @property
    def spec(self) -> Any:
        return native.spec_of(Part(self.first, None)).batch

    @property
    def is_stale(self) -> bool:
        """Whether the workers have changed since this one began its evaluation."""
        return self.holding.is_cut and self.holding.has_moved

    def rewind(self) -> None:
        """Readies the next evaluation."""
        self._build()
        self._epoch = max(self.number, self._epoch + 1)
        self._tell(self._epoch, REWIND)

    def _build(self) -> None:
        if internals.BACKEND != "tensorflow":
            internals.symbolic_build(self._model)(data_batch=self.first)

    def example(self) -> None:
        """`first` serves a worker that has no batch."""

    def peek(self) -> Any:
        return self.first

    def compare(self, is_whole: bool = True) -> None:
        shards.compare_orders(self.x, is_whole)

    @contextlib.contextmanager
    def epoch(self) -> Iterator[Iterator[Call]]:
        self._turn_to(self._epoch)
        self.holding.held()
        yield self._calls(self._joined_batches())

    def end_epoch(self) -> None:
        self._tell(self._epoch, END)

    def catch_up(self, epochs_done: int) -> None:
        """Calls the hooks that a newcomer has missed, since the script may use its data again."""
        self._tell(epochs_done - 1, END)

    def _joined_batches(self) -> Iterator[Any]:
        held = self.holding.held()
        for number in itertools.count():
            # Once the workers have changed, the whole pass is made again.
            if self.is_stale or not (found := self._portions_at(number, held)):
                return
            yield from [_joined(found)] if _can_join(found) else found

    def _calls(self, batches: Iterator[Any]) -> Iterator[Call]:
        per_call = self._model.steps_per_execution
        replica_of(self._model).runner.find_variables_again()
        for first in itertools.count(0, per_call):
            if not (found := list(itertools.islice(batches, per_call))):
                return
            yield Call(first, first + per_call - 1, iter(found))

    def _turn_to(self, epoch: int) -> None:
        self._epoch, self._ahead = epoch, 0
        self._tell(epoch, BEGIN)

    def _tell(self, epoch: int, point: int) -> None:
        self._calendar.go_to(epoch, point, self.holding.division.seed)

    def _portions_at(self, number: int, held: Any) -> list[Any]:
        """Returns this worker's rows of each shard's batch of that number."""
        while True:
            at = (self._epoch, number + self._ahead)
            found = [(each, self.holding.cursor(each.shard).at(*at)) for each in held]
            ranges = [(batch, each.of(batch.rows)) for each, batch in found if batch]
            taken = [self._taken(batch, *rows) for batch, rows in ranges if rows[0] < rows[1]]
            if taken or not ranges:
                return taken
            self._ahead += 1  # These are too short to share, and a worker cannot sit one step out.

    def _taken(self, batch: Batch, start: int, stop: int) -> Any:
        rows = batch.take(start, stop)
        if self._has_tables:
            keys.check(self._model, keras.utils.unpack_x_y_sample_weight(rows)[0])
        return parts.converted(rows)

    def _lengths(self) -> list[int | None]:
        holding, steps = self.holding, self.holding.division.steps
        lengths = (holding.cursor(each.shard).source.length for each in holding.held())
        return [steps or (None if length == ENDLESS else length) for length in lengths]

    def _example(self) -> Any:
        first = self.holding.first
        own = self._taken(first, 0, first.rows) if first else None
        if self.holding.is_complete:
            return own
        zeros = own and keras.tree.map_structure(_zeros_like, own)
        found = [
            each for each in survey("an example of a batch", zeros).values() if each is not None
        ]
        if not found:
            raise ValueError("The data has no batch at all.")
        return parts.converted(found[0]) if own is None else own


class TrainingFeed(ShardFeed):
    """The `Shards` of `kps.replica.interface`. Its calls have the numbers of their batches."""

    validation: ShardFeed | None = None
    rates = ""  # As in `Holding.resume`.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.progress = Progress()
        self._next: tuple[int, Any, int] | None = None  # A step's number, batch and shard.
        self._has_ended = False

    @property
    def length(self) -> int | None:
        lengths = self._lengths()
        if self.holding.cuts_batches or None in lengths:
            return super().length
        return sum(filter(None, lengths))

    @property
    def exact_length(self) -> int | None:
        is_shared = any(each.parts > 1 for each in self.holding.held())
        is_known = not (is_shared or self._job.dealing or self.progress.epoch > self._epoch)
        return self.length if is_known else None

    @property
    def is_stale(self) -> bool:
        return self.holding.has_moved

    @property
    def _joins(self) -> bool:
        return all(each.in_step for each in replica_of(self._model).strategies())

    def rewind(self) -> None:
        """The dataset is told of that later, once a checkpoint's seed is known."""
        self._build()

    def prepare(self) -> None:
        self.holding.cuts_batches = self._joins
        self.holding.refuse_losses(self._joins)

    def start_epoch(self, epoch: int) -> None:
        # A checkpoint's epoch ends as it began, and rows must stay on their side of a split.
        is_begun = self.progress.epoch == epoch
        self.holding.cuts_batches = self._joins and not is_begun
        if not (self._joins or is_begun or self._is_split or self.holding.division.steps):
            self.holding.cut_for_present_workers()

    def calls(self, epoch: int, done: int | None, mode: Mode) -> Iterator[Call]:
        self._turn_to(epoch)
        self._next, self._has_ended, per_call = None, False, self._model.steps_per_execution
        self.holding.cuts_batches = self._joins and self.progress.epoch != epoch
        if not self.holding.cuts_batches:
            self.progress.begin(epoch, [done or 0] * self.holding.division.shards, mode)
        if (number := done) is None:
            self.holding.held()
            return
        replica_of(self._model).runner.find_variables_again()
        while not self._has_ended and self.has_batch(number):
            stop = number - number % per_call + per_call
            yield Call(number, stop - 1, iter(range(number, stop)))
            number = stop
        steps = self.holding.division.steps if not self.holding.is_cut else 0
        if number < steps or (not number and isinstance(self.x, types.GeneratorType)):
            warnings.warn(f"The data has ended after {number} steps of an epoch.", stacklevel=2)

    def has_batch(self, number: int) -> bool:
        if self.holding.has_moved:
            self._next, self._ahead = None, 0
        if not self._next or self._next[0] != number:
            held = self.holding.held()
            find = self._joined_batch if self.holding.cuts_batches else self._batch_in_turn
            self._next = find(number, held)
        self._has_ended = not self._next
        return not self._has_ended

    def batch(self) -> Any:
        assert self._next
        return self._next[1]

    def count_step(self) -> None:
        assert self._next
        shard, self._next = self._next[2], None
        if not self.holding.cuts_batches:
            self.progress.count(shard)

    def collect(self, is_mid_epoch: bool) -> None:
        if not self.holding.cuts_batches:
            self.progress.collect([each.shard for each in self.holding.held()], is_mid_epoch)

    def order(self) -> dict[str, Any]:
        validation = self.validation and list(self.validation.holding.division)
        progress = [self.progress.epoch, *self.progress.saved]
        return self.holding.order(self.rates) | {"validation": validation, "progress": progress}

    def take(self, order: dict[str, Any]) -> None:
        self.holding.adopt(Division(*order["division"]))
        if self.validation and order["validation"]:
            self.validation.holding.adopt(Division(*order["validation"]))

    def resume(self, order: dict[str, Any], is_mid_epoch: bool) -> None:
        holding, job = self.holding, self._job
        holding.resume(order, is_mid_epoch, self._joins, self.rates)
        if "division" not in order:
            return
        if holding.division.shards == order["division"][0]:
            self.progress.go_to(order["progress"][0], order["progress"][1:])
        if self.validation:
            saved = order["validation"] and Division(*order["validation"])
            self.validation.holding.go_with(holding.division.shards, saved)
        if job.rank == 0 and self._joins and holding.division.shards != job.size:
            logger.info("The joined batch keeps its %d rows.", holding.division.rows)

    def _joined_batch(self, number: int, held: Any) -> tuple[int, Any, int] | None:
        if not (found := self._portions_at(number, held)):
            return None
        if not _can_join(found):
            raise self._job.fail(ConfigError(RAGGED % self.holding.division.shards))
        return number, _joined(found), 0

    def _batch_in_turn(self, number: int, held: Any) -> tuple[int, Any, int] | None:
        done = self.progress.done
        for shard in sorted((each.shard for each in held), key=done.__getitem__):
            while batch := self.holding.cursor(shard).at(self._epoch, done[shard]):
                if batch.rows:
                    return number, self._taken(batch, 0, batch.rows), shard
                self.progress.skip(shard)
        return None


def _can_join(batches: list[Any]) -> bool:
    shapes = ([leaf.shape[1:] for leaf in sources.leaves_of(each)] for each in batches)
    return len(batches) == 1 or len(set(map(str, shapes))) == 1


def _joined(batches: list[Any]) -> Any:
    def joined(*leaves: Any) -> Any:
        has_rows = leaves[0] is not None and len(leaves[0].shape)
        return native.concatenated(list(leaves)) if has_rows else leaves[0]

    return keras.tree.map_structure(joined, *batches) if len(batches) > 1 else batches[0]


def _zeros_like(leaf: Any) -> Any:
    if leaf is None:
        return None
    row = encoding.to_array(leaf[:1] if len(leaf.shape) else leaf)
    return np.full_like(row, b"" if row.dtype.hasobject else 0)
