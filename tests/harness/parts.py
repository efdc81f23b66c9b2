"""Layers, losses, metrics and steps of the kinds that scripts bring, and a run on given batches."""

import contextlib
import itertools

import keras
import numpy as np
from keras import ops

from harness.models import BACKEND, Together, assert_same_bits
from kps.frontends.optional import tf


def _masked_mean(values, mask):
    weights = ops.cast(mask, values.dtype)
    return ops.sum(values * weights) / ops.maximum(ops.sum(weights), 1)


PENALTIES = {
    "mean": lambda x, mask, gain: ops.mean(x**2),
    "sum": lambda x, mask, gain: 0.05 * ops.sum(x**2),
    "mean of sums": lambda x, mask, gain: 1 - 0.3 * ops.mean(ops.sum(ops.cos(x), axis=-1)),
    "vector": lambda x, mask, gain: 0.05 * ops.sum(x**2, axis=-1),
    "sum over rows": lambda x, mask, gain: ops.sum(x**2) / ops.cast(ops.shape(x)[0], x.dtype) / 9,
    "rows over rows": lambda x, mask, gain: ops.sum(x**2 / ops.cast(ops.shape(x)[0], x.dtype)) / 9,
    "weights": lambda x, mask, gain: ops.sum(gain**2),
    "masked": lambda x, mask, gain: _masked_mean(ops.mean(x**2, axis=-1), mask),
}


class Penalty(keras.layers.Layer):
    def __init__(self, penalty, **options):
        super().__init__(**options)
        self.penalty, self.supports_masking = PENALTIES.get(penalty, penalty), True
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x, mask=None):
        mask = ops.ones_like(x[..., 0]) if mask is None else mask
        self.add_loss(ops.cast(self.penalty(x, mask, self.gain), "float32"))
        return x * self.gain


UPDATES = {
    "moving mean": ("mean", "float32", lambda old, x: 0.5 * old + 0.5 * ops.mean(x)),
    "last mean": ("mean", "float32", lambda old, x: ops.mean(x)),
    "total": ("sum", "float32", lambda old, x: old + ops.sum(x) / 50),
    "moving total": ("sum", "float32", lambda old, x: 0.5 * old + ops.sum(x) / 50),
    "last total": ("sum", "float32", lambda old, x: ops.sum(x) / 50),
    "rows": ("sum", "int32", lambda old, x: old + ops.shape(x)[0]),
    "first row": ("only_first_replica", "float32", lambda old, x: ops.mean(x[0])),
}


class Remembering(keras.layers.Layer):
    """Its output depends on what the batches before this one have left."""

    def __init__(self, kind, aggregation=None, **options):
        super().__init__(**options)
        own, dtype, self.update = UPDATES[kind]
        self.supports_masking = True
        self.memory = self.add_weight(
            shape=(),
            initializer="ones",
            dtype=dtype,
            trainable=False,
            aggregation=aggregation or own,
            name="memory",
        )

    def call(self, x, training=False):
        y = x + 0.1 * ops.sin(ops.cast(self.memory, x.dtype))
        if training:
            self.memory.assign(self.update(self.memory, ops.stop_gradient(x)))
        return y


class Branch(keras.layers.Layer):
    def __init__(self, taken, **options):
        super().__init__(**options)
        self.taken, self.supports_masking = taken, True
        self.gain = self.add_weight(shape=(), initializer="ones", name="gain")

    def call(self, x):
        return x * self.gain if self.taken else x


def reduced_by_itself(y_true, y_pred):
    return ops.mean(ops.square(y_true - y_pred))


def summed_by_itself(y_true, y_pred):
    return 0.1 * ops.sum(ops.square(y_true - y_pred))


def spread_of_errors(y_true, y_pred):
    errors = y_true - y_pred
    return ops.sqrt(ops.mean(ops.square(errors - 0.5 * ops.mean(errors))) + 0.1)


def masked_by_itself(y_true, y_pred):
    losses = keras.losses.sparse_categorical_crossentropy(ops.maximum(y_true, 0), y_pred)
    return _masked_mean(losses, y_true >= 0)


def masked_accuracy(y_true, y_pred):
    hits = ops.cast(ops.cast(ops.argmax(y_pred, -1), y_true.dtype) == y_true, "float32")
    return _masked_mean(hits, y_true >= 0)


class Extreme(keras.metrics.Metric):
    def __init__(self, name, largest=True):
        super().__init__(name=name)
        self.sign = 1 if largest else -1
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        pick, among = (ops.maximum, ops.max) if self.sign > 0 else (ops.minimum, ops.min)
        self.value.assign(pick(self.value, among(y_pred)))

    def reset_state(self):
        self.value.assign(-1e3 * self.sign)

    def result(self):
        # A copy, since plain Keras may else log what the variable holds after validation.
        return self.value + 0


