"""The update and the next step share a graph, or an XLA computation."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from kps.frontends import hooks
from kps.frontends.keras import internals, step
from kps.frontends.keras.replica import replica_of
from kps.ops.checkers import checked_by_caller
from kps.ops.tensorflow import exchange, scheduling, xla
from kps.runtime import session
from kps.training.strategies import Update
from kps.training.strategies.overlapped import InFlight, Overlapped, room_sizes


def obstacles(model: Any) -> dict[str, Any]:
    return {"eager steps run one thing after another": model.run_eagerly}


class Steps:
    def __init__(self, model: Any, strategy: Overlapped) -> None:
        self._model, self._strategy = model, strategy
        self._train_step = step.for_tracing(model, True)
        self._handles: list[Any] = []  # Variables, which carry them from one step to the next.
        self._in_flight: InFlight | None = None
        self._pending = False
        self._first = internals.make_function(model)(self._step)
        self._next = internals.make_function(model)(self._update_and_step)
        self._update = tf.function(
            self._wait_and_update, autograph=False, jit_compile=model.jit_compile
        )

    def __call__(self, iterator: Iterator[Any]) -> Any:
        # Taken here, because Keras 3.8 would run the update in a step that then finds no batch.
        batches = list(replica_of(self._model).runner.singles(iterator))
        if not batches:
            raise StopIteration
        logs = None if self._pending else self._first(iter([batches.pop(0)]))
        self._pending = self._in_flight is not None
        return self._next(iter(batches)) if batches else logs

    def finish(self) -> None:
        if self._pending:
            self._pending, job = False, session.current()
            with job.explaining(tf.errors.OpError), checked_by_caller():
                self._update()
            job.check()

    def _step(self, data: Any) -> Any:
        with hooks.replaced(self._strategy, "defer", self._start):
            return self._train_step(data)

    def _update_and_step(self, data: Any) -> Any:
        self._wait_and_update()
        with scheduling.waiting_late() if xla.is_tracing() else contextlib.nullcontext():
            return self._step(data)

    def _start(self, update: Update) -> None:
        if exchange.is_tracing_for_gpu():  # There a handle is the memory that is worked in.
            sizes = room_sizes(self._strategy, update.variables)
            self._handles = self._handles or [_variable([n // 4 + 1], tf.float32) for n in sizes]
            self._in_flight = InFlight(self._strategy, update, self._read())
            return
        self._in_flight = InFlight(self._strategy, update)
        with tf.device("CPU"):
            handles = self._in_flight.handles
            self._handles = self._handles or [_variable([], tf.int64, "CPU") for _ in handles]
            for variable, handle in zip(self._handles, handles, strict=True):
                variable.assign(handle, read_value=False)

    def _wait_and_update(self) -> None:
        if self._in_flight:
            self._in_flight.apply(self._read())

    def _read(self) -> list[Any]:
        return [variable.read_value() for variable in self._handles]


def _variable(shape: list[int], dtype: Any, device: str = "") -> Any:
    with tf.init_scope(), tf.device(device):  # A tf.Variable would have the step traced twice.
        return ResourceVariable(tf.zeros(shape, dtype), False)
