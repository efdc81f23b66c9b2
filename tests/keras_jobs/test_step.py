"""Optimizers and execution modes on several workers, against one plain Keras process."""

import re

import keras
import numpy as np
import pytest
from harness.models import (
    BACKEND,
    BATCH,
    MODES,
    Together,
    assert_same_bits,
    check_like_one_process,
    data,
    mlp,
    state,
)

import kps
from kps.control.placement import host_shares

WRAPPERS = ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
SHIPPED = [
    name
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type)
    and issubclass(kind, keras.optimizers.Optimizer)
    and name not in WRAPPERS
]


def trainer(make_optimizer, steps=6, epochs=1, n=2, layer=None, builds=False, **compile_options):
    def train(side):
        model = mlp(side.rank, **(layer or {}))
        model.compile(side.wrap(make_optimizer()), "mse", **compile_options)
        if builds:
            model.optimizer.build(model.trainable_weights)
        side.fit(model, *data(steps * BATCH * n), epochs=epochs)
        return state(model)

    return train


@pytest.mark.core
def test_twenty_steps_of_adam_give_the_same_bits_for_any_number_of_ps_tasks(pool):
    def train(side):
        model = mlp(side.rank, width=256, features=200)
        model.compile(side.wrap(keras.optimizers.Adam(global_clipnorm=0.5)), "mse")
        side.fit(model, *data(20 * BATCH * 3, features=200))
        return state(model)

    def counted():
        return train(Together()), kps.stats()["bytes_served"]

    reference = check_like_one_process(pool, train, n=3, servers=1)
    for servers in (0, 1, 2):
        results = pool.run(counted, 3, servers=servers, transport="tcp")
        assert_same_bits([reference, *(weights for weights, _ in results)])
        served = [count for _, count in results]
        served += [int(re.search(r"summed (\d+)", log)[1]) for log in pool.server_logs]
        of_worker, of_ps = host_shares(3, servers)
        assert sum(served) >= 20 * 200 * 256 * 4
        shares = [of_worker] * 3 + [of_ps] * servers
        np.testing.assert_allclose(np.divide(served, sum(served)), shares, atol=0.002)


@pytest.mark.parametrize("name", SHIPPED)
def test_every_optimizer(pool, name):
    # Muon orthogonalises with five steps of an iteration that magnifies rounding.
    tolerance = 1e-3 if name == "Muon" else 1e-5
    builds = name == "ScheduleFreeAdamW"  # Keras would lose its state in a trace, so kps refuses.
    train = trainer(lambda: getattr(keras.optimizers, name)(learning_rate=0.01), builds=builds)
    check_like_one_process(pool, train, tolerance=tolerance)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="Needs a newer Keras.")
def test_multi_optimizer(pool):
    def make():
        chosen = {".*bias": keras.optimizers.Adam(0.01)}
        rule = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1), chosen)
        return keras.optimizers.MultiOptimizer(rule)

    check_like_one_process(pool, trainer(make))


class SignDescent(keras.optimizers.Optimizer):
    def build(self, variables):
        super().build(variables)
        self.totals = [self.add_variable_from_reference(v, "total") for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        total = self.totals[self._get_variable_index(variable)]
        self.assign_add(total, gradient)
        self.assign_sub(variable, learning_rate * keras.ops.tanh(10 * total.value))


def decaying_but_not_biases():
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


FEATURES = {
    "subclass": lambda: SignDescent(learning_rate=0.01),
    "schedule": lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 10)),
    "clipnorm": lambda: keras.optimizers.SGD(0.1, clipnorm=0.05),
    "clipvalue": lambda: keras.optimizers.SGD(0.1, clipvalue=0.02),
    "global_clipnorm": lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.05),
    "weight_decay": decaying_but_not_biases,
    "ema": lambda: keras.optimizers.Adam(0.01, use_ema=True, ema_overwrite_frequency=4),
    "static_loss_scale": lambda: keras.optimizers.SGD(0.1, loss_scale_factor=64.0),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_optimizer_features(pool, feature):
    check_like_one_process(pool, trainer(FEATURES[feature], epochs=2))


def test_constraints(pool):
    layer = {"kernel_constraint": keras.constraints.MaxNorm(0.5)}
    weights = check_like_one_process(pool, trainer(keras.optimizers.Adam, layer=layer))
    assert np.linalg.norm(weights[0], axis=0).max() <= 0.5001


@pytest.mark.parametrize("compile_again", [True, False])
def test_optimizer_that_already_has_state(pool, compile_again):
    def train(side):
        model, optimizer = mlp(side.rank), keras.optimizers.Adam(0.01)
        model.compile(optimizer, "mse")
        model.fit(*data(12, seed=5), batch_size=4, shuffle=False, verbose=0)
        wrapped = side.wrap(optimizer)
        assert type(wrapped) is type(keras.optimizers.Adam())
        if compile_again:
            model.compile(wrapped, "mse")
        side.fit(model, *data(32))
        return state(model)

    check_like_one_process(pool, train)


