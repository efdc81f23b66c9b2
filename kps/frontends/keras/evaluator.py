"""Runs a model's test function in an `evaluate` on several workers."""

from collections.abc import Iterator
from typing import Any

from kps.frontends.keras import internals, metrics, step
from kps.frontends.keras.backends import native
from kps.frontends.keras.run import Run
from kps.frontends.keras.trainer import copies_of
from kps.ops.checkers import checked_by_caller
from kps.replica import sync
from kps.replica.interface import Logs
from kps.runtime import session
from kps.tables import table as tables


class KerasEvaluator:
    """The `Evaluator` of `kps.replica.interface`, for one pass over the data."""

    deals = False

    def __init__(self, run: Run, feed: Any) -> None:
        self._run, self._feed, self._model, self._replica = run, feed, run.model, run.replica
        self._job, self._batches = session.current(), 0
        self.epoch, self.end_epoch = feed.epoch, feed.end_epoch
        native.set_training(self._model, False)
        self._model.make_test_function()
        self._model.stop_evaluating = False

    @property
    def stop(self) -> bool:
        return bool(self._model.stop_evaluating)

    @property
    def is_stale(self) -> bool:
        return bool(self._feed.is_stale)

    def reset_metrics(self) -> None:
        self._model.reset_metrics()
        self._batches = 0

    def build(self) -> None:
        self._model.make_test_function()
        self._run.build_from_first_batch(self._feed)

    def run(self, batches: Iterator[Any]) -> Logs:
        self._model.make_test_function()  # A callback may have compiled again.
        function, count = self._model.test_function, self._model.steps_per_execution
        if (log := step.log(function)) and not self._batches:
            log.restart()
        if self._job.replay and self._replica.tables():
            logs = self._run_through_losses(function, batches)
        else:
            logs = self._replica.runner.call(function, False, batches)
        self._batches += count
        if log:
            log.after_steps(count)
        return logs

    def results(self, logs: Logs) -> Logs:
        return internals.results_of(self._model, logs)

    def merged_results(self, logs: Logs) -> Logs | None:
        if self._job.alone:
            return None
        self._feed.compare(is_whole=not self.stop)
        own, log = self.results(logs) if self._batches else {}, step.log(self._model.test_function)
        return metrics.merge(self._replica, log, own, self._batches)

    def _run_through_losses(self, function: Any, batches: Iterator[Any]) -> Logs:
        """Makes the call again if its lookups in a table have met a lost task."""
        runner = self._replica.runner
        if not (held := list(runner.singles(batches))):
            raise StopIteration
        before, log = copies_of(self._replica.metric_state()), step.log(function)

        def once() -> Logs:
            with checked_by_caller():
                logs = runner.call(function, False, iter(held))
                has_failed = tables.flush()
            if has_failed:
                self._model.reset_metrics()  # The first step may have made more of them.
                sync.restore(before)
                if log:
                    log.keep_first(log.steps)
                self._job.check()
            return logs

        return tables.surviving(once)
