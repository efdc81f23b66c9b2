"""Keras's optimizers with `shard_state`, against one process."""

import time

import keras
import numpy as np
import pytest
from harness import one_line, parts
from harness.models import BACKEND, MODES, Alone, Together, data, mlp, reset
from keras import layers, optimizers

import kps
from kps.frontends import hooks
from kps.owners import asking

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, Y = data(37)
X[17, 0] = 0
QUICK = {} if BACKEND == "jax" else {"run_eagerly": True}
STOCK = [
    name
    for name, kind in vars(optimizers).items()
    if isinstance(kind, type) and "update_step" in {n for c in kind.__mro__[:2] for n in vars(c)}
    if name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]


def trained(make, execution=QUICK, prepare=lambda model: model, **first):
    """One kernel is most of the model, so it is cut. The last batch has one row."""
    model = prepare(mlp(0, layers.Dense(3, "tanh"), width=16, **first))
    model.compile(make(), "mse", **execution)
    if BACKEND == "tensorflow":  # ScheduleFreeAdamW needs that.
        model.optimizer.build(model.trainable_weights)
    return parts.outcome(model, model.fit(X, Y, 12, 2, verbose=0, shuffle=False))


def test_every_stock_optimizer(pool):
    assert {"Lamb", "Adafactor", "Nadam", "Ftrl"} <= set(STOCK)

    def script():
        found = {}
        for name in STOCK:
            own = trained(lambda name=name: getattr(optimizers, name)(0.01, clipnorm=0.3))
            found |= {f"{name} {key}": value for key, value in own.items()}
        return found

    one_line.check(pool, script, tolerance=2e-4, shard_state=True)


def scaled():
    inner = optimizers.Adam(0.01, global_clipnorm=0.2)
    return optimizers.LossScaleOptimizer(inner, 1024.0, dynamic_growth_steps=3)


class Overflows(layers.Layer):
    """In the batch with a zero, only the gradient of its one weight is not finite."""

    def build(self, _):
        self.factor = self.add_weight(shape=(1,), initializer="ones")

    def call(self, x):
        return x + 0.01 * keras.ops.sqrt(self.factor * keras.ops.square(x[:, :1]))


def several():
    chosen = optimizers.OptimizerMap(optimizers.Lamb(0.01, global_clipnorm=0.1))
    chosen[".*bias"] = optimizers.Nadam(0.01, use_ema=True)
    return optimizers.MultiOptimizer(chosen)


def decayed():
    optimizer = optimizers.AdamW(0.01, weight_decay=0.5, global_clipnorm=0.1)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return optimizer


def with_lora(model):
    model.layers[0].enable_lora(2)
    model.layers[1].trainable = False
    return model


CASES = {
    "decay": lambda mode: trained(decayed, mode),
    "averages": lambda mode: trained(
        lambda: optimizers.Adam(
            0.01, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3, loss_scale_factor=8.0
        ),
        mode,
    ),
    "accumulation": lambda mode: trained(
        lambda: optimizers.RMSprop(0.01, gradient_accumulation_steps=3, clipnorm=0.1), mode
    ),
    "loss scaling": lambda mode: trained(
        scaled, mode, lambda model: keras.Sequential([keras.Input((6,)), Overflows(), model])
    ),
    "LoRA": lambda mode: trained(lambda: optimizers.Adam(0.01), mode, with_lora),
    "constraint": lambda mode: trained(lambda: "adam", mode, kernel_constraint="unit_norm"),
}
if hasattr(optimizers, "MultiOptimizer"):
    CASES["several"] = lambda mode: trained(several, mode)


@pytest.mark.parametrize("case", CASES)
def test_options(pool, case):
    one_line.check(pool, lambda: CASES[case](QUICK), tolerance=1e-4, shard_state=True)


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("case", ["accumulation", "loss scaling"])
def test_traced(pool, case, mode):
    one_line.check(pool, lambda: CASES[case](MODES[mode]), 2, 1e-4, shard_state=True)


