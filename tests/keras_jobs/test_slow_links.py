"""PowerSGD and `mode="local"` in Keras, against plain Keras and their papers' NumPy."""

import keras
import numpy as np
import pytest
from harness import models, papers
from harness.elastic import await_checkpoints
from harness.models import BATCH, MODES, Together, data

import kps
from kps.compression import Dithering, PowerSGD
from kps.frontends.keras.replica import replica_of
from kps.frontends.optional import tf

APART = {"transport": "tcp"}
RATE, MATRICES = 0.05, [(24, 32), None, None, None]


@pytest.fixture(autouse=True)
def fresh():
    models.reset()


def network(seed=0, *middle):
    return models.mlp(seed, *middle, width=32, features=24)


def with_low_rank(x, y, batch):
    """Plain SGD, whose step shows the gradient."""
    (model := network()).compile(keras.optimizers.SGD(1.0), "mse")
    compress = papers.low_rank(2, MATRICES)
    for start in range(0, len(x), batch):
        before = model.get_weights()
        model.train_on_batch(x[start : start + batch], y[start : start + batch])
        sent = compress([old - new for old, new in zip(before, model.get_weights(), strict=True)])
        model.set_weights([old - RATE * each for old, each in zip(before, sent, strict=True)])
    return model.get_weights()


def check(results, expected, tolerance=1e-4):
    models.assert_same_bits(results)
    models.assert_close(results[0], expected, tolerance)


@pytest.mark.parametrize("mode", MODES)
def test_low_rank_on_uneven_batches(pool, mode):
    x, y = data(40, 24)

    def train():
        model, size = network(kps.rank()), [5, 3][kps.rank()]
        optimizer = keras.optimizers.SGD(RATE)
        options = {"compression": PowerSGD(2), "overlap": "forward"}
        model.compile(kps.DistributedOptimizer(optimizer, **options), "mse", **MODES[mode])
        own = (np.arange(40) % 8 < 5) == (kps.rank() == 0)
        callbacks = Together().callbacks()
        model.fit(x[own], y[own], size, shuffle=False, verbose=0, callbacks=callbacks)
        return model.get_weights()

    check(pool.run(train), with_low_rank(x, y, 8))
    assert "PowerSGD's second exchange" in pool.logs[0] and "drifted" not in pool.logs[0]


@pytest.mark.parametrize("mode", MODES)
def test_factors_of_8_bits_carry_a_gradient_whose_rank_is_below_theirs(pool, mode):
    x, y = (np.concatenate([each] * 4) for each in data(2 * BATCH, 600))

    def change(options=None):
        model, optimizer = models.mlp(0, width=600, features=600), keras.optimizers.SGD(1e-4)
        before = model.get_weights()[0]
        if options:
            model.compile(kps.DistributedOptimizer(optimizer, **options), "mse", **MODES[mode])
            Together().fit(model, x, y)
        else:
            model.compile(optimizer, "mse")
            model.fit(x, y, 2 * BATCH, shuffle=False, verbose=0)
        return [model.get_weights()[0] - before]

    results = pool.run(lambda: change({"compression": PowerSGD(20, bits=8)}), transport="tcp")
    models.assert_same_bits(results)
    (found,), (expected,) = results[0], change()
    assert 1e-3 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.03


def test_low_rank_with_a_loss_scale_that_grows_and_a_step_that_overflows(pool):
    x, y = data(48, 24)

    def train():
        inner = kps.DistributedOptimizer(keras.optimizers.SGD(RATE), compression=PowerSGD(2))
        scaler = keras.optimizers.LossScaleOptimizer(inner, 4.0, dynamic_growth_steps=2)
        (model := network()).compile(scaler, "mse")
        spoilt = y.copy()
        spoilt[17] = 3e38
        Together().fit(model, x, spoilt)
        return model.get_weights()

    kept = np.arange(48) // 8 != 2
    check(pool.run(train), with_low_rank(x[kept], y[kept], 8))


