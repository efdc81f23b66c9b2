"""What a front end provides, so that the rules of `fit` need no framework."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from kps.owners import state as owners
from kps.replica.mode import Mode
from kps.tables.table import Table

Variable = Any  # With a name, a shape, a dtype, `numpy()` and `assign(value)`.
Logs = dict[str, Any]
# For each optimizer, the positions of the weights that it was built for.
Layout = list[list[int] | None]
# By a name that a callback has on all workers: its numbers, and the weights that it is to restore.
CallbackStates = dict[str, dict[str, Any]]
BestWeights = dict[str, list[Any]]


class Phase(IntEnum):
    """The boundaries of `fit` in the order in which they come, and those of `evaluate`."""

    EPOCH_BEGIN, EPOCH_START, STEP, TRAINED, VALIDATED, EPOCH_END, EPOCH_OVER, FIT_END = range(8)
    EVALUATE, EVALUATED, ABANDONED = range(8, 11)


@dataclass(eq=False)
class History:
    """What a replica remembers from one `fit` to the next.

    Attributes:
        agreed: The checksums of its weights and optimizers when the workers last held the same.
        lacks_weights: Whether a newcomer has passed its last fit without getting the weights.
        shards: How many batches a step of its fit joins, if that need not be one for each worker.
        longest_shard: The batches of the longest of those, if that is known.
    """

    agreed: tuple[str, str] = ("", "")
    lacks_weights: bool = False
    shards: int = 0
    longest_shard: int | None = None


class Replica(Protocol):
    """A model and its optimizers, sorted by how each part relates to the other workers'."""

    history: History

    @property
    def stop(self) -> bool:
        """Whether training is to end after this batch."""

    @stop.setter
    def stop(self, value: bool) -> None: ...

    def weights(self) -> list[Variable]:
        """Returns the weights that the workers are to have in common, trainable or not."""

    def trainable_weights(self) -> list[Variable]: ...

    def statistics(self) -> list[Variable]:
        """Returns the weights that each worker gathers from its own data."""

    def optimizer_state(self) -> list[Variable]: ...

    def accumulators(self) -> list[Variable]:
        """Returns the optimizers' variables that hold gradients which have not been sent yet."""

    def accumulated_batches(self) -> list[int]:
        """Returns how many batches each synchronous optimizer that accumulates has gathered."""

    def sharded(self) -> Mapping[int, owners.Shards]:
        """Returns the optimizers' state that is sharded, and so no part of `optimizer_state`."""

    def stand_in(self, number: int) -> None:
        """Updates this worker's part of that optimizer, in a step for which it has no batch."""

    def retrace(self) -> None:
        """Called once that state has been divided anew."""

    def tables(self) -> Sequence[Table]:
        """Returns the tables whose rows live on the servers."""

    def seeds(self) -> list[Variable]: ...

    def metric_state(self) -> list[Variable]: ...

    def updates(self) -> int:
        """Returns the number of steps that its optimizers have made together."""

    def optimizer_layout(self) -> Layout: ...

    def build_optimizers(self, layouts: Iterable[Layout]) -> None:
        """Builds each optimizer that is built in one of these, so that it can take that state."""

    def strategies(self) -> Sequence[Any]:
        """Returns the `kps.training.strategies.Strategy` of each distributed optimizer."""

    def mode(self) -> Mode: ...

    def finish_update(self) -> None:
        """Applies an update that the last step has left in flight, here or to the tables."""


class Callbacks(Protocol):
    """The script's callbacks, of which some may run on rank 0 alone."""

    def states(self) -> CallbackStates: ...

    def set_states(self, states: Mapping[str, Any], idle_only: bool = False) -> None:
        """With `idle_only`, sets only the callbacks that are not running on this worker."""

    def best_weights(self) -> BestWeights: ...

    def set_best_weights(self, best: BestWeights) -> None: ...

    def make_up_best_weights(self, epochs_done: int) -> None:
        """Called after a resume, since a checkpoint of format 1 has no best weights."""

    def batch_saves(self) -> list[tuple[int, int]]:
        """Returns the period of each callback that saves by batches, and how many have passed."""

    def keep_to(self, saves: set[tuple[int, int]], batches: int) -> None:
        """Makes those callbacks go on from this batch as the epoch's `batch_saves` foresee."""

    def end_epoch(self, epoch: int) -> None:
        """Called once rank 0's callbacks have finished this epoch."""

    def take_over(self) -> None:
        """Lets the idle callbacks catch up, if this worker has become rank 0."""


class Hooks(Protocol):
    """Calls the script's callbacks, as Keras's `CallbackList` does."""

    def on_train_begin(self) -> None: ...

    def on_epoch_begin(self, epoch: int) -> None: ...

    def on_train_batch_begin(self, batch: int) -> None: ...

    def on_train_batch_end(self, batch: int, logs: Logs) -> None: ...

    def on_epoch_end(self, epoch: int, logs: Logs) -> None: ...

    def on_train_end(self, logs: Logs | None) -> None: ...

    def on_test_begin(self) -> None: ...

    def on_test_batch_begin(self, batch: int) -> None: ...

    def on_test_batch_end(self, batch: int, logs: Logs) -> None: ...

    def on_test_end(self, logs: Logs) -> None: ...


