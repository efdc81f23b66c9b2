"""The `Trainer` of a `fit` on logical shards, whose steps survive the loss of a worker."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kps.errors import PeerLostError
from kps.frontends import guard
from kps.frontends.keras import internals, local_variables
from kps.frontends.keras.backends import native
from kps.frontends.keras.callback_state import running
from kps.frontends.keras.logical.feed import TrainingFeed
from kps.frontends.keras.optimizer import innermost
from kps.frontends.keras.replica import has_plain_step
from kps.frontends.keras.run import Run
from kps.frontends.keras.trainer import KerasTrainer, copies_of
from kps.ops.checkers import checked_by_caller
from kps.replica import sync
from kps.replica.interface import Call, Logs
from kps.runtime import asking

_SCHEDULE = keras.optimizers.schedules.LearningRateSchedule


class ShardTrainer(KerasTrainer):
    def __init__(self, run: Run, feed: Any, validate: Callable[[int], Logs]) -> None:
        super().__init__(run, feed, validate)
        self.shards: TrainingFeed = feed
        self._division: object = None
        self._failed: tuple[int, sync.Snapshot] | None = None  # A step, and the metrics before it.

    @property
    def length(self) -> int | None:
        return self.shards.exact_length

    def prepare(self) -> None:
        """Creates all variables, since state may be about to be loaded."""
        super().prepare()
        self.shards.prepare()
        self.shards.rates = _rates_of(self._replica.optimizers(), self._callbacks.callbacks)
        self._trace()
        if not self._job.alone:
            feature = "BackupAndRestore" if self._run.backup else "KPS_MIN_WORKERS"
            local_variables.refuse(self._model.weights, feature)
        self._note_built()

    def refresh(self) -> None:
        before = self._function
        super().refresh()
        if self._is_built and self._function is not before:
            self._trace()

    @contextlib.contextmanager
    def epoch(self, number: int, done: int | None) -> Iterator[Iterator[Call]]:
        if (params := self._callbacks.params or {}).get("steps") != self.shards.length:
            self._callbacks.set_params(params | {"steps": self.shards.length})
        holding, history = self.shards.holding, self._replica.history
        if self._division is not holding.division:
            self._division = holding.division
            history.shards, history.longest_shard = holding.division.shards, holding.longest()
        self._failed = None
        native.set_training(self._model, True)
        yield self.shards.calls(number, done, self._replica.mode())
        native.set_training(self._model, False)

    def take(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches

    def run_one(self, batch: int) -> Logs | None:
        if not self._job.replay:
            return super().run_one(self.shards.batch())
        job, model, logs = self._job, self._model, None
        job.check()
        failed, self._failed = self._failed, None
        if failed and failed[0] == batch:  # Keras's metrics have counted it once already.
            sync.restore(failed[1])
            self.restart_logs()
        before, logged, undo = self._updates(), copies_of(self._metric_state), []
        if self._needs_undo and not self._replica.sharded():
            undo = logged + sync.snapshot([*model.variables, *self._replica.optimizer_state()])
        try:
            with job.explaining(*native.ERRORS), checked_by_caller():
                logs = self._call(self.shards.batch())
                job.settle()
            job.check()
        except PeerLostError:
            sync.restore(undo)
            if self._updates() == before or self._replica.sharded():
                self._failed = batch, logged
                raise
        self._note_steps(1)
        if self._replica.sharded():  # The step has yet to commit.
            self._failed = batch, logged
        return logs

    def _call(self, batch: Any) -> Logs:
        return self._replica.runner.call(self._function, True, iter([batch]))

    def _trace(self) -> None:
        """Where workers may be lost, it traces for batches of any length, so none waits later."""
        model, replica = self._model, self._replica
        guard.supervise(model.weights)
        try:
            self._run.build(self.shards.spec, self._call if self._job.replay else None)
        except (TypeError, ValueError):  # The model may need the number of rows as a constant.
            self._run.build(self.shards.first, self._call)
        self._metric_state = replica.metric_state()
        self._counters = [internals.batches_applied(innermost(o)) for o in replica.optimizers()]
        # Keras's own step changes nothing that matters before all of its exchanges are done.
        syncs = any(getattr(layer, "synchronized", False) for layer in replica.layers())
        self._needs_undo = syncs or replica.aggregated() or not has_plain_step(model)

    def _updates(self) -> list[int]:
        return [int(counter.numpy()) for counter in self._counters]


def _rates_of(optimizers: list[Any], callbacks: list[Any]) -> str:
    """Describes the schedules of the learning rate. A constant rate comes with a checkpoint."""
    schedules = (value for each in optimizers for value in vars(innermost(each)).values())
    found = [_numbers_in(vars(each)) for each in schedules if isinstance(each, _SCHEDULE)]
    for each in running(callbacks):
        if inspect.isfunction(function := getattr(each, "schedule", None)):  # A call may change it.
            seen = inspect.getclosurevars(function)
            size = [asking.known_size()] if "size" in seen.unbound else []
            found.append(_numbers_in({**seen.nonlocals, **seen.globals}) + size)
        elif hasattr(each, "initial_lr"):
            found.append([each.initial_lr])
    return str(found)


def _numbers_in(values: dict[str, Any]) -> list[Any]:
    lists = (each if isinstance(each, list | tuple) else [each] for each in values.values())
    return [number for each in lists for number in each if isinstance(number, int | float)]