@pytest.mark.parametrize("bits", [32, 8])
def test_low_rank_through_a_step_in_which_no_worker_has_anything_to_count(pool, bits):
    x, y = data(24, 24)
    x[8:16] = 0

    def train(is_plain=False):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Masking(), keras.layers.Dense(40), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((1, 24)), *layers])
        optimizer, arrays = keras.optimizers.SGD(0.01), (x[:, None], y[:, None])
        if is_plain:
            model.compile(optimizer, "mse")
            model.fit(*arrays, 2 * BATCH, shuffle=False, verbose=0)
        else:
            model.compile(kps.DistributedOptimizer(optimizer, compression=PowerSGD(2, bits)), "mse")
            Together().fit(model, *arrays)
        return model.get_weights()

    check(pool.run(train), train(is_plain=True))  # One output, so the gradients have rank 1.


def test_low_rank_of_accumulated_gradients(pool):
    x, y = data(48, 24)

    def train():
        optimizer = keras.optimizers.SGD(RATE, gradient_accumulation_steps=2)
        (model := network()).compile(
            kps.DistributedOptimizer(optimizer, compression=PowerSGD(2)), "mse"
        )
        Together().fit(model, x, y)
        return model.get_weights()

    check(pool.run(train), with_low_rank(x, y, 16))


