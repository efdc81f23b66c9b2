"""Runs a model's train function in a `fit` on several workers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kps.collectives import objects
from kps.errors import ConfigError
from kps.frontends import guard
from kps.frontends.dispatch import DistributedOptimizer
from kps.frontends.keras import internals, metrics, overlap, step
from kps.frontends.keras.backends import native
from kps.frontends.keras.callback_state import running
from kps.frontends.keras.feed import Feed
from kps.frontends.keras.optimizer import distributor_of
from kps.frontends.keras.replica import has_plain_step, replica_of
from kps.frontends.keras.run import Run
from kps.frontends.keras.tables import links
from kps.frontends.tensorflow import datasets
from kps.ops.checkers import checked_by_caller
from kps.replica import sync
from kps.replica.interface import Call, Logs
from kps.runtime import session
from kps.tables import table as tables

_NOT_DISTRIBUTED = (
    "This model's optimizer is not distributed, so the workers would each train their own model.\n"
    "  Compile with kps.DistributedOptimizer(optimizer). If the model comes from a file, load it "
    "with kps.load_model: keras.saving.load_model restores a plain optimizer."
)
_NO_SWAP = (
    "SwapEMAWeights cannot be combined with shard_state, since no worker has all of the averages."
    "\n  Leave one of them out. At the end of fit, the weights take their averages anyway."
)
_KERAS_BACKUP = (
    "keras.callbacks.BackupAndRestore cannot be used on several workers: they would overwrite each "
    "other's files, or resume at different epochs.\n  Use kps.callbacks.BackupAndRestore, which "
    "takes the same arguments. To go on from an old backup, load its latest.weights.h5 with "
    "model.load_weights, and pass initial_epoch to fit."
)


class KerasTrainer:
    """The `Trainer` of `kps.replica.interface`."""

    deal: Any = None
    shards: Any = None

    def __init__(self, run: Run, feed: Feed, validate: Callable[[int], Logs]) -> None:
        self._run, self._feed, self._replica, self._model = run, feed, run.replica, run.model
        self._job, self._callbacks = session.current(), run.hooks
        self.validate, self.reset_metrics = validate, run.model.reset_metrics
        self._is_built = False
        self._function: Any = None
        self._overlap: Any = None
        self._is_confirmed = self._must_show_exchange = False
        self._metric_state: list[Any] = []  # Kept, since finding it takes a walk over all layers.
        self._unmerged: sync.Snapshot = []  # The metrics, while a checkpoint takes merged ones.
        self._marks: dict[int, tuple[sync.Snapshot, int]] = {}  # The last two.

    @property
    def length(self) -> int | None:
        return (self._callbacks.params or {}).get("steps")

    @property
    def steps_per_call(self) -> int:
        return int(self._model.steps_per_execution)

    @property
    def first_epoch(self) -> int | None:
        return internals.initial_epoch(self._model)  # type: ignore[no-any-return]

    def prepare(self) -> None:
        model, backup = self._model, self._run.backup
        self._replica.history.shards, self._replica.history.longest_shard = 0, None
        self.refresh()
        # A loaded table goes to the servers now, where a lost server can still be outlasted.
        for table in links.tables_among(model.weights if backup else model.trainable_weights):
            table.prepare_to_train()
            tables.warn_of_too_few_copies(table)

    def build(self) -> tuple[list[str], ...]:
        if self._is_built:
            return [], datasets.identity_of(self._feed.x)
        self.refresh()
        batch = self._run.build_from_first_batch(self._feed)
        self._note_built()
        return datasets.identity_of(batch), datasets.identity_of(self._feed.x)

    @contextlib.contextmanager
    def epoch(self, number: int, done: int | None) -> Iterator[Iterator[Call]]:
        native.set_training(self._model, True)
        with self._feed.epoch() as calls:
            yield calls
        native.set_training(self._model, False)

    def results(self, logs: Logs | None = None) -> Logs:
        model = self._model
        return internals.results_of(model, model.get_metrics_result() if logs is None else logs)

    def merged_results(self, logs: Logs, batches: int) -> Logs | None:
        if self._job.alone:
            return None
        self._unmerge()
        self._feed.compare(is_whole=not self._replica.stop)
        own, log = self.results(logs) if batches else {}, step.log(self._model.train_function)
        return metrics.merge(self._replica, log, own, batches)

    def numbers_in(self, logs: Logs) -> Logs:
        return metrics.plain(logs)

    def finalize_weights(self) -> None:
        if isinstance(optimizer := self._model.optimizer, keras.optimizers.Optimizer):
            optimizer.finalize_variable_values(self._model.trainable_weights)

    def refresh(self) -> None:
        job, model = self._job, self._model
        if self._function and self._function is model.train_function:
            return
        self._wrap_optimizers()
        model.make_train_function()
        if not job.alone:
            self._replica.synchronize_batch_normalization()
            distributors = self._replica.distributors()
            if not distributors and has_plain_step(model):
                raise job.fail(ConfigError(_NOT_DISTRIBUTED))
            # A custom step may exchange through a tape.
            self._must_show_exchange = not distributors and not job.replay
            stale = not all(distributor.applied for distributor in distributors)
            # Asked on every worker, and now, since one with no batch would trace nothing.
            strategies = [each.strategy for each in distributors]
            updates = not all(each.in_step or each.method for each in strategies)
            updates |= any(each.options.shards_state for each in strategies)
            for strategy in strategies:
                strategy.attend()
            stale |= native.check_jit(model, updates)
            # A step traced before the optimizer was wrapped would exchange nothing.
            if stale:
                model.make_train_function(force=True)
            self._overlap = overlap.for_fit(self._replica, self._callbacks.callbacks)
        self._function, self._is_confirmed = model.train_function, False

    def run(self, batches: Iterator[Any], steps: int = 0) -> Logs:
        with checked_by_caller():
            logs = self._replica.runner.call(self._overlap or self._function, True, batches)
            self._job.settle()
        self._job.check()
        self._note_steps(steps or self.steps_per_call)
        return logs

    def take(self, batches: Iterator[Any]) -> Iterator[Any]:
        return self._replica.runner.singles(batches)

    def run_one(self, batch: Any) -> Logs | None:
        return self.run(iter([batch]), 1)

    def confirm(self, has_exchanged: bool) -> None:
        if self._is_confirmed or self._job.alone:
            return
        self._is_confirmed, self._metric_state = True, self._replica.metric_state()
        if self._must_show_exchange and not has_exchanged:
            raise self._job.fail(ConfigError(_NOT_DISTRIBUTED))
        metrics.check(self._replica)

    def restart_logs(self) -> None:
        self._unmerge()
        self._marks = {}
        if log := step.log(self._model.train_function):
            log.restart()

    def mark_logs(self, batches: int) -> None:
        self._unmerge()
        if self._metric_state and (log := step.log(self._function)):
            self._marks = dict(list(self._marks.items())[-1:])
            self._marks[batches] = copies_of(self._metric_state), log.steps

    def undo_logs(self, batches: int) -> None:
        if (mark := self._marks.get(batches)) and (log := step.log(self._function)):
            sync.restore(mark[0])
            log.keep_first(mark[1])

    def collect_metrics(self, batches: int, logs: Logs | None) -> Logs | None:
        """Where some workers have finished, the others' logs must stay in line with theirs."""
        log, own = step.log(self._function), copies_of(self._replica.metric_state())
        merged = metrics.merge(self._replica, log, logs or {}, batches)
        if len(objects.survey("collecting metrics", None)) < self._job.size:
            self._unmerged = own
            return merged
        if self._job.rank:
            self._model.reset_metrics()
        if log:
            log.restart()
        return merged

    def rejoin(self) -> None:
        native.gpu_check.rehearse_if_new()

    def _wrap_optimizers(self) -> None:
        """Does that under `kps.distribute()`."""
        for optimizer in self._replica.optimizers() if self._job.dealing else ():
            if not distributor_of(optimizer):
                DistributedOptimizer(optimizer, **self._job.dealing.optimizer_options)

    def _unmerge(self) -> None:
        own, self._unmerged = self._unmerged, []
        sync.restore(own)

    def _note_built(self) -> None:
        self._is_built = True
        self.refresh()  # Taking the root's vocabulary drops the traces.
        guard.supervise(self._model.weights)

    def _note_steps(self, count: int) -> None:
        if log := step.log(self._function):
            log.after_steps(count)


def copies_of(variables: list[Any]) -> sync.Snapshot:
    return list(zip(variables, native.copies(variables), strict=True))


def refuse_misfits(model: Any, callbacks: Sequence[Any]) -> None:
    native.refuse_replicas(model)
    swaps = any(isinstance(each, keras.callbacks.SwapEMAWeights) for each in running(callbacks))
    if swaps and replica_of(model).sharded():
        raise session.current().fail(ConfigError(_NO_SWAP))
    if any(isinstance(each, keras.callbacks.BackupAndRestore) for each in running(callbacks)):
        raise session.current().fail(ConfigError(_KERAS_BACKUP))