class SmoothedMean(keras.metrics.Metric):
    """Its sums do not start at zero."""

    def __init__(self, name):
        super().__init__(name=name)
        self.total, self.count = (
            self.add_variable((), "ones"),
            self.add_variable((), "ones", "int32"),
        )

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign(ops.sum(y_pred) + self.total)
        self.count.assign_add(ops.size(y_pred))

    def reset_state(self):
        self.total.assign(1)
        self.count.assign(1)

    def result(self):
        return self.total / ops.cast(self.count, "float32")


def with_custom_steps(base, tape=lambda plain: plain):
    """As in Keras's guides."""
    if BACKEND == "jax":
        return _with_stateless_steps(base)

    class Custom(base):
        def train_step(self, data):
            x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
            is_torch = BACKEND == "torch"
            with contextlib.nullcontext() if is_torch else tape(tf.GradientTape()) as recording:
                predictions = self(x, training=True)
                loss = self.compute_loss(x, y, predictions, weights)
                scaled = self.optimizer.scale_loss(loss)
            if is_torch:
                self.zero_grad()
                scaled.backward()
                gradients = [weight.value.grad for weight in self.trainable_weights]
            else:
                gradients = recording.gradient(scaled, self.trainable_weights)
            self.optimizer.apply(gradients, self.trainable_weights)
            self.metrics[0].update_state(loss)
            return self.compute_metrics(x, y, predictions, weights)

        def test_step(self, data):
            x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
            predictions = self(x, training=False)
            self.metrics[0].update_state(self.compute_loss(x, y, predictions, weights))
            return self.compute_metrics(x, y, predictions, weights)

    return Custom


def _with_stateless_steps(base):
    import jax

    class Custom(base):
        def train_step(self, state, data):
            trainable, fixed, slots, counted = state
            x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
            gradient = jax.grad(self.compute_loss_and_updates, has_aux=True)
            gradients, (loss, predictions, fixed, counted) = gradient(
                trainable, fixed, counted, x, y, weights, True, slots
            )
            trainable, slots = self.optimizer.stateless_apply(slots, gradients, trainable)
            with keras.StatelessScope(zip(self.metrics_variables, counted, strict=True)):
                self.metrics[0].update_state(loss)
                logs = self.compute_metrics(x, y, predictions, weights)
                counted = [variable.value for variable in self.metrics_variables]
            return logs, (trainable, fixed, slots, counted)

    return Custom


def with_own_loss(base):
    class Scaled(base):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return 0.7 * super().compute_loss(x, y, y_pred, sample_weight) + 0.2

    return Scaled


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def streamed(batches):
    """Batches of `data`. On TensorFlow their number is not known."""
    if BACKEND != "tensorflow":
        return Batches(batches)
    spec = (tf.TensorSpec((None, 6)), tf.TensorSpec((None, 1)))
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)


def batched(x, y, size):
    if BACKEND == "tensorflow":
        return tf.data.Dataset.from_tensor_slices((x, y)).batch(size)
    return Batches([(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)])


def gradients_of_mse(model, x, y):
    """By the change that one step of plain SGD makes."""
    (twin := keras.models.clone_model(model)).set_weights(model.get_weights())
    twin.compile(keras.optimizers.SGD(1.0), "mse", run_eagerly=True)
    twin.train_on_batch(x, y)
    return list(map(np.subtract, model.get_weights(), twin.get_weights()))


def joined(parts):
    """`parts` has each worker's list of batches."""
    steps = ([batch for batch in step if batch] for step in itertools.zip_longest(*parts))
    return [keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *s) for s in steps]


def own_batches(side, parts):
    return Batches(parts[side.rank] if isinstance(side, Together) else joined(parts))


def outcome(model, history):
    logs = {name: np.array(values) for name, values in history.history.items()}
    model.optimizer.save_own_variables(state := {})  # It is whole also where it is sharded.
    values = [weight.numpy() for weight in model.weights] + list(state.values())
    return logs | {f"variable {i}": value for i, value in enumerate(values)}


def assert_like(results, expected, tolerance=1e-5):
    """All are dicts of arrays: each worker's, and one process's."""
    assert [set(theirs) for theirs in results] == [set(expected)] * len(results)
    assert_same_bits([[theirs[name] for name in expected] for theirs in results])
    wrong = {
        name: (np.ravel(results[0][name])[:4], np.ravel(value)[:4])
        for name, value in expected.items()
        if np.shape(value) != np.shape(results[0][name])
        or not np.allclose(results[0][name], value, tolerance, tolerance)
    }
    assert not wrong, "".join(f"\n{name}: {a}, not {b}" for name, (a, b) in wrong.items())
