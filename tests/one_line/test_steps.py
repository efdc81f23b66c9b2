"""Models and steps that look at the whole batch, under `kps.distribute()`."""

import contextlib

import keras
import numpy as np
import pytest
from harness import parts
from harness.models import BACKEND, MODES, assert_same_bits, data, mlp
from harness.one_line import check, distributed
from keras import layers, ops

import kps
from kps.frontends.optional import tf
from kps.runtime import session

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, Y = data(22)


def fitted(model, y=Y, x=X, **options):
    options = {"batch_size": 10, "epochs": 2, "shuffle": False, "verbose": 0} | options
    return parts.outcome(model, model.fit(x, y, **options))


class Rows(layers.Layer):
    """Notes how many rows it is given, where a trace knows that."""

    def __init__(self):
        super().__init__()
        self._seen = set()

    def call(self, x):
        self._seen.add(x.shape[0])
        return x


def contrastive(y_true, y_pred):
    """It has one value for each row, which depends on all of them."""
    return (
        ops.logsumexp(ops.matmul(y_pred, ops.transpose(y_true)), axis=1) - (y_true * y_pred)[:, 0]
    )


def correlation(y_true, y_pred):
    a, b = y_true - ops.mean(y_true), y_pred - ops.mean(y_pred)
    return ops.sum(a * b) / ops.sqrt(ops.sum(a * a) * ops.sum(b * b) + 1)


class Median(keras.metrics.Metric):
    """Of the last batch."""

    def __init__(self):
        super().__init__(name="median")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(0.5 * self.value + ops.std(y_pred))

    def result(self):
        return self.value + 0


WHOLE = {
    "dice": lambda: {"loss": keras.losses.Dice()},
    "contrastive": lambda: {"loss": contrastive},
    "function": lambda: {"loss": "mse", "metrics": [correlation]},
    "state": lambda: {"loss": "mse", "metrics": [Median()]},
    "loss as a metric": lambda: {"loss": "mse", "metrics": [keras.losses.Huber()]},
}


@pytest.mark.parametrize("kind", WHOLE)
def test_what_is_no_mean_is_computed_on_the_gathered_outputs(pool, kind):
    def script():
        model = mlp(0, layers.BatchNormalization(), rows := Rows())
        model.add(layers.Activation("sigmoid"))
        model.compile(keras.optimizers.SGD(0.3), **WHOLE[kind](), run_eagerly=BACKEND != "jax")
        forget = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: rows._seen.clear())
        options = {"validation_data": (X[:9], Y[:9] ** 2), "callbacks": [forget]}
        found = fitted(model, (Y > 0) * np.float32(1), **options)
        assert not session.has_peers() or max(rows._seen, default=0) <= 4
        return found

    check(pool, script)


class Centred(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0, keepdims=True)


MIXING = {
    "centred": lambda: Centred(),
    "memory": lambda: parts.Remembering("moving mean", "none"),
    "zero at first": lambda: keras.Sequential(
        [layers.LayerNormalization(), parts.Remembering("total", "none")]
    ),
    "variance": lambda: parts.Penalty(lambda x, *_: ops.var(x)),
}


@pytest.mark.parametrize("kind", MIXING)
def test_a_model_that_mixes_rows_is_not_divided(pool, kind):
    def script():
        model = mlp(0, MIXING[kind]())
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return fitted(model) | {"outputs": model.predict(X, batch_size=8, verbose=0)}

    check(pool, script, n=2, is_divided=False)


