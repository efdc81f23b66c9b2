"""Runs a model's train function in a `fit` on several workers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kps.errors import ConfigError, PeerLostError
from kps.frontends.keras import internals, metrics, overlap, step
from kps.frontends.keras.backends import native
from kps.frontends.keras.callback_state import running
from kps.frontends.keras.optimizer import innermost
from kps.frontends.keras.replica import KerasReplica, has_plain_step
from kps.frontends.keras.tables import links
from kps.ops.checkers import checked_by_caller
from kps.replica import sync
from kps.replica.interface import Logs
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


class KerasLoop:
    """The `Loop` of `kps.replica.interface`."""

    def __init__(
        self, replica: KerasReplica, callbacks: Any, merges_metrics: Callable[[], bool]
    ) -> None:
        self._job, self._replica, self._model = session.current(), replica, replica.model
        self._callbacks, self._merges_metrics = callbacks, merges_metrics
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

    def follow_function(self) -> None:
        """Readies the train function, whenever the script or a callback has had a new one made."""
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
            if stale or internals.is_keras_function(model.train_function):
                model.make_train_function(force=True)
            self._overlap = overlap.for_fit(self._replica, self._callbacks.callbacks)
        self._function, self._is_confirmed = model.train_function, False
        if self._survives:
            self._trace()

    def prepare_tables(self, saves: bool) -> None:
        """A loaded one goes to the servers now, where a lost server can still be outlasted."""
        for table in links.tables_among(
            self._model.weights if saves else self._model.trainable_weights
        ):
            table.prepare_to_train()
            tables.warn_of_too_few_copies(table)

    def prepare_to_resume(self, spec: Any) -> None:
        self.follow_function()
        if self._job.replay:
            self._survives, self._spec = True, spec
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
        before, logged, undo = self._updates(), _copies(self._metric_state), []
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

    def test(self, function: Any, batches: Iterator[Any]) -> Logs:
        """One call of the test function, and another if its lookups have met a lost task."""
        job, runner = self._job, self._replica.runner
        if not (job.replay and self._replica.tables()):
            return runner.call(function, False, batches)
        if not (held := list(runner.singles(batches))):
            raise StopIteration
        before, log = _copies(self._replica.metric_state()), step.log(function)

        def once() -> Logs:
            with checked_by_caller():
                logs = runner.call(function, False, iter(held))
                has_failed = tables.flush()
            if has_failed:
                self._model.reset_metrics()  # The first step may have made more of them.
                sync.restore(before)
                if log:
                    log.keep_first(log.steps)
                job.check()
            return logs

        return tables.surviving(once)

    def confirm(self, has_exchanged: bool) -> None:
        if self._is_confirmed or self._job.alone:
            return
        self._is_confirmed, self._metric_state = True, self._replica.metric_state()
        if self._must_show_exchange and not has_exchanged:
            raise self._job.fail(ConfigError(_NOT_DISTRIBUTED))
        if self._merges_metrics():
            metrics.check(self._replica)

    def restart_logs(self) -> None:
        self._marks = {}
        if log := step.log(self._model.train_function):
            log.restart()

    def mark_logs(self, batches: int) -> None:
        if self._metric_state and (log := step.log(self._function)):
            self._marks = dict(list(self._marks.items())[-1:])
            self._marks[batches] = _copies(self._metric_state), log.steps

    def undo_logs(self, batches: int) -> None:
        if (mark := self._marks.get(batches)) and (log := step.log(self._function)):
            sync.restore(mark[0])
            log.keep_first(mark[1])

    def collect_metrics(self, batches: int, logs: Logs | None) -> Logs | None:
        if not self._merges_metrics():
            return logs
        return metrics.collect(self._replica, step.log(self._function), logs or {}, batches)

    def rejoin(self) -> None:
        native.gpu_check.rehearse_if_new()

    def _note_steps(self, count: int) -> None:
        if log := step.log(self._function):
            log.after_steps(count)

    def _trace(self) -> None:
        """Now, and for batches of any length, so that nobody has to wait for it later."""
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


def _copies(variables: list[Any]) -> sync.Snapshot:
    return list(zip(variables, native.copies(variables), strict=True))


def refuse_misfits(model: Any, callbacks: Sequence[Any]) -> None:
    native.refuse_replicas(model)
    if any(isinstance(each, keras.callbacks.BackupAndRestore) for each in running(callbacks)):
        raise session.current().fail(ConfigError(_KERAS_BACKUP))