def test_tapes_share_what_low_rank_has_left_out(pool):
    x, y = data(32, 24)

    def train():
        model, optimizer = network(), keras.optimizers.SGD(RATE)
        for rows, targets in zip(*(np.split(a, 4) for a in kps.shard((x, y))), strict=True):
            with kps.DistributedGradientTape(tf.GradientTape(), compression=PowerSGD(2)) as tape:
                loss = tf.reduce_mean((model(rows) - targets) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return model.get_weights()

    check(pool.run(train), with_low_rank(x, y, 8))


def with_diloco(sites, epochs, batch=(BATCH, BATCH), **options):
    """One round to an epoch. Each site is a plain model with its own Adam."""
    replicas = [network() for _ in sites]
    for model in replicas:
        model.compile(keras.optimizers.Adam(0.01), "mse")

    def train(weights):
        for model, site, size in zip(replicas, sites, batch, strict=True):
            model.set_weights(weights)
            model.fit(*site, size, shuffle=False, verbose=0)
        return [model.get_weights() for model in replicas]

    return papers.diloco(network().get_weights(), epochs, train, **options)


def locally(x, y, *callbacks, epochs=3, compiled=None, **options):
    optimizer = kps.DistributedOptimizer(keras.optimizers.Adam(0.01), mode="local", **options)
    (model := network(kps.rank())).compile(optimizer, "mse", **compiled or {})
    history = Together().fit(model, x, y, *callbacks, epochs=epochs, validation_data=(x, y))
    return model, history.history


@pytest.mark.parametrize("mode", MODES)
def test_local_with_two_workers_on_one_host_and_one_on_another(pool, mode):
    x, y = data(36, 24)

    def train():
        model, history = locally(x, y, compiled=MODES[mode])
        assert history["val_loss"][-1] == pytest.approx(model.evaluate(x, y, verbose=0), 1e-4)
        return model.get_weights()

    results, third = pool.run(train, 3, settings=[{}, {}, APART]), np.arange(36) % 3 == 2
    sites = [(x[~third], y[~third]), (x[third], y[third])]
    check(results, with_diloco(sites, 3, (2 * BATCH, BATCH), shares=[2, 1]))


@pytest.mark.parametrize(("outer", "warns"), [("sgd", True), ("adam", False)])
def test_an_outer_sgd_with_a_rate_for_gradients_is_named(pool, outer, warns):
    def wrap():
        kps.DistributedOptimizer(keras.optimizers.Adam(), mode="local", outer_optimizer=outer)

    pool.run(wrap)
    assert ("The outer SGD has a rate of 0.01" in pool.logs[0]) == warns


def test_local_with_an_outer_optimizer_of_keras_and_low_rank(pool):
    x, y = data(24, 24)

    def train():
        outer = keras.optimizers.SGD(0.7, momentum=0.9, nesterov=True)
        options = {"outer_optimizer": outer, "compression": PowerSGD(2)}
        return locally(x, y, compiled={"steps_per_execution": 2}, **options)[0].get_weights()

    options = {"rate": 0.7, "momentum": 0.9, "compress": papers.low_rank(2, MATRICES)}
    expected = with_diloco([(x[r::2], y[r::2]) for r in range(2)], 3, **options)
    check(pool.run(train, **APART), expected)


def test_local_sends_only_its_rounds_and_learns(pool):
    x = data(1600, 24)[0]
    y = np.tanh(x[:, :1])

    def train():
        model = models.mlp(0, keras.layers.Dense(600, "tanh"), width=600, features=24)
        options = {"mode": "local", "sync_every": 40, "compression": Dithering(7)}
        model.compile(kps.DistributedOptimizer(keras.optimizers.Adam(3e-4), **options), "mse")
        before, loss = kps.stats()["bytes_sent"], model.evaluate(x, y, verbose=0)
        Together().fit(model, x, y, epochs=4)
        assert model.evaluate(x, y, verbose=0) < 0.4 * loss
        assert kps.stats()["bytes_sent"] - before < 800 * 4 * model.count_params() / 50
        return model.get_weights()

    models.assert_same_bits(pool.run(train, **APART))


class StopError(Exception):
    pass


@pytest.mark.parametrize("outer", [None, "adam"])
def test_local_checkpoints_hold_the_shared_model_and_resume_with_more_workers(
    pool, tmp_path, outer
):
    x, y = data(24, 24)

    def interrupt(epoch, logs):
        if epoch == 2:
            raise StopError

    def before():
        ends = []
        note = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
        note.on_epoch_end = lambda *_: ends.append(note.model.get_weights())
        saver = keras.callbacks.ModelCheckpoint(
            tmp_path / f"{kps.rank()}.weights.h5", save_weights_only=True, save_freq=5
        )
        with pytest.raises(StopError):
            locally(
                x,
                y,
                note,
                saver,
                kps.callbacks.BackupAndRestore(tmp_path / "backup"),
                outer_optimizer=outer,
            )
        await_checkpoints()
        return ends, replica_of(note.model).mode().outer_state()

    def after():
        seen = []
        note = keras.callbacks.LambdaCallback()
        note.on_train_batch_end = lambda *_, **__: seen.append(
            replica_of(note.model).mode().outer_state()
        )
        backup = kps.callbacks.BackupAndRestore(tmp_path / "backup")
        return locally(x, y, note, backup, outer_optimizer=outer)[0].get_weights(), seen[0]

    ends, state = pool.run(before, **APART)[0]
    for rank in range(2):  # In the second epoch, whose round has not come.
        (model := network()).load_weights(tmp_path / f"{rank}.weights.h5")
        models.assert_same_bits([model.get_weights(), ends[0]])
    weights, states = zip(*pool.run(after, 3, **APART), strict=True)
    assert "Resuming at epoch 3" in pool.logs[0] and any(each.any() for each in state[0])
    models.assert_same_bits(weights)
    models.assert_same_bits([state[0], *(each[0] for each in states)])


def test_what_local_mode_cannot_do_is_refused(pool):
    x, y = data(8, 24)

    def compiled(*middle):
        (model := network(0, *middle)).compile(kps.DistributedOptimizer("sgd", mode="local"), "mse")
        return model

    pool.fail(lambda: compiled().fit(x, y, verbose=0), kps.ConfigError, "needs fit with", **APART)

    def after_a_fit():
        Together().fit(model := compiled(), x, y)
        with pytest.raises(kps.ConfigError, match="needs fit with"):
            model.train_on_batch(x[:4], y[:4])
        model.fit(x, y, 4, verbose=0)

    pool.fail(after_a_fit, kps.ConfigError, "needs fit with", **APART)
    synchronized = lambda: Together().fit(compiled(kps.layers.SyncBatchNormalization()), x, y)  # noqa: E731
    pool.fail(synchronized, kps.ConfigError, "a step cannot have a collective", **APART)
    with pytest.raises(TypeError, match="outer_optimizer must be a Keras or torch optimizer"):
        kps.DistributedOptimizer("sgd", mode="local", outer_optimizer=0.7)