def test_stateful_rnn(pool):
    def script():
        keras.utils.set_random_seed(0)
        given = keras.Input((3, 2), batch_size=4)
        model = keras.Sequential(
            [given, layers.SimpleRNN(3, stateful=True, unroll=True), layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        return fitted(model, Y[:20], X[:20].reshape(20, 3, 2), batch_size=4)

    check(pool, script, n=2, is_divided=False)


def gradients(loss_of, weights):
    """Returns a loss and its gradients, as a custom step on this back end gets them."""
    if BACKEND == "torch":
        for weight in weights:
            weight.value.grad = None
        (loss := loss_of()).backward()
        return loss, [weight.value.grad for weight in weights]
    with tf.GradientTape() as tape:
        loss = loss_of()
    return loss, tape.gradient(loss, weights)


def slope(function, x):
    if BACKEND == "torch":
        import torch

        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


class Gan(keras.Model):
    """With noise, a gradient penalty, a sum for a loss, and gradients that it clips itself."""

    def __init__(self):
        super().__init__()
        dense = layers.Dense
        self.maker = keras.Sequential(
            [keras.Input((2,)), dense(4), layers.BatchNormalization(), dense(6)]
        )
        self.critic = keras.Sequential([keras.Input((6,)), dense(4, "tanh"), dense(1)])
        self.seed, self.tracker = keras.random.SeedGenerator(3), keras.metrics.Mean("critic")
        self.built = True

    def compile(self, **options):
        super().compile(**options)
        self.first, self.second = (
            keras.optimizers.SGD(0.1),
            keras.optimizers.Adam(0.01, epsilon=0.1),
        )

    def train_step(self, real):
        rows = ops.shape(real)[0]
        noise = keras.random.normal((rows, 2), seed=self.seed)

        def of_critic():
            fake = self.maker(noise, training=True)
            scores = self.critic(ops.concatenate([real, fake]))
            penalty = ops.mean(ops.square(slope(self.critic, (real + fake) / 2)))
            return ops.mean(scores[rows:]) - ops.mean(scores[:rows]) + penalty

        first, found = gradients(of_critic, weights := self.critic.trainable_weights)
        self.first.apply([ops.clip(each, -0.1, 0.1) for each in found], weights)
        weights = self.maker.trainable_weights
        second, found = gradients(
            lambda: -ops.sum(self.critic(self.maker(noise, training=True))), weights
        )
        self.second.apply(found, weights)
        self.tracker.update_state(ops.stop_gradient(first))
        return {"critic": self.tracker.result(), "maker": ops.stop_gradient(second)}


@pytest.mark.skipif(BACKEND == "jax", reason="Its steps are stateless, as in the next test.")
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_gan(pool, mode):
    def script():
        keras.utils.set_random_seed(0)
        (model := Gan()).compile(**MODES[mode])
        logs = model.fit(X, batch_size=10, epochs=2, shuffle=False, verbose=0).history
        return logs | dict(enumerate(model.get_weights()))

    check(pool, script, tolerance=1e-4)


class Vae(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((6,)), layers.Dense(4, "tanh")])
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(6)])
        self.seed, self.built = keras.random.SeedGenerator(1), True

    def loss_of(self, x):
        mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
        z = mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seed)
        prior = ops.sum(mean**2 + ops.exp(log_variance) - log_variance) / 20
        return ops.mean(ops.sum((self.decoder(z) - x) ** 2, axis=1)) + prior

    def train_step(self, *state_and_x):
        if BACKEND != "jax":
            loss, found = gradients(lambda: self.loss_of(*state_and_x), self.trainable_weights)
            self.optimizer.apply([ops.tanh(each) for each in found], self.trainable_weights)
            return {"loss": loss}
        from jax import value_and_grad

        (trainable, fixed, slots, counted), x = state_and_x

        def loss_of(values):
            variables = self.trainable_variables + self.non_trainable_variables
            with keras.StatelessScope(list(zip(variables, values + fixed, strict=True))):
                return self.loss_of(x), [each.value for each in self.non_trainable_variables]

        (loss, fixed), found = value_and_grad(loss_of, has_aux=True)(trainable)
        found = [ops.tanh(each) for each in found]
        trainable, slots = self.optimizer.stateless_apply(slots, found, trainable)
        return {"loss": loss}, (trainable, fixed, slots, counted)


def test_vae(pool):
    def script():
        keras.utils.set_random_seed(0)
        (model := Vae()).compile(keras.optimizers.SGD(0.1))
        return parts.outcome(model, model.fit(X, batch_size=10, epochs=2, shuffle=False, verbose=0))

    check(pool, script)


def test_subclass_that_is_built_by_its_first_batch_and_two_models(pool):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.inner = layers.BatchNormalization(), layers.Dense(1)

        def call(self, x):
            return self.inner(self.norm(x))

    def script():
        keras.utils.set_random_seed(0)
        scaler = layers.Normalization()
        scaler.adapt(X)
        (first := Net()).compile("sgd", "mse")
        found = fitted(first)
        second = keras.Sequential([scaler, first, layers.Dense(1)])
        second.compile("rmsprop", "mae")
        second.train_on_batch(X, Y)
        found |= {f"second {name}": value for name, value in fitted(second).items()}
        return found | {"again": second.train_on_batch(X, Y)}

    check(pool, script, tolerance=1e-4)


