"""The whole job's batches in one `fit` or `evaluate`."""

import itertools
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kps.collectives import objects
from kps.dealing import chance, sketches
from kps.dealing.walk import ENDLESS, Batch, Walk
from kps.engine.arrays import Array
from kps.errors import ConfigError
from kps.frontends.keras import internals
from kps.frontends.keras.dealt import parts, sources
from kps.frontends.keras.dealt.meetings import DIFFERENT
from kps.replica.interface import Call
from kps.runtime import encoding, session

_OTHER_DATA = (
    "The checkpoint is from the middle of an epoch on other data, or on another split or order of "
    "it, so going on would miss some examples and repeat others.\n  %s"
)
_OTHER_SPLIT = (
    "The checkpoint is of other data, or of another random split of it, so its model may have been "
    "trained on what is now kept for testing.\n  To draw the same split, or to go on with data "
    "that you have changed on purpose, %s"
)


class Numbered(NamedTuple):
    """A batch, with its number in the epoch and a seed of its own."""

    batch: Batch
    number: int
    seed: int


@encoding.message
class _Description(NamedTuple):
    """What a worker has been given. The sketches are of the whole data and of its first batch."""

    sizes: list[int | None]
    whole: Array
    first: Array
    noisy: list[bool]
    listens: bool


class DealtFeed:
    """Every worker makes one at the same point, where they compare their data.

    Args:
        data: The arguments `x`, `y` and `sample_weight`.
        epoch: The first, or None if each epoch is to begin a new pass, as validation does.
        listens: Whether a callback on this worker reads each batch's logs.
        salt: What the order depends on, besides the script's seed and the epoch.

    Attributes:
        first: A batch to build and try the model with.
        wanted: Tells the loader which rows of a batch this worker expects to need.
        listens: Whether a callback on any worker reads each batch's logs.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        batch_size: int | None,
        steps: int | None,
        *,
        listens: bool,
        epoch: int | None = None,
        salt: int = 0,
        shuffle: Any = False,
        class_weight: Any = None,
    ) -> None:
        self._model, self.x, self._job = model, data[0], session.current()
        self.wanted: sources.Share = sources.all_rows
        self._steps = sources.limited(steps)
        self._source = sources.source_of(
            data,
            lambda rows: self.wanted(rows),
            batch_size=batch_size,
            steps_per_epoch=self._steps,
            shuffle=shuffle,
            class_weight=class_weight,
        )
        # NumPy's state follows from the script's seed, and reading it draws nothing.
        own = chance.derived(encoding.digest(np.random.get_state()), salt)
        seed = objects.survey("the seed of the data's order", own)[0]
        per_call = model.steps_per_execution  # Keras ends an epoch only between calls.
        limit = self._steps and -(-self._steps // per_call) * per_call
        self.walk = Walk(self._source, seed, epoch or 0, limit, restarts=epoch is None)
        if not (first := self.walk.peek()):
            raise ValueError("The data has no batch at all.")
        self.first, self.first_epoch = first, epoch
        self._own = self._describe(listens)
        self.noisy, self.listens = self._compare()

    @property
    def length(self) -> int | None:
        return self._steps or (None if self._source.length == ENDLESS else self._source.length)

    def rewind(self) -> None:
        """Lets Keras build the model from the data, on the back ends where it does so."""
        if internals.BACKEND != "tensorflow":
            batch = parts.converted(self.first.take(0, self.first.rows))
            internals.symbolic_build(self._model)(data_batch=batch)

    def example(self) -> None:
        """Every worker has a batch, and so needs no other's."""

    def calls(self, epoch: int, done: int | None) -> Iterator[Call]:
        """Yields the calls that follow `done` batches, or no call if that is None."""
        per_call, number = self._model.steps_per_execution, done or 0
        batches = self.walk.epoch(epoch, done)
        while found := list(itertools.islice(batches, per_call - number % per_call)):
            numbered = [
                Numbered(batch, i, chance.derived(self.walk.seed, epoch, i))
                for i, batch in enumerate(found, number)
            ]
            yield Call(number, number - number % per_call + per_call - 1, iter(numbered))
            number += len(found)
        if done is not None and not number and isinstance(self.x, types.GeneratorType):
            raise ValueError(
                "The generator has no batch left for this epoch. Have it repeat for ever, and pass "
                "steps_per_epoch or validation_steps. Or pass a keras.utils.PyDataset."
            )
        if done is not None and number < (self._steps or 0):
            warnings.warn(
                f"The data has ended after {number} of {self._steps} steps.", stacklevel=2
            )

    def catch_up(self, epochs_done: int) -> None:
        self.walk.catch_up(epochs_done)

    def order(self) -> dict[str, Any]:
        """Returns what a checkpoint or a newcomer needs to go on with the same batches, as JSON."""
        own, seed = self._own, self._job.dealing.seed
        looks = np.concatenate([own.whole, own.first[np.logical_not(self.noisy)]])
        return {
            "seed": self.walk.seed,
            "job_seed": seed,
            "sizes": own.sizes,
            "looks": looks.tolist(),
        }

    def take(self, order: dict[str, Any]) -> None:
        self.walk.seed = order["seed"]

    def resume(self, order: dict[str, Any], is_mid_epoch: bool) -> None:
        """Takes a checkpoint's `order`. One from an epoch's end fits data of any other size."""
        if "job_seed" not in order:
            if is_mid_epoch:
                fix = "Finish that epoch with kps.shard, as it began, or use another backup_dir."
                raise self._job.fail(ConfigError(_OTHER_DATA % fix))
            return
        own = self.order()
        ours, theirs = (np.array(each["looks"]).reshape(-1, 3) for each in (own, order))
        is_alike = own["sizes"] == order["sizes"] and ours.shape == theirs.shape
        if not is_alike or sketches.differing(ours, theirs).any():
            again = f"start it with KPS_SEED={order['job_seed']}."
            is_reseeded = order["job_seed"] != own["job_seed"]
            if is_mid_epoch:
                fix = "Pass the same data, batches and steps, or use another backup_dir."
                fix += f" If the script has no seed, {again}" * is_reseeded
                raise self._job.fail(ConfigError(_OTHER_DATA % fix))
            if is_alike and is_reseeded:
                raise self._job.fail(ConfigError(_OTHER_SPLIT % again))
        self.take(order)

    def _describe(self, listens: bool) -> _Description:
        source, first = self._source, self.first
        whole, own = (sources.leaves_of(each) for each in (source.evidence(first), first.evidence))
        sizes = [source.length, self._steps, first.rows]
        return _Description(
            sizes, sketches.of(whole), sketches.of(own), source.noisy(first), listens
        )

    def _compare(self) -> tuple[list[bool], bool]:
        # A newcomer is told what the first workers had.
        own, reports = self._own, objects.survey("the comparison of data", self._own)
        for rank, theirs in reports.items():
            forms = [(each.sizes, len(each.whole), len(each.first)) for each in (own, theirs)]
            cause = "has another number or size of batches" if forms[0] != forms[1] else ""
            if not cause:
                comparison = sketches.Comparison(np.logical_or(own.noisy, theirs.noisy).tolist())
                comparison.note(own.first, theirs.first)
                if (
                    comparison.finds_fault(False)
                    or sketches.differing(own.whole, theirs.whole).any()
                ):
                    cause = "has other rows, or has them in another order,"
            if cause:
                problem = f"rank {rank} {cause} than rank {self._job.rank}"
                raise self._job.fail(ConfigError(DIFFERENT % problem))
        noisy = np.any([each.noisy for each in reports.values()], axis=0).tolist()
        return noisy, any(each.listens for each in reports.values())