@pytest.mark.core
@pytest.mark.parametrize("steps_per_execution", [1, 4])
@pytest.mark.parametrize("mode", MODES)
def test_execution_modes(pool, mode, steps_per_execution):
    options = MODES[mode] | {"steps_per_execution": steps_per_execution}
    check_like_one_process(pool, trainer(keras.optimizers.Adam, epochs=2, **options))


@pytest.mark.core
@pytest.mark.parametrize("jit", [False, True], ids=["plain", "xla"])
def test_model_with_many_buckets(pool, jit):
    def train(side):
        wide = [keras.layers.Dense(600, activation="tanh") for _ in range(3)]
        model = mlp(side.rank, *wide, width=600)
        model.compile(side.wrap(keras.optimizers.SGD(0.01)), "mse", jit_compile=jit)
        side.fit(model, *data(24))
        return state(model)

    check_like_one_process(pool, train)


@pytest.mark.parametrize("jit", [False, True])
def test_retrace_on_one_worker(pool, jit):
    class Retrace(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            keras.layers.Dense(3)  # Shifts the names that Keras generates, too.
            self.model.train_function = None

    def train(side):
        model = mlp(side.rank)
        model.compile(side.wrap(keras.optimizers.Adam(0.01)), "mse", jit_compile=jit)
        for _ in range(2):
            side.fit(model, *data(24), *([Retrace()] if side.rank else []))
        return state(model)

    check_like_one_process(pool, train)


@pytest.mark.core
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["sequential", "subclassed"])
def test_model_that_is_unbuilt_when_fit_begins(pool, kind, mode):
    class Subclassed(keras.Model):
        def __init__(self, layers):
            super().__init__()
            self.first, self.second = layers

        def call(self, x):
            return self.second(self.first(x))

    def train(side):
        seeded = keras.initializers.GlorotUniform
        layers = [
            keras.layers.Dense(8, "tanh", kernel_initializer=seeded(side.rank)),
            keras.layers.Dense(1, kernel_initializer=seeded(side.rank + 10)),
        ]
        model = keras.Sequential(layers) if kind == "sequential" else Subclassed(layers)
        model.compile(side.wrap(keras.optimizers.Adam(0.01)), "mse", **MODES[mode])
        side.fit(model, *data(16))
        return state(model)

    check_like_one_process(pool, train)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(pool, policy):
    def train(side):
        keras.mixed_precision.set_global_policy(policy)
        plain = keras.optimizers.SGD(0.05)
        if BACKEND != "tensorflow":  # There a worker's half of a batch overflows at 32768.
            plain = keras.optimizers.LossScaleOptimizer(plain, 4096.0)
        return trainer(lambda: plain)(side)

    check_like_one_process(pool, train, tolerance=5e-3)


@pytest.mark.core
@pytest.mark.parametrize("accumulation", [None, 2])
@pytest.mark.parametrize(
    ("scaler", "mode"),
    [
        ("compile", "graph"),
        ("inside", "graph"),
        ("outside", "graph"),
        ("outside", "xla"),
        ("outside", "eager"),
    ],
)
def test_overflow_on_one_worker_skips_the_step_on_all(pool, scaler, mode, accumulation):
    def train(side):
        keras.mixed_precision.set_global_policy(
            "mixed_float16" if scaler == "compile" else "float32"
        )
        plain = keras.optimizers.SGD(0.05, gradient_accumulation_steps=accumulation)
        scaled = keras.optimizers.LossScaleOptimizer
        optimizer = side.wrap(scaled(plain)) if scaler == "inside" else side.wrap(plain)
        model = mlp(side.rank)
        model.compile(scaled(optimizer) if scaler == "outside" else optimizer, "mse", **MODES[mode])
        x, y = data(7 * 2 * BATCH)
        y *= 0.05
        y[2 * 2 * BATCH + 1] = 1e37  # In the third batch of rank 1.
        side.fit(model, x / 10, y)
        assert float(model.optimizer.dynamic_scale.numpy()) == 2**14
        assert int(plain._iterations.numpy()) == 6
        return state(model)

    check_like_one_process(pool, train, tolerance=5e-3 if scaler == "compile" else 1e-5)


@pytest.mark.core
@pytest.mark.parametrize("mode", MODES)
def test_accumulation_carries_over_the_end_of_an_epoch(pool, mode):
    def make():
        return keras.optimizers.Adam(0.01, gradient_accumulation_steps=3, loss_scale_factor=8.0)

    check_like_one_process(pool, trainer(make, steps=5, epochs=2, **MODES[mode]))


@pytest.mark.parametrize("scaled", [False, True])
def test_accumulation_sends_once_in_k_batches(pool, scaled):
    class Meter(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.sent = [*getattr(self, "sent", []), kps.stats()["bytes_sent"]]

    def train():
        model, meter = mlp(0, width=256, features=200), Meter()
        optimizer = keras.optimizers.SGD(1e-3, gradient_accumulation_steps=4)
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
        model.compile(kps.DistributedOptimizer(optimizer), "mse")
        Together().fit(model, *data(8 * 2 * BATCH, features=200), meter)
        return list(np.diff(meter.sent) > 20_000)

    assert pool.run(train) == [[False, False, True, False, False, False, True]] * 2