def test_rows_draw_their_own_masks(pool):
    def script():
        model = keras.Sequential(
            [keras.Input((64,)), layers.Dropout(0.5), layers.Dense(1, None, False, "zeros")]
        )
        model.compile(keras.optimizers.SGD(1.0), keras.losses.MeanAbsoluteError("sum"))
        seen = []
        note = keras.callbacks.LambdaCallback(
            on_batch_end=lambda *_, **__: seen.append(model.get_weights()[0])
        )
        model.fit(np.ones((4, 64), "f"), np.full((4, 1), 1e4, "f"), 2, verbose=0, callbacks=[note])
        return np.diff([0 * seen[0], *seen], axis=0)[..., 0]

    first, second = pool.run(distributed(script))[0]
    assert {0, 2, 4} == set(first) == set(second) and (first != second).any()


def with_dropout_and_statistics():
    model = mlp(0, layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3), rows := Rows())
    model.compile(keras.optimizers.SGD(0.1, 0.5), "mse", metrics=["mae"])
    forget = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, *_: n or rows._seen.clear())
    return fitted(model, shuffle=True, callbacks=[forget]), set(rows._seen)


def test_pieces_do_not_depend_on_the_cluster(pool):
    script = distributed(with_dropout_and_statistics, micro_batch_size=3)
    ((alone, _),) = pool.run(script, 1)
    variables = []
    for workers in (2, 3):
        results, seen = zip(*pool.run(script, workers), strict=True)
        parts.assert_like(results, alone)
        assert all(own <= {1, 2, 3} for own in seen)  # The last pieces of batches are short.
        variables.append([value for name, value in results[0].items() if "variable" in name])
    if BACKEND != "jax":  # It has no float64 to add them up in.
        assert_same_bits(variables)
    other = pool.run(distributed(with_dropout_and_statistics, micro_batch_size=5), 1)[0][0]
    assert not np.allclose(other["loss"], alone["loss"])


def test_pieces_refuse_a_loss_of_the_whole_batch(pool):
    def script():
        (model := mlp(0)).compile("sgd", keras.losses.Dice())
        fitted(model)

    pool.fail(distributed(script, micro_batch_size=2), kps.ConfigError, "micro_batch_size", "dice")


@pytest.mark.parametrize("size", [None, 4])
def test_mixed_precision(pool, size):
    def script():
        keras.mixed_precision.set_global_policy("mixed_float16")
        model = mlp(0)
        scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 64.0)
        model.compile(scaler, "mse")
        with contextlib.ExitStack() as stack:
            stack.callback(keras.mixed_precision.set_global_policy, "float32")
            return fitted(model)

    check(pool, script, n=2, tolerance=3e-3, micro_batch_size=size)


def test_compression_is_passed_on(pool):
    def script():
        (model := mlp(0, width=6000)).compile("sgd", "mse")
        return fitted(model)["loss"]

    exact = pool.run(distributed(script), transport="tcp")[0]
    rough = pool.run(distributed(script, compression=kps.compression.FP16()), transport="tcp")[0]
    assert (exact != rough).any() and np.allclose(exact, rough, rtol=1e-2)


def test_a_model_that_a_trial_builds_is_made_of_pieces(pool):
    def script():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([Rows(), layers.Dense(4, "tanh"), layers.Dense(1)])
        model.compile("sgd", "mse")
        return fitted(model)

    check(pool, script, n=2, micro_batch_size=3)


def test_a_table(pool):
    def script():
        keras.utils.set_random_seed(0)
        table = kps.layers.ShardedEmbedding(50, 4)
        model = keras.Sequential([keras.Input((), dtype="int64"), table, layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.3), "mse")
        logs = model.fit(np.arange(22) % 7, Y, 10, 2, 0, shuffle=False).history
        return logs | {"rows": table.read_rows(np.arange(7))}

    parts.assert_like(pool.run(distributed(script), 3), pool.run(script, 1)[0])
