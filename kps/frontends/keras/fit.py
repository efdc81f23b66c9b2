"""Drives the fit protocol from Keras's `fit` and `evaluate`.

The kps callbacks only ask for this. It acts through two callbacks of its own, one before all others
and one after, so their place in the script's list does not matter. Two points have no callback:
the step, and the end of an epoch's batches. Keras reaches each straight from a callback's hook, so
there the last callback hooks the model's next call.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kps.checkpoint.backup import Backup
from kps.frontends import guard
from kps.frontends.keras import hooks, internals, local_variables, metrics, spreading, step
from kps.frontends.keras.backends import native
from kps.frontends.keras.callback_state import KerasCallbacks
from kps.frontends.keras.feed import Feed
from kps.frontends.keras.loop import KerasLoop, refuse_misfits
from kps.frontends.keras.optimizer import refuse_legacy
from kps.frontends.keras.replica import KerasReplica, replica_of
from kps.frontends.tensorflow import datasets
from kps.replica.interface import Logs, Phase
from kps.runtime import session
from kps.training.fit import FitProtocol, present_root

_thread = threading.local()


def install() -> None:
    def set_model(plain: Any, callbacks: Any, model: Any) -> None:
        # A callback has no link to its list. Of nested lists, Keras calls the outermost.
        with hooks.replaced(_thread, "list", getattr(_thread, "list", None) or callbacks):
            plain(callbacks, model)

    def begin_call(plain: Any, model: Any, iterator: Any = None, **others: Any) -> None:
        replica = replica_of(model)
        replica.next_calls.clear()  # An exception may have left some, or a callback is calling.
        replica.source = iterator and weakref.ref(iterator)
        is_empty = iterator is not None and iterator.num_batches == 0 and session.has_peers()
        if internals.BACKEND == "tensorflow" or not is_empty:  # Else it is built from an example.
            plain(model, iterator=iterator, **others)

    hooks.patch(keras.callbacks.CallbackList, "set_model", set_model)
    internals.symbolic_build.patch(begin_call)


def attach(model: Any, even_alone: bool = False) -> "Driver | None":
    """For a callback's `set_model`: the driver of the list that it is in, if it is in one."""
    refuse_legacy(model)
    callbacks = getattr(_thread, "list", None)
    if callbacks is None or (session.current().alone and not even_alone):
        return None
    if not isinstance(callbacks.callbacks[0], Driver):
        first = Driver(callbacks)
        for asynchronous in (internals.async_train, internals.async_test):
            asynchronous.set(callbacks, False)  # Its batch hooks must run between the steps.
        # A new list, since Keras is walking the old one.
        callbacks.callbacks = [first, *callbacks.callbacks, _Last(first)]
    driver: Driver = callbacks.callbacks[0]
    driver.set_model(model)
    return driver