def test_a_worker_holds_its_share_and_sends_no_more(pool):
    def run(shard_state):
        tokens = np.random.default_rng(0).integers(3000, size=(8, 4))
        middle = [layers.Dense(128, "tanh") for _ in range(12)]
        table = layers.Embedding(3000, 32, embeddings_regularizer="l2")
        model = keras.Sequential([table, layers.Flatten(), *middle])
        optimizer = kps.DistributedOptimizer(optimizers.Adam(), shard_state=shard_state)
        model.compile(optimizer, "mse", **QUICK)
        Together().fit(model, tokens, np.ones((8, 128)))
        before = kps.stats()["bytes_sent"]
        model.train_on_batch(tokens, np.ones((8, 128)))
        held = sum(np.prod(v.shape) for v in optimizer.variables) / (2 * model.count_params())
        return held, kps.stats()["bytes_sent"] - before

    held, sent = zip(*pool.run(lambda: run(True), 4, transport="tcp"), strict=True)
    plain = [bytes_sent for _, bytes_sent in pool.run(lambda: run(False), 4, transport="tcp")]
    assert max(held) < 1.03 / 4
    assert sum(sent) < 1.02 * sum(plain)  # The frames' headers differ.


@pytest.mark.parametrize("stops", [False, True])
def test_workers_with_no_more_batches_stand_in(pool, tmp_path, stops):
    def train(side):
        model, lengths = mlp(0, width=16), [1, 6, 4]
        optimizer = optimizers.Adam(0.01, global_clipnorm=0.1)
        together = isinstance(side, Together)
        if together:
            kps.DistributedOptimizer(optimizer, shard_state=True)
        model.compile(optimizer, "mse", **QUICK)

        def change(batch, logs):
            getattr(model, "jax_state_sync", list)()  # Or plain Keras would ignore the new rate.
            optimizer.learning_rate = 0.1 / (1 + batch)
            model.stop_training = stops and batch == 3 and side.rank == (2 if together else 0)

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=change)]
        if side.rank == together:
            path = tmp_path / f"{together}.weights.h5"
            callbacks.append(
                keras.callbacks.ModelCheckpoint(path, save_freq=2, save_weights_only=True)
            )
        rows = [np.array_split(np.arange(2 * n) + 12 * i, n) for i, n in enumerate(lengths)]
        batches = parts.own_batches(side, [[(X[r], Y[r]) for r in own] for own in rows])
        history = model.fit(batches, shuffle=False, verbose=0, callbacks=side.callbacks(*callbacks))
        return parts.outcome(model, history)

    def slowly(plain, *args):
        """The worker with the last batch reaches the end of the epoch before the others call."""
        time.sleep(0.05 * (kps.rank() != 1))
        return plain(*args)

    def run():
        with hooks.around(asking, "start", slowly):
            return train(Together())

    results = pool.run(run, 3)
    reset()
    parts.assert_like(results, train(Alone(1)))
    saved = []
    for together in (True, False):
        (model := mlp(1, width=16)).compile("adam", "mse")
        model.optimizer.build(model.trainable_weights)
        model.load_weights(tmp_path / f"{together}.weights.h5")
        saved.append({i: v.numpy() for i, v in enumerate(model.optimizer.variables)})
    parts.assert_like(saved[:1], saved[1])


class Sign(optimizers.Optimizer):
    """Its rule needs a whole tensor."""

    def build(self, variables):
        super().build(variables)
        self.sums = [self.add_variable_from_reference(each, "sum") for each in variables]

    def update_step(self, gradient, variable, learning_rate):
        total = self.sums[self._get_variable_index(variable)]
        self.assign_add(total, gradient)
        self.assign_sub(variable, learning_rate * total / keras.ops.max(keras.ops.abs(total)))


def test_an_optimizer_of_the_scripts_own(pool):
    one_line.check(pool, lambda: trained(lambda: Sign(0.01)), shard_state=True)


def test_what_cannot_be_divided_is_refused(pool):
    class Counting(Sign):
        def build(self, variables):
            super().build(variables)
            self.total = self.add_variable((), name="total")

    class Joining(Sign):
        def apply(self, *args):
            return super().apply(*args)

    def fit(make, *callbacks):
        kps.distribute(shard_state=True)
        (model := mlp(0)).compile(make(), "mse", **QUICK)
        model.fit(X, Y, verbose=0, callbacks=list(callbacks))
        model.get_state_tree()

    pool.fail(lambda: fit(lambda: Counting(0.1)), kps.ConfigError, "Counting", "'total'")
    pool.fail(lambda: fit(lambda: Joining(0.1)), kps.ConfigError, "its own apply")
    swap, averaging = keras.callbacks.SwapEMAWeights, lambda: optimizers.SGD(use_ema=True)
    pool.fail(lambda: fit(averaging, swap()), kps.ConfigError, "SwapEMAWeights cannot")
    pool.fail(lambda: fit(averaging), kps.ConfigError, "get_state_tree")
