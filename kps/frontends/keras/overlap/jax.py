"""The update and the next step share a computation. Handles pass from one to the next."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from kps.frontends import hooks
from kps.frontends.keras import internals, step
from kps.frontends.keras.backends import jax as native
from kps.frontends.keras.replica import replica_of
from kps.ops.checkers import checked_by_caller
from kps.ops.jax import scheduling
from kps.runtime import session
from kps.training.strategies import Update
from kps.training.strategies.overlapped import InFlight, Overlapped, room_sizes


def obstacles(model: Any) -> dict[str, Any]:
    return {"eager steps run one thing after another": model.run_eagerly or not model.jit_compile}


class Steps:
    def __init__(self, model: Any, strategy: Overlapped) -> None:
        self._model, self._strategy, self._runner = model, strategy, replica_of(model).runner
        self._train_step = step.for_tracing(model, True)
        self._in_flight: InFlight | None = None
        self._handles: list[Any] = []  # Of the exchanges in flight.
        self._first = jax.jit(self._step, donate_argnums=0)
        self._next = jax.jit(self._update_and_step, donate_argnums=0)
        self._update = jax.jit(self._updated, donate_argnums=0)

    def __call__(self, state: Any, iterator: Iterator[Any]) -> Any:
        for batch in self._runner.open(iterator):
            state = native.committed(state)
            if self._handles:
                logs, state, handles = self._next(state, self._handles, batch)
            else:
                logs, state, handles = self._first(state, self._rooms, batch)
            self._handles = self._rooms or handles
        return logs, state

    def finish(self) -> None:
        handles, self._handles, job = self._handles, [], session.current()
        if handles:
            with job.explaining(*native.ERRORS), checked_by_caller():
                native.change_state(self._model, lambda state: self._update(state, handles))
                job.settle()
            job.check()

    @functools.cached_property
    def _rooms(self) -> Any:
        """The buffers in which exchanges on a GPU work. They serve as the handles there."""
        if not native.gpu_check.working_ways():
            return []
        sizes = room_sizes(self._strategy, internals.built_for(self._model.optimizer))
        return native.committed([jnp.zeros(size, "uint8") for size in sizes])

    def _step(self, state: Any, handles: list[Any], batch: Any) -> Any:
        def start(update: Update) -> None:
            self._in_flight = InFlight(self._strategy, update, handles if self._rooms else ())

        with hooks.replaced(self._strategy, "defer", start):
            logs, state = native.with_state(self._model, True, self._train_step, state, batch)
        return logs, state, self._in_flight.handles if self._in_flight and not self._rooms else []

    def _updated(self, state: Any, handles: list[Any]) -> Any:
        assert self._in_flight
        return native.with_state(self._model, True, self._in_flight.apply, state, handles)[1]

    def _update_and_step(self, state: Any, handles: list[Any], batch: Any) -> Any:
        def both(kept: Any, data: Any) -> Any:
            return self._step(self._updated(*kept), kept[1], data)

        return scheduling.waiting_late(both, (state, handles), batch)
