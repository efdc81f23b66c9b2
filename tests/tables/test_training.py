"""Training with sharded tables, beside plain Keras in one process."""

import keras
import numpy as np
import pytest
from harness import models
from harness.models import BACKEND, MODES, Alone, Together, check_like_one_process
from harness.tables import (
    KEYS,
    WIDTH,
    Embedding,
    Sharded,
    clicks,
    embedding,
    tables_of,
    three_lookups,
    tower,
    weights,
)

import kps
from kps.frontends.optional import tf


@pytest.fixture(autouse=True)
def fresh():
    models.reset()


def adagrad():
    return keras.optimizers.Adagrad(keras.optimizers.schedules.ExponentialDecay(0.3, 4, 0.5))


def fitted(side, model, optimizer, rows=45, **options):
    """The last batch is short, and not equally so on all workers."""
    model.compile(side.wrap(optimizer), "mse", **options)
    x, y = clicks(rows)
    logs = side.fit(model, x, y, epochs=2, validation_data=side.shard(clicks(seed=1))).history
    return [*weights(model), logs["loss"], logs["val_loss"], model.predict(x, 16, verbose=0)]


@pytest.mark.parametrize(
    ("mode", "servers"), [("graph", 2), ("graph", 0), ("xla", 2), ("eager", 1)]
)
def test_masks_shared_use_and_several_tables(pool, mode, servers):
    def train(side):
        return fitted(side, three_lookups(side), adagrad(), **MODES[mode])

    check_like_one_process(pool, train, servers=servers)
    held = [int(log.partition("It held ")[2].split()[0]) for log in pool.server_logs]
    assert len(held) == servers and all(held)


@pytest.mark.parametrize("mode", MODES)
def test_one_process_needs_nothing_else_of_kps(mode):
    def train(side):
        return fitted(side, three_lookups(side), keras.optimizers.SGD(0.2), **MODES[mode])

    models.assert_close(train(Sharded(2)), train(Alone(2)))


def test_one_worker_keeps_its_rows_on_the_ps_tasks(pool):
    def train(side):
        return fitted(side, tower(embedding(side)), adagrad())

    check_like_one_process(pool, train, n=1, servers=2)
    assert all("It held" in log for log in pool.server_logs)


def test_bits_do_not_depend_on_the_servers(pool):
    def train():
        side = Together()
        return fitted(side, three_lookups(side, replicas=2), keras.optimizers.Adam(0.1))

    layouts = [{}, {"servers": 1}, {"servers": 3}]
    models.assert_same_bits([pool.run(train, **layout)[0] for layout in layouts])


def test_workers_whose_data_ends_early_and_loss_terms_with_their_own_counts(pool):
    def train(side):
        table = embedding(side, activity_regularizer=keras.regularizers.L2(0.1))
        return fitted(side, tower(table), keras.optimizers.SGD(0.2), rows=37)

    check_like_one_process(pool, train, n=3, transport="tcp")
    assert "cannot tell" not in pool.logs[0]


def test_a_summed_loss_and_a_model_with_no_other_weight(pool):
    def train(side):
        keys = keras.Input((3,), dtype="int32")
        model = keras.Model(keys, keras.ops.sum(embedding(side)(keys), (1, 2))[:, None])
        optimizer = side.wrap(keras.optimizers.SGD(0.01, loss_scale_factor=64.0))
        model.compile(optimizer, keras.losses.MeanSquaredError("sum"), steps_per_execution=2)
        side.fit(model, *clicks())
        return [*weights(model), model.optimizer.iterations.numpy()]

    check_like_one_process(pool, train, servers=1)


def test_loss_scaling_skips_the_rows_too_when_one_worker_overflows(pool):
    def train(side):
        model, (x, y) = three_lookups(side), clicks()
        optimizer = keras.optimizers.LossScaleOptimizer(side.wrap(adagrad()), 1024.0, 2)
        model.compile(optimizer, "mse")
        y[17] = np.inf
        side.fit(model, x, y)
        return [*weights(model), optimizer.iterations.numpy(), optimizer.dynamic_scale.numpy()]

    assert check_like_one_process(pool, train, servers=2)[-2] == 5
    models.assert_close(train(Sharded(2)), train(Alone(2)))


def test_a_step_that_another_worker_has_cancelled_changes_no_row(pool):
    def train(side):
        model = three_lookups(side)
        model.compile(side.wrap(adagrad()), "mse")

        def stop(batch, logs):
            model.stop_training = side.rank == 0 and batch == 2

        stopper = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
        side.fit(model, *(part[: 24 if type(side) is Alone else 48] for part in clicks()), stopper)
        return weights(model)

    check_like_one_process(pool, train, servers=2)


def test_own_optimizer_leaves_global_clipping_to_the_other_weights(pool):
    def train(side):
        dense = keras.optimizers.AdamW(0.05, global_clipnorm=0.05)
        if type(side) is Alone:
            model = tower(embedding(side, name="table"))
            chosen = keras.optimizers.OptimizerMap(dense, {".*embeddings": adagrad()})
            return fitted(side, model, keras.optimizers.MultiOptimizer(chosen))
        return fitted(side, tower(embedding(side, optimizer=adagrad())), dense)

    check_like_one_process(pool, train, servers=2)


def test_frozen_tables_stay_and_a_new_optimizer_starts_afresh(pool):
    def train(side):
        model = three_lookups(side)
        first = fitted(side, model, adagrad())
        tables_of(model)[0].trainable = False
        return [*first, *fitted(side, model, adagrad())]

    check_like_one_process(pool, train, servers=1)


