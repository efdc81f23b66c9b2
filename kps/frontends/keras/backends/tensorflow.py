"""`Native` for TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.tensorflow import iterators, missing, reductions
from kps.ops.tensorflow import backend as backend
from kps.ops.tensorflow import exchange
from kps.ops.tensorflow.gpu_check import check
from kps.runtime import session

ERRORS, WIDE = (tf.errors.OpError,), "float64"
Analysis, signature, filled, gpu_check = (
    reductions.Analysis,
    reductions.specs_of,
    missing.filled,
    check,
)
_ASSIGNS_IN_BUILD = (
    "%s sets its state when it is built, but Keras builds it in a trace that never runs, so that "
    "state would be lost.\n  Build the model, and call optimizer.build(model.trainable_weights) "
    "before fit."
)


class Runner:
    def __init__(self, model: Any) -> None:
        self._model = model

    def find_variables_again(self) -> None:
        pass

    def open(self, iterator: Any) -> Any:
        if isinstance(iterator, tf.data.Iterator):
            iterators.end_in_background(iterator)
        return iterator

    def call(self, function: Any, trains: bool, batches: Any) -> Any:
        if isinstance(batches, tf.data.Iterator | tf.distribute.DistributedIterator):
            return function(batches)
        if not (found := list(self.singles(batches))):
            raise StopIteration
        return function(iter(found))

    def singles(self, iterator: Any) -> Iterator[Any]:
        # Those of older TensorFlows do not end as a Python iterator does.
        with contextlib.suppress(StopIteration, tf.errors.OutOfRangeError):
            for _ in range(self._model.steps_per_execution):
                yield next(iterator)


class Tape(tf.GradientTape):
    def __init__(self) -> None:
        super().__init__(watch_accessed_variables=False)

    def watch(self, value: Tensor) -> Tensor:
        super().watch(value)
        return value

    def slopes(self, total: Tensor, values: list[Tensor], again: Any) -> list[Tensor]:
        return list(self.gradient(total, values, unconnected_gradients="zero"))


class Rows:
    def __init__(self, capacity: int, width: int) -> None:
        with tf.init_scope():  # A tf.Variable would have the step traced twice.
            self._buffer = ResourceVariable(tf.zeros([capacity, width]), False)
            self._written = ResourceVariable(0, False, dtype=tf.int64)
        self._read = 0

    def append(self, numbers: Sequence[Tensor]) -> None:
        floats = (tf.cast(number, tf.float32) for number in numbers)
        row = tf.stack([tf.reduce_mean(each) if each.shape.rank else each for each in floats])
        place = self._written.assign_add(1) % self._buffer.shape[0]
        self._buffer.scatter_update(tf.IndexedSlices(tf.stop_gradient(row), place))

    def drain(self) -> Array:
        written, buffer = (np.asarray(memoryview(_read(v))) for v in (self._written, self._buffer))
        before, self._read = self._read, int(written)
        places = np.arange(max(before, self._read - len(buffer)), self._read) + 1
        rows: Array = buffer[places % len(buffer)]
        return rows


def hooked_step(model: Any, trains: bool, wrap: Any, _: Any) -> tuple[Any, Any]:
    step = wrap(plain := model.train_step if trains else model.test_step)
    return step, step.run if model.distribute_strategy.num_replicas_in_sync == 1 else plain


def refuse_replicas(model: Any) -> None:
    exchange.refuse_replicas(model.distribute_strategy)


def set_training(model: Any, training: bool) -> None:
    pass


def check_jit(model: Any, updates: bool) -> bool:
    if exchange.works_in_xla(updates) or not model.jit_compile:
        return False
    model.jit_compile = False
    return True


def spec_of(source: Any, x: Any) -> Any:
    def of_any_length(spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
            return spec
        return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)

    spec = internals.dataset(source).element_spec
    return spec if isinstance(x, tf.data.Dataset) else tf.nest.map_structure(of_any_length, spec)


def build(model: Any, step: Any, optimizers: list[Any], batch: Any) -> None:
    optional = (tf.experimental.Optional, tf.OptionalSpec)
    batch = tf.nest.map_structure(lambda x: None if isinstance(x, optional) else x, batch)

    def rehearse(data: Any) -> Any:
        with tf.variable_creator_scope(_create_at_once):
            return step(data)

    try:
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers if model.run_eagerly else ():
                stack.enter_context(hooks.around(optimizer, "build", _at_once))
            tf.function(rehearse, autograph=False).get_concrete_function(batch)
    except Exception as error:
        # Code that is meant to run eagerly may not be traceable. A forward pass has to do.
        if not model.run_eagerly or isinstance(error, ConfigError):
            raise
        x = keras.utils.unpack_x_y_sample_weight(getattr(batch, "batch", batch))[0]
        model(tf.nest.map_structure(_example, x), training=False)


def watch_build(optimizer: Any) -> None:
    def watched(plain: Any, *args: Any, **kwargs: Any) -> None:
        graph = tf.compat.v1.get_default_graph()
        known = len(graph.get_operations())
        plain(*args, **kwargs)
        added = graph.get_operations()[known:] if tf.inside_function() else ()
        if any(op.type.startswith("Assign") for op in added) and session.has_peers():
            raise session.current().fail(ConfigError(_ASSIGNS_IN_BUILD % type(optimizer).__name__))

    vars(optimizer)["build"] = functools.partial(watched, optimizer.build)


def seeds() -> list[Any]:
    return []


def copies(variables: list[Any]) -> list[Tensor]:
    return [_read(variable.value) for variable in variables]


def _read(variable: Any) -> Tensor:
    """Takes a fifth of the time of `read_value`."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def is_constant(value: Any) -> bool:
    is_dense = isinstance(value, tf.Variable | tf.Tensor)
    return is_dense and not tf.is_symbolic_tensor(value) and value.dtype != tf.string