class Driver(keras.callbacks.Callback):
    """Runs before all other callbacks.

    Attributes:
        root: Whose state the workers start from.
        merges_metrics: Whether logs are to cover all workers' data.
        backup: Set by its callback, when a fit begins.
        active: Whether Keras is calling the hooks, and not a custom loop.
    """

    protocol: FitProtocol
    replica: KerasReplica
    _loop: KerasLoop
    _feed: Feed

    def __init__(self, callbacks: Any) -> None:
        super().__init__()
        self.root = 0
        self.merges_metrics = self.active = False
        self.backup: Backup | None = None
        self.others = KerasCallbacks(callbacks)
        self._list, self._job = callbacks, session.current()
        self._fitting = self._testing = self._has_unbuilt = self._lacks_a_step = False
        self._test_batches = 0
        self._first_epoch: int | None = None

    @property
    def model(self) -> Any:
        return self.replica.model  # On JAX, Keras's own property assigns every variable.

    def set_model(self, model: Any) -> None:
        self.replica = replica_of(model)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.backup, self._testing, self._lacks_a_step = None, False, native.NEEDS_A_STEP
        self._fitting = self._begin(trains=True)

    def before_fit(self) -> None:
        self._loop.follow_function()
        self._loop.prepare_tables(saves=self.backup is not None)
        self.protocol = FitProtocol(self.replica, self.others, self._loop, self.root, self.backup)
        if self.protocol.may_resume:
            self._feed.drive(self._begin_steps, self.protocol.begin_step)
            self._build(True, self._feed.spec)
            if not self._job.alone:
                feature = "BackupAndRestore" if self.backup else "KPS_MIN_WORKERS"
                local_variables.refuse(self.model.weights, feature)
            guard.supervise(self.model.weights)
            self._loop.prepare_to_resume(self._feed.spec)
            self._first_epoch = self.protocol.resume(internals.code_of_fit())
            if self._first_epoch is not None:
                internals.initial_epoch.set(self.model, self._first_epoch)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if not self._fitting:
            return
        if (first := self._forget_first_epoch()) and epoch != first:
            raise internals.changed(f"fit has begun at epoch {epoch}, and not at {first}")
        self.protocol.begin_epoch(epoch)

    def hook_next_calls(self, function: str = "") -> None:
        """`function` is the model's that Keras is about to call, if any."""
        if not (self._fitting or self._testing):
            return
        calls, trains = self.replica.next_calls, function == "train_function"
        if function:  # A callback may have compiled again, or had Keras make a new function.
            self._loop.follow_function() if trains else step.make_test_function(self.model)
            handler = self._train if trains else self._test
            serve = functools.partial(self.replica.runner.serve, handler, trains)
            calls.set(function, lambda _, *given: self._guarded(serve, *given))
        calls.set(internals.epoch_results.name, functools.partial(self._guarded, self._results))

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._after_call("train_function")

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if not self._fitting and self._begin(trains=False):
            self.protocol = FitProtocol(self.replica, self.others, self._loop, self.root, None)
        self._testing, self._test_batches = self.active, 0
        if self.active and self._job.replay and (feed := self._new_feed() or self._feed):
            feed.follow()

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._after_call("test_function")

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._require_called(internals.epoch_results.name)
        self._testing = False

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not self._fitting:
            return
        self._require_called(internals.epoch_results.name)
        logs = {} if logs is None else logs
        # A worker with no batch to train or validate on, such as a newcomer, gets another's logs.
        gives_all = self.protocol.has_trained and not self.merges_metrics
        own = {k: v for k, v in metrics.plain(logs).items() if gives_all or k.startswith("val_")}
        logs.update({k: v for k, v in self.protocol.share_logs(own).items() if k not in own})

    def after_epoch(self, epoch: int) -> None:
        if self._fitting:
            self.protocol.end_epoch(is_last=epoch + 1 >= self.params.get("epochs", float("inf")))

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._fitting:
            self._forget_first_epoch()
            self.protocol.begin_end()

    def after_fit(self) -> None:
        if self._fitting:
            self._fitting = False
            self.protocol.end(self.params.get("epochs", 0))

    def _begin(self, trains: bool) -> bool:
        feed = self._new_feed()
        self.active = feed is not None
        if not feed:
            # Should this be Keras's own loop after all, it must not go on unattended.
            self.replica.next_calls.set(internals.epoch_results.name, _unannounced)
            return False
        self._feed, self.params = feed, self._list.params
        self._loop = KerasLoop(self.replica, self._list, lambda: self.merges_metrics)
        if not self._job.alone:
            internals.warn_if_untested()
            if trains:
                refuse_misfits(self.model, self._list.callbacks)
            if internals.BACKEND != "tensorflow" and (example := feed.example()) is not None:
                internals.symbolic_build(self.model)(data_batch=example)
            root = present_root(self.root)
            self._has_unbuilt = spreading.spread_layer_state(self.model, root)
        return True

    def _new_feed(self) -> Feed | None:
        """Of the call of `fit` or `evaluate` that has just begun, if one has."""
        reference, self.replica.source = self.replica.source, None
        source = reference and reference()
        is_new = source and internals.running_epoch(source) is None
        return Feed(source, self.replica.runner) if is_new else None

    def _forget_first_epoch(self) -> int | None:
        first, self._first_epoch = self._first_epoch, None
        if first is not None:
            internals.initial_epoch.set(self.model, None)
        return first

    def _after_call(self, name: str) -> None:
        self._require_called(name)
        if self._fitting or self._testing:
            self.replica.runner.after_call()

    def _require_called(self, name: str) -> None:
        if self.active and name in self.replica.next_calls:
            raise internals.changed(f"its loop has not called the model's {name}")

    def _guarded(self, handler: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return handler(*arguments)
        except native.ENDS:
            raise
        except BaseException as error:
            self._fitting = self._testing = False
            self.replica.next_calls.clear()
            if isinstance(error, native.ERRORS):
                self._job.check()
            raise

    def _begin_steps(self) -> int | None:
        self.protocol.start_epoch(lambda: ([], datasets.identity_of(self._feed.x)))
        if self._feed.follow():
            self._list.set_params({**self.params, "steps": self._feed.length})
        return self.protocol.skipped_batches()

    def _train(self, iterator: Any) -> Any:
        lacks_a_step, self._lacks_a_step = self._lacks_a_step, False
        try:
            logs = self.protocol.step(self._start_epoch(iterator))
        except StopIteration:
            if not lacks_a_step:
                raise
            hooks.NextCalls(self._list).set("on_train_batch_end", lambda *_: None)
            return {}
        return self.model.get_metrics_result() if logs is None else logs

    def _start_epoch(self, iterator: Any) -> Any:
        """Returns what to use in its place."""
        protocol = self.protocol
        if protocol.started:
            if not protocol.in_epoch:
                protocol.start_epoch(tuple)
            return iterator
        batch, rest = self._first_batch(True, iterator)
        self._loop.follow_function()
        guard.supervise(self.model.weights)
        protocol.start_epoch(lambda: tuple(map(datasets.identity_of, (batch, self._feed.x))))
        return _put_back(batch, rest)

    def _start_evaluation(self, iterator: Any) -> Any:
        if self.protocol.started:
            return iterator
        batch, rest = self._first_batch(False, iterator)
        self.protocol.start_evaluation()
        return _put_back(batch, rest)

    def _test(self, iterator: Any) -> Any:
        iterator = self._start_evaluation(iterator)
        function, count = self.model.test_function, self.model.steps_per_execution
        if (log := step.log(function)) and not self._test_batches:
            log.restart()
        logs = self._loop.test(function, iterator)
        self._test_batches += count
        if log:
            log.after_steps(count)
        return logs

    def _first_batch(self, trains: bool, iterator: Any) -> tuple[Any, Iterator[Any]]:
        """Returns that, or None, and the rest of its call, once the model has all its variables."""
        batch = next(batches := self.replica.runner.singles(iterator), None)
        if batch is None or not all(layer.built for layer in self.replica.layers()):
            self._build(trains, getattr(iterator, "element_spec", None) if batch is None else batch)
        else:
            self._spread_built_layers()
        return batch, batches

    def _build(self, trains: bool, batch: Any) -> None:
        model = self.model
        native.build(model, step.for_tracing(model, trains), self.replica.optimizers(), batch)
        self._spread_built_layers()

    def _spread_built_layers(self) -> None:
        if self._has_unbuilt:
            self._has_unbuilt = False
            spreading.spread_layer_state(self.model, present_root(self.root))

    def _results(self, plain: Any, logs: Logs) -> Any:
        def merge(function: Any, batches: int) -> Logs | None:
            if not self.merges_metrics or self._job.alone:
                return None
            own = plain(logs) if batches else {}
            return metrics.merge(self.replica, step.log(function), own, batches)

        with contextlib.suppress(StopIteration):  # On torch, Keras makes no call without a batch.
            (self._start_evaluation if self._testing else self._start_epoch)(iter(()))
        if not self._testing:
            if (earlier := self.protocol.logs_before_resuming()) is not None:
                logs = earlier or metrics.plain(self.model.get_metrics_result())
            merged = self.protocol.finish_training(lambda n: merge(self.model.train_function, n))
        else:
            merged = self.protocol.finish_evaluation(
                Phase.VALIDATED if self._fitting else Phase.EVALUATED,
                lambda: merge(self.model.test_function, self._test_batches),
            )
        return merged or plain(logs)


class _Last(keras.callbacks.Callback):
    """Runs after all other callbacks, and so sees what they have decided."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver = driver

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self._driver.active:
            self._driver.before_fit()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._driver.hook_next_calls("train_function")

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._driver.hook_next_calls("test_function")

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._driver.hook_next_calls()

    on_train_batch_end = on_test_begin = on_test_batch_end = on_epoch_begin

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._driver.after_epoch(epoch)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._driver.after_fit()


def _unannounced(plain: Any, logs: Logs) -> None:
    raise internals.changed(f"its loop has not called the model's {internals.symbolic_build.name}")


def _put_back(batch: Any, rest: Iterator[Any]) -> Iterator[Any]:
    if batch is None:
        raise StopIteration
    return itertools.chain([batch], rest)