class Chained(keras.Model):
    """The second lookup's keys depend on the first one's rows, so no trial can foresee them."""

    def __init__(self, side):
        super().__init__()
        self.first, self.second = embedding(side, 0), embedding(side, 1)
        self.norm = keras.layers.BatchNormalization(synchronized=True)

    def call(self, keys, training=False):
        rows = self.norm(self.first(keys[:, 0]), training=training)
        self.add_loss(0.1 * keras.ops.mean(keras.ops.square(rows - 1)))
        chosen = keras.ops.cast(keras.ops.argmax(rows, -1), "int32") + keys[:, 1] // 2
        return keras.ops.sum(rows * self.second(chosen), -1, keepdims=True)


def test_keys_that_depend_on_rows_in_a_subclassed_model(pool):
    def train(side):
        return fitted(side, Chained(side), keras.optimizers.SGD(0.05), rows=48)

    check_like_one_process(pool, train, servers=2, tolerance=1e-4)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_step_has_one_pull_and_one_push_of_distinct_keys(pool, mode):
    count, frame, order = 6, 48, 160  # Tables, and the bytes of a frame's and an order's head.

    def sent():
        keys = keras.Input((count,), dtype="int32")
        rows = [kps.layers.ShardedEmbedding(9, 2)(keys[:, i]) for i in range(count)]
        model = keras.Model(keys, keras.layers.Dense(1)(keras.layers.Concatenate()(rows)))
        model.compile(kps.DistributedOptimizer("sgd"), "mse", **MODES[mode])
        x, y = np.arange(5000 * count).reshape(-1, count) // count % 2, np.ones(5000)
        marks = []
        for _ in range(3):
            model.train_on_batch(x, y)
            model.layers[-3].read_rows([0])  # The update has been sent by then.
            marks.append(kps.stats()["bytes_sent"])
        return min(np.diff(marks))

    pull, push, commit = 8 + 2 * 4, 24 + 8 + 2 * (4 + 8), 64
    wanted = 3 * frame + count * (3 * order + pull + push + commit) + frame + order + 16
    assert pool.run(sent, n=1, servers=1) == [wanted]


def test_unseeded_workers_take_the_table_of_a_root_that_has_built_another_model(pool):
    def train():
        keras.utils.set_random_seed(kps.rank())
        extra = [kps.layers.ShardedEmbedding(KEYS, WIDTH)] if kps.rank() == 0 else []
        table = kps.layers.ShardedEmbedding(KEYS, WIDTH)
        first = table.get_weights()[0]
        return [first, len(extra), *fitted(Together(), tower(table), adagrad())]

    results = pool.run(train, servers=2)
    assert not np.array_equal(results[0][0], results[1][0])
    plain = Embedding(KEYS, WIDTH, weights=[results[0][0]])
    expected = fitted(Alone(2), tower(plain), adagrad())
    for result in results:
        models.assert_close(result[2:], expected)


def test_tables_that_differ_are_found_without_the_callback(pool):
    def train():
        extra = [kps.layers.ShardedEmbedding(KEYS, WIDTH) for _ in range(kps.rank())]
        model = tower(kps.layers.ShardedEmbedding(KEYS, WIDTH, name="users"))
        model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
        return model.train_on_batch(*clicks()), extra

    pool.fail(train, Exception, "'users' has another table on some worker")


@pytest.mark.parametrize("traced", [False, True])
def test_tape_may_add_and_scale_gradients_and_drop_others(pool, traced):
    def train(side):
        model, optimizer = three_lookups(side), side.wrap(keras.optimizers.SGD(0.1))
        optimizer.build(model.trainable_weights)

        def gradients(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights)))

        def step(x, y):
            gradients(x, y + 5)
            pairs = zip(gradients(x, y), gradients(x[:, ::-1] + 1, y), strict=True)
            optimizer.apply([a + 0.25 * b for a, b in pairs])

        run, (x, y) = tf.function(step) if traced else step, side.shard(clicks())
        for start in range(0, len(x), side.batch):
            run(
                tf.constant(x[start : start + side.batch]),
                tf.constant(y[start : start + side.batch]),
            )
        return weights(model)

    check_like_one_process(pool, train, servers=1)


def test_ragged_keys_and_a_dataset_of_unknown_batches_in_xla():
    def train(side):
        model = three_lookups(side)
        model.compile(adagrad(), "mse", jit_compile=True)
        model.fit(tf.data.Dataset.from_tensor_slices(clicks(700)).batch(300), verbose=0)
        ragged = embedding(side)(tf.ragged.constant([[1, 2], [], [3]]))
        return [*weights(model), ragged.flat_values, ragged.row_splits]

    models.assert_close(train(Sharded(1)), train(Alone(1)))


def test_mixed_precision_keeps_the_rows_in_float32():
    def train(side):
        keras.mixed_precision.set_global_policy("mixed_float16")
        return fitted(side, three_lookups(side), keras.optimizers.SGD(0.1))

    models.assert_close(train(Sharded(2)), train(Alone(2)), 5e-3)


@pytest.mark.skipif(BACKEND != "jax", reason="It is JAX's way to the host from a GPU.")
def test_jax_reaches_the_rows_through_callbacks_too(monkeypatch):
    monkeypatch.setattr("kps.ops.jax.tables.is_on_host", lambda: False)
    sides = Sharded(2), Alone(2)
    models.assert_close(*(fitted(side, three_lookups(side), adagrad()) for side in sides))