def rows_in(batch: Any) -> Tensor:
    for leaf in keras.tree.flatten(batch):
        if isinstance(leaf, tf.RaggedTensor):
            return tf.cast(leaf.nrows(), tf.float32)
        if len(getattr(leaf, "shape", ())):
            return tf.cast(tf.shape(leaf)[0], tf.float32)
    return tf.constant(1.0)


def size(tensor: Tensor) -> Tensor:
    return tf.cast(tf.size(tensor, tf.int64), tf.float32)


def cond(condition: Tensor, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    return tf.cond(condition, yes, lambda: tf.nest.map_structure(tf.convert_to_tensor, no()))


def counter() -> Any:
    with tf.init_scope():
        return tf.Variable(0, dtype=tf.int64, trainable=False)


def sample(variables: list[Any], strides: list[int]) -> Tensor:
    flat = (tf.reshape(tf.convert_to_tensor(variable), [-1]) for variable in variables)
    return tf.concat([tf.cast(x[::n], tf.float32) for x, n in zip(flat, strides, strict=True)], 0)


keeping_weights = contextlib.nullcontext


def is_due() -> bool:
    return True


def start_early(*_: Any) -> None:
    return None


outside_traces, value_of = tf.init_scope, tf.convert_to_tensor
memory_of = drop_pieces = owns_gradients = give_back = start_early


def piece(weight: Any, count: int) -> Any:
    name = weight.name.rpartition("/")[2]
    return keras.Variable("zeros", (count,), weight.dtype, trainable=False, name=name)


def fill_piece(variable: Any, value: Tensor) -> None:
    variable.assign(value)


def apply_now(optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> None:
    optimizer.apply(gradients, weights)


def watch_sums(
    model: Any, data: Any, variables: list[Any], keep: Any, stack: contextlib.ExitStack
) -> None:
    graph = tf.compat.v1.get_default_graph()
    tape = stack.enter_context(tf.GradientTape(persistent=True, watch_accessed_variables=False))

    def assign(variable: Any, held: Any, plain: Any, value: Any) -> Any:
        if tf.is_tensor(value) and tf.compat.v1.get_default_graph() is graph:
            with tape.stop_recording():
                kept = tape.gradient(value, held, unconnected_gradients="zero")
            keep(variable, tf.convert_to_tensor(kept))
        return plain(value)

    for variable in variables:
        # Within a layer of mixed precision, `value` would be a cast of this.
        tape.watch(held := variable.value)
        handler = functools.partial(assign, variable, held)
        stack.enter_context(hooks.around(variable, "assign", handler))


def _at_once(build: Any, *args: Any, **kwargs: Any) -> Any:
    # An optimizer may also assign when it is built, which an eager step would not lose.
    with tf.init_scope():
        return build(*args, **kwargs)


def _create_at_once(create: Any, **options: Any) -> Any:
    # TensorFlow would give them their first values only after the trace.
    if tf.is_symbolic_tensor(options.get("initial_value")):
        return create(**options)
    with tf.init_scope():
        return create(**options | {"experimental_enable_variable_lifting": False})


def _example(value: Any) -> Any:
    if not isinstance(value, tf.TensorSpec):
        return value
    return tf.zeros([1 if size is None else size for size in value.shape], value.dtype)
