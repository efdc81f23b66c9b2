"""`Native` for JAX, where Keras passes a model's state through its steps as an argument.

kps's hooks read and write variables. So within a step they run in a scope that maps the variables
to that state, and between steps the variables hold it.
"""

import contextlib
import functools
import itertools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.frontends import hooks
from kps.frontends.jax import recording
from kps.frontends.keras import internals
from kps.frontends.keras.backends import shaped
from kps.frontends.keras.backends.shaped import (  # noqa: F401
    build,
    drop_pieces,
    piece,
    rows_in,
    sample,
    signature,
    size,
    spec_of,
    watch_build,
)
from kps.ops.jax import backend as _backend
from kps.ops.jax.gpu_check import check
from kps.ops.jax.internals import is_tracing, outside_traces

ERRORS = (jax.errors.JaxRuntimeError,)
WIDE = jax.dtypes.canonicalize_dtype("float64").name
gpu_check, refuse_replicas = check, shaped.refuse_replicas

Groups = list[list[Any]]
_thread = threading.local()


class Analysis(shaped.Analysis):
    recording, isolate = recording, shaped.isolate


class Runner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._groups: dict[bool, tuple[Any, Groups]] = {}  # Finding them walks over all layers.

    def find_variables_again(self) -> None:
        self._groups.clear()

    def call(self, function: Any, trains: bool, batches: Iterator[Any]) -> Any:
        if trains not in self._groups or self._groups[trains][0] is not function:
            self._groups[trains] = function, _groups_of(self._model, trains)
        count, groups = self._model.steps_per_execution, self._groups[trains][1]
        if not (found := list(itertools.islice(batches, count))):
            raise StopIteration
        given = [internals.unstacked(found)] if count > 1 else found
        logs, state = function(_state_of(groups), iter(given))
        _load(groups, state)
        return logs

    def singles(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches

    def open(self, iterator: Any) -> Iterator[Any]:
        for given in itertools.islice(iterator, 1):
            if self._model.steps_per_execution == 1:
                yield given
            elif isinstance(given, type(internals.unstacked([]))):
                yield from given
            else:
                for i in range(int(rows_in(given))):
                    yield jax.tree.map(lambda stack, i=i: stack[i], given)


class Tape(contextlib.nullcontext[None]):
    def watch(self, value: Tensor) -> Tensor:
        return value

    def slopes(self, total: Tensor, values: list[Tensor], again: Any) -> list[Tensor]:
        if len(values) == 1 and total is values[0]:
            return [jnp.ones_like(total)]

        def summed(given: list[Tensor]) -> Tensor:
            with shaped.scratch():
                return jnp.sum(again(given))

        return list(jax.lax.stop_gradient(jax.grad(summed)(jax.lax.stop_gradient(values))))


class Rows:
    def __init__(self, capacity: int, width: int) -> None:
        with outside_traces():
            self._buffer = jax.new_ref(jnp.zeros((capacity, width), "float32"))
        self._written = _Counter()

    def append(self, numbers: Sequence[Tensor]) -> None:
        row = jnp.stack([jnp.asarray(number, "float32").mean() for number in numbers])
        place = self._written.assign_add(1) % self._buffer.shape[0]
        self._buffer[place] = jax.lax.stop_gradient(row)

    def drain(self) -> Array:
        count = int(self._written.assign_add(0))
        self._written.assign(0)
        return np.array(self._buffer[...])[1 : count + 1]


class _Counter:
    def __init__(self) -> None:
        with outside_traces():
            self._ref = jax.new_ref(jnp.int32(0))

    def assign(self, value: int) -> None:
        self._ref[...] = jnp.int32(value)

    def assign_add(self, amount: int) -> Tensor:
        self._ref[...] = value = self._ref[...] + amount
        return value


counter = _Counter


def hooked_step(model: Any, trains: bool, wrap: Any, stack: contextlib.ExitStack) -> Any:
    name = "train_function" if trains else "test_function"
    stack.callback(lambda: setattr(model, name, _committing(getattr(model, name))))
    plain = model.train_step if trains else model.test_step

    def on_variables(data: Any) -> Any:
        groups = _groups_of(model, trains)
        logs, state = plain(_state_of(groups), data)
        for pair in _pairs(groups, state):
            internals.stateless_scope().add_update(pair)
        return logs

    def on_state(state: Any, data: Any) -> Any:
        return with_state(model, trains, step.run, state, data)

    step = wrap(on_variables)
    return step, on_state


def with_state(model: Any, trains: bool, function: Any, state: Any, argument: Any) -> Any:
    """Traces a function that uses variables, and returns its result and the new state."""
    groups = _groups_of(model, trains)
    with keras.StatelessScope(_pairs(groups, state)):
        return function(argument), _state_of(groups)


def change_state(model: Any, function: Callable[[Any], Any]) -> None:
    """Gives the variables what `function` makes of their values, between training steps."""
    groups = _groups_of(model, True)
    _load(groups, function(committed(_state_of(groups))))


def set_training(model: Any, training: bool) -> None:
    pass


def check_jit(model: Any, updates: bool) -> bool:
    check.working_ways()
    return False


def seeds() -> list[Any]:
    return []


def copies(variables: list[Any]) -> list[Tensor]:
    return list(_copied([variable.value for variable in variables]))


@jax.jit
def _copied(arrays: list[Tensor]) -> list[Tensor]:
    return [array.copy() for array in arrays]


def is_constant(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def cond(condition: Tensor, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    return jax.lax.cond(condition, yes, no) if is_tracing() else yes() if condition else no()


def filled(gradients: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return list(gradients)  # JAX gives zeros.


@contextlib.contextmanager
def keeping_weights(model: Any) -> Iterator[None]:
    variables = [*model.variables, *model.metrics_variables] if model.built else []
    before = copies(variables)
    try:
        yield
    except Exception:
        _load([variables], [before])
        vars(model)[internals.jax_state.name] = None
        raise


def is_due() -> Tensor:
    return getattr(_thread, "is_due", True)


def start_early(*_: Any) -> None:
    return None


def value_of(variable: Any) -> Tensor:
    return variable.value


def fill_piece(variable: Any, value: Tensor) -> None:
    variable.assign(value)


memory_of = owns_gradients = give_back = start_early


def apply_now(optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> None:
    groups = [weights, optimizer.variables]
    values, state = _state_of(groups)
    _load(groups, optimizer.stateless_apply(state, gradients, values))


def watch_sums(model: Any, data: Any, variables: list[Any], keep: Any, _: Any) -> None:
    with contextlib.ExitStack() as trial:
        shaped.isolate(model, trial)
        updated = functools.partial(shaped.updated, model, data, variables)
        parts = jax.grad(updated)([variable.value for variable in variables])
    for variable, part in zip(variables, parts, strict=True):
        keep(variable, part)


def _run_if(condition: Tensor, action: Any, otherwise: Any = None) -> None:
    """Runs `action` if `condition` holds. With no `otherwise`, it is computed in any case.

    It must then make no exchange, unless that would be cancelled.
    """
    scope = internals.stateless_scope()
    if not isinstance(condition, jax.core.Tracer):
        return _backend.run_if(condition, action, otherwise or (lambda: None))

    def state_after(chosen: Any) -> Any:
        with shaped.scratch() as inner:
            chosen()
        return inner.state_mapping

    if otherwise:
        branches = (functools.partial(state_after, each) for each in (action, otherwise))
        scope.state_mapping |= jax.lax.cond(condition, *branches)
        return
    # A conditional would copy all that passes through it.
    with hooks.replaced(_thread, "is_due", condition & is_due()):
        changed = state_after(action)
    for key, new in changed.items():
        if new is not (old := scope.state_mapping[key]):
            scope.state_mapping[key] = jnp.where(condition, new, old)


backend = types.SimpleNamespace(**vars(_backend) | {"run_if": _run_if})


def committed(arrays: Any) -> Any:
    """Commits arrays to their device, as those of a step that has a `jax.new_ref` are.

    JAX would compile the step again for each mixture of committed arrays and new ones, such as a
    metric's after a reset.
    """

    def commit(array: Tensor) -> Tensor:
        return array if getattr(array, "committed", True) else jax.device_put(array, array.sharding)

    return jax.tree.map(commit, arrays)


def _committing(function: Any) -> Any:
    return lambda state, batches: function(committed(state), batches)


def _groups_of(model: Any, trains: bool) -> Groups:
    optimizer = [model.optimizer.variables] if trains else []
    own = [model.trainable_variables, model.non_trainable_variables]
    return [*own, *optimizer, model.metrics_variables]


def _state_of(groups: Groups) -> tuple[list[Tensor], ...]:
    return tuple([variable.value for variable in group] for group in groups)


def _pairs(groups: Groups, state: Any) -> list[tuple[Any, Tensor]]:
    return list(zip(itertools.chain(*groups), itertools.chain(*state), strict=True))


def _load(groups: Groups, state: Any) -> None:
    for variable, value in _pairs(groups, state):
        internals.direct_assign(variable)(value)