class Call(NamedTuple):
    """The batches for one call of a step function, and the numbers of the first and the last."""

    first: int
    last: int
    batches: Iterator[Any]


Calls = contextlib.AbstractContextManager[Iterator[Call]]


class Order(Protocol):
    """Data whose batches do not depend on the workers that are there."""

    def order(self) -> dict[str, Any]:
        """Returns what decides the rows of each batch, as JSON."""

    def take(self, order: dict[str, Any]) -> None:
        """Takes another worker's order."""

    def resume(self, order: dict[str, Any], is_mid_epoch: bool) -> None:
        """Takes a checkpoint's. In mid-epoch, it ends the job if that was of other data."""


class Shards(Order, Protocol):
    """The logical shards of `kps.dealing.division`.

    Attributes:
        progress: A `kps.dealing.progress.Progress`.
    """

    progress: Any

    @property
    def is_stale(self) -> bool:
        """Whether this worker may hold other shards than when it last looked for a batch."""

    def start_epoch(self, epoch: int) -> None:
        """Called on all workers at once, before the epoch's steps."""

    def has_batch(self, number: int) -> bool:
        """Readies this worker's batch for that step, from the shards that it holds now."""

    def count_step(self) -> None:
        """Called once that batch has been trained on."""

    def collect(self, is_mid_epoch: bool) -> None:
        """Brings `order` up to date for a checkpoint. All present workers call it."""

    def end_epoch(self) -> None: ...


class Evaluator(Protocol):
    """The data, steps and metrics of one `evaluate`. Its methods are like a `Trainer`'s.

    Attributes:
        deals: Whether its workers share each batch. After a loss, its `epoch` is entered again.
    """

    deals: bool

    @property
    def is_stale(self) -> bool:
        """Whether its pass must be made again, since the workers have changed."""

    @property
    def stop(self) -> bool: ...

    def reset_metrics(self) -> None: ...

    def build(self) -> None: ...

    def epoch(self) -> Calls: ...

    def run(self, batches: Iterator[Any]) -> Logs: ...

    def end_epoch(self) -> None:
        """Called once no worker can have to make its pass again."""

    def results(self, logs: Logs) -> Logs: ...

    def merged_results(self, logs: Logs) -> Logs | None: ...


class Trainer(Protocol):
    """The data, steps and metrics of one `fit`."""

    @property
    def deal(self) -> Order | None:
        """The data, if every worker has all of it. They then have the same metrics and seeds."""

    @property
    def shards(self) -> Shards | None:
        """The data, if each worker has a part, and the fit may lose workers or resume."""

    @property
    def length(self) -> int | None:
        """The number of this worker's batches in an epoch, if that is known."""

    @property
    def steps_per_call(self) -> int: ...

    @property
    def first_epoch(self) -> int | None:
        """The epoch with which a callback has asked to begin, if one has."""

    def prepare(self) -> None:
        """Called before the first epoch. If the fit may resume, it creates all variables."""

    def build(self) -> tuple[list[str], ...]:
        """Creates any variables that are missing, and returns `Plan.data`."""

    def refresh(self) -> None:
        """Readies the step function, if the script or a callback has had a new one made."""

    def reset_metrics(self) -> None: ...

    def epoch(self, number: int, done: int | None) -> Calls:
        """Gives that epoch's calls that follow `done` batches, or no call if that is None.

        A step that finds no batch raises StopIteration, which ends the `with` block.
        """

    def results(self, logs: Logs | None = None) -> Logs:
        """Returns this worker's logs for the epoch so far, given those of its last step."""

    def merged_results(self, logs: Logs, batches: int) -> Logs | None:
        """Returns the logs of all workers together. All workers call it."""

    def numbers_in(self, logs: Logs) -> Logs:
        """Returns the part of the logs that can be sent to another worker."""

    def validate(self, epoch: int) -> Logs:
        """Returns the logs of the validation that is due after this epoch, if one is."""

    def finalize_weights(self) -> None:
        """Lets the optimizer make its last change, such as taking the moving averages."""

    def run(self, batches: Iterator[Any]) -> Logs:
        """Makes up to `steps_per_call` steps. Raises StopIteration if there is no batch."""

    def take(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields the batches that `run` would use."""

    def run_one(self, batch: Any) -> Logs | None:
        """Makes a step wholly or not at all. Returns None if a worker was lost just after it."""

    def confirm(self, has_exchanged: bool) -> None:
        """Checks the first steps that were not cancelled."""

    def restart_logs(self) -> None: ...

    def mark_logs(self, batches: int) -> None:
        """Notes the metrics after that many batches, before steps that may be cancelled."""

    def undo_logs(self, batches: int) -> None:
        """Goes back to that mark. A cancelled step changes no weight, but counts in metrics."""

    def collect_metrics(self, batches: int, logs: Logs | None) -> Logs | None:
        """Moves all present workers' metrics to the first one, and returns the merged `logs`."""

    def rejoin(self) -> None:
        """Called before this worker's first exchange with new members."""
