"""Runs a model's train function in a `fit` on several workers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kps.errors import ConfigError, PeerLostError
from kps.frontends import guard
from kps.frontends.keras import internals, local_variables, metrics, overlap, step
from kps.frontends.keras.backends import native
from kps.frontends.keras.callback_state import running
from kps.frontends.keras.feed import Feed
from kps.frontends.keras.optimizer import innermost
from kps.frontends.keras.replica import has_plain_step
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
_KERAS_BACKUP = (
    "keras.callbacks.BackupAndRestore cannot be used on several workers: they would overwrite each "
    "other's files, or resume at different epochs.\n  Use kps.callbacks.BackupAndRestore, which "
    "takes the same arguments. To go on from an old backup, load its latest.weights.h5 with "
    "model.load_weights, and pass initial_epoch to fit."
)


class KerasTrainer:
    """The `Trainer` of `kps.replica.interface`."""

    deal: Any = None

    def __init__(self, run: Run, feed: Feed, validate: Callable[[int], Logs]) -> None:
        self._run, self._feed, self._replica, self._model = run, feed, run.replica, run.model
        self._job, self._callbacks = session.current(), run.hooks
        self.validate, self.reset_metrics = validate, run.model.reset_metrics
        self._is_built = False
        self._function: Any = None
        self._overlap: Any = None
        self._is_confirmed = self._must_show_exchange = False
        self._survives = False  # Whether steps must survive the loss of a worker.
        self._metric_state: list[Any] = []  # Kept, since finding it takes a walk over all layers.
        self._marks: dict[int, tuple[sync.Snapshot, int]] = {}  # The last two.
        self._failed: tuple[Any, sync.Snapshot] | None = None  # A batch, and the metrics before it.

    @property
    def length(self) -> int | None:
        return (self._callbacks.params or {}).get("steps")

    @property
    def steps_per_call(self) -> int:
        return int(self._model.steps_per_execution)

    @property
    def first_epoch(self) -> int | None:
        return internals.initial_epoch(self._model)  # type: ignore[no-any-return]

    @property
    def merges_metrics(self) -> bool:
        return self._run.merges_metrics

    def prepare(self, may_resume: bool) -> None:
        model, backup = self._model, self._run.backup
        self.refresh()
        # A loaded table goes to the servers now, where a lost server can still be outlasted.
        for table in links.tables_among(model.weights if backup else model.trainable_weights):
            table.prepare_to_train()
            tables.warn_of_too_few_copies(table)
        if not may_resume:
            return
        # State is about to be loaded, and the first batch is not known yet.
        self._run.build(self._feed.spec)
        if not self._job.alone:
            feature = "BackupAndRestore" if backup else "KPS_MIN_WORKERS"
            local_variables.refuse(model.weights, feature)
        self._note_built()
        if self._job.replay:
            self._survives, self._spec = True, self._feed.spec
            self._trace()

    def build(self) -> tuple[list[str], ...]:
        if self._is_built:
            return [], datasets.identity_of(self._feed.x)
        self.refresh()
        batch = self._run.build_from_first_batch(self._feed)
        self._note_built()
        return datasets.identity_of(batch), datasets.identity_of(self._feed.x)

    @contextlib.contextmanager
    def epoch(
        self, number: int, done: int | None, after_skipping: Callable[[], None]
    ) -> Iterator[Iterator[Call]]:
        if self._feed.follow_membership():
            self._callbacks.set_params({**self._callbacks.params, "steps": self._feed.length})
        native.set_training(self._model, True)
        with self._feed.epoch(done, after_skipping) as calls:
            yield calls
        native.set_training(self._model, False)

    def results(self, logs: Logs | None = None) -> Logs:
        model = self._model
        return internals.results_of(model, model.get_metrics_result() if logs is None else logs)

    def merged_results(self, logs: Logs, batches: int) -> Logs | None:
        if not self.merges_metrics or self._job.alone:
            return None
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
            for strategy in strategies:
                strategy.attend()
            stale |= native.check_jit(model, updates)
            # A step traced before the optimizer was wrapped would exchange nothing.
            if stale:
                model.make_train_function(force=True)
            self._overlap = overlap.for_fit(self._replica, self._callbacks.callbacks)
        self._function, self._is_confirmed = model.train_function, False
        if self._survives:
            self._trace()

    def run(self, batches: Iterator[Any]) -> Logs:
        with checked_by_caller():
            logs = self._replica.runner.call(self._overlap or self._function, True, batches)
            self._job.settle()
        self._job.check()
        self._note_steps(self.steps_per_call)
        return logs

    def take(self, batches: Iterator[Any]) -> Iterator[Any]:
        return self._replica.runner.singles(batches)

    def run_one(self, batch: Any) -> Logs | None:
        if not self._survives:
            return self.run(iter([batch]))
        job, model, logs = self._job, self._model, None
        job.check()
        failed, self._failed = self._failed, None
        if failed and failed[0] is batch:  # Keras's metrics have counted it once already.
            sync.restore(failed[1])
            self.restart_logs()
        before, logged, undo = self._updates(), copies_of(self._metric_state), []
        if self._needs_undo:
            undo = logged + sync.snapshot([*model.variables, *self._replica.optimizer_state()])
        try:
            with job.explaining(*native.ERRORS), checked_by_caller():
                logs = self._traced(batch)
                job.settle()
            job.check()
        except PeerLostError:
            sync.restore(undo)
            if self._updates() == before:
                self._failed = batch, logged
                raise
        self._note_steps(1)
        return logs

    def confirm(self, has_exchanged: bool) -> None:
        if self._is_confirmed or self._job.alone:
            return
        self._is_confirmed, self._metric_state = True, self._replica.metric_state()
        if self._must_show_exchange and not has_exchanged:
            raise self._job.fail(ConfigError(_NOT_DISTRIBUTED))
        if self.merges_metrics:
            metrics.check(self._replica)

    def restart_logs(self) -> None:
        self._marks = {}
        if log := step.log(self._model.train_function):
            log.restart()

    def mark_logs(self, batches: int) -> None:
        if self._metric_state and (log := step.log(self._function)):
            self._marks = dict(list(self._marks.items())[-1:])
            self._marks[batches] = copies_of(self._metric_state), log.steps

    def undo_logs(self, batches: int) -> None:
        if (mark := self._marks.get(batches)) and (log := step.log(self._function)):
            sync.restore(mark[0])
            log.keep_first(mark[1])

    def collect_metrics(self, batches: int, logs: Logs | None) -> Logs | None:
        if not self.merges_metrics:
            return logs
        return metrics.collect(self._replica, step.log(self._function), logs or {}, batches)

    def rejoin(self) -> None:
        native.gpu_check.rehearse_if_new()

    def _note_built(self) -> None:
        self._is_built = True
        self.refresh()  # Taking the root's vocabulary drops the traces.
        guard.supervise(self._model.weights)

    def _note_steps(self, count: int) -> None:
        if log := step.log(self._function):
            log.after_steps(count)

    def _trace(self) -> None:
        """Traces the step now, for batches of any length, so that nobody waits for it later."""
        model, replica, plain = self._model, self._replica, self._function
        self._traced = native.traced(
            model, lambda batch: replica.runner.call(plain, True, iter([batch])), self._spec
        )
        self._metric_state = replica.metric_state()
        self._counters = [internals.batches_applied(innermost(o)) for o in replica.optimizers()]
        # Keras's own step changes nothing that matters before all of its exchanges are done.
        syncs = any(getattr(layer, "synchronized", False) for layer in replica.layers())
        self._needs_undo = syncs or replica.aggregated() or not has_plain_step(model)

    def _updates(self) -> list[int]:
        return [int(counter.numpy()) for counter in self._counters]


def copies_of(variables: list[Any]) -> sync.Snapshot:
    return list(zip(variables, native.copies(variables), strict=True))


def refuse_misfits(model: Any, callbacks: Sequence[Any]) -> None:
    native.refuse_replicas(model)
    if any(isinstance(each, keras.callbacks.BackupAndRestore) for each in running(callbacks)):
        raise session.current().fail(ConfigError(_KERAS_BACKUP))
