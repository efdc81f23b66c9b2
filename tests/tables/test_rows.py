"""Keys, first values, admission, eviction and the lazy optimizers, beside a few lines of NumPy."""

import collections
import gc

import keras
import numpy as np
import pytest
from harness import models
from harness.models import Together
from harness.tables import KEYS, WIDTH, clicks, matrix, stored, wide_integers

import kps

EXTREMES = [0, -1, 1, 2**32, 2**32 + 1, 2**53 + 1, 2**53, 2**63 - 1, -(2**63), -(2**32)]


@pytest.fixture(autouse=True)
def fresh():
    models.reset()


def summing(table, optimizer, length=3, **options):
    """Predicts the sum of its keys' rows, so that the gradient is easy to state."""
    keys = keras.Input((length,), dtype="int64")
    model = keras.Model(keys, keras.ops.sum(table(keys), 1))
    model.compile(optimizer, "mse", **options)
    return model


def gradients_of(rows, x, y):
    errors, total = 2 * (rows[x].sum(1) - y) / y.size, np.zeros_like(rows)
    np.add.at(total, x, errors[:, None])
    return np.unique(x), total[np.unique(x)]


def adam(row, m, v, g, step):
    m, v = 0.8 * m + 0.2 * g, 0.99 * v + 0.01 * g * g
    rate = 0.1 * np.sqrt(1 - 0.99**step) / (1 - 0.8**step)
    return row - rate * m / (np.sqrt(v) + 1e-5), m, v


def ftrl(power):
    def update(row, n, z, g, step):
        """McMahan et al., 2013, with shrinkage."""
        n = np.where(n == 0, 0.2, n)
        after = n + g * g
        z = z + g + 2 * 0.03 * row - (after**power - n**power) / 0.1 * row
        return -(z - np.clip(z, -0.01, 0.01)) / ((0.5 + after**power) / 0.1 + 2 * 0.02), after, z

    return update


def clipped_sgd(row, a, b, g, step):
    return row - 0.1 * np.clip(g, -0.02, 0.02), a, b


OPTIMIZERS = {
    "adam": (lambda: keras.optimizers.Adam(0.1, 0.8, 0.99, 1e-5), adam),
    "ftrl": (lambda: keras.optimizers.Ftrl(0.1, -0.5, 0.2, 0.01, 0.02, 0.03, 0.5), ftrl(0.5)),
    "ftrl_0.7": (lambda: keras.optimizers.Ftrl(0.1, -0.7, 0.2, 0.01, 0.02, 0.03, 0.5), ftrl(0.7)),
    "clipvalue": (lambda: keras.optimizers.SGD(0.1, clipvalue=0.02), clipped_sgd),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_changes_just_the_rows_of_the_step(pool, name):
    (make, update), x = OPTIMIZERS[name], clicks()[0]
    y = np.random.default_rng(1).normal(size=(len(x), WIDTH)).astype("float32")

    def train():
        table = kps.layers.ShardedEmbedding(KEYS, WIDTH, weights=matrix())
        Together().fit(summing(table, kps.DistributedOptimizer(make())), x, y)
        return table.get_weights()

    state = np.stack([matrix().astype("float64"), *np.zeros((2, KEYS, WIDTH))])
    for step, batch in enumerate(np.split(np.arange(len(x)), 6), 1):
        used, gradients = gradients_of(state[0], x[batch], y[batch])
        state[:, used] = update(*state[:, used], gradients, step)
    models.assert_close(pool.run(train, servers=2)[1], state[:1])


def test_any_int64_is_a_key_and_only_training_makes_rows(pool):
    x = np.array(EXTREMES * 4)[:, None]
    y = np.repeat(np.arange(len(x))[:, None] % len(EXTREMES), WIDTH, 1).astype("float32")

    def train():
        with wide_integers():
            table = kps.layers.ShardedEmbedding(None, WIDTH)
            model = summing(table, kps.DistributedOptimizer(keras.optimizers.SGD(8.0)), 1)
            before = model.predict(x + 2 * (x < 5), verbose=0), model.evaluate(x, y, verbose=0)
            counts, unseen = [table.count_rows()], table.read_rows([77])
            Together().fit(model, x, y, epochs=6, validation_data=(x // 3, y))
            return before, [*counts, table.count_rows()], stored(table), unseen

    _, counts, rows, unseen = pool.run(train, servers=2)[0]
    assert counts == [0, len(EXTREMES)] and 0 < np.abs(unseen).max() <= 0.05
    models.assert_close([rows[key] for key in EXTREMES], y[: len(EXTREMES)], 1e-3)


@pytest.mark.parametrize("servers", [0, 2])
def test_admission_and_eviction(pool, servers):
    x = np.random.default_rng(0).zipf(1.2, (160, 3)) % 60

    def train():
        table = kps.layers.ShardedEmbedding(KEYS, WIDTH, "ones", min_count=3, max_rows=12)
        model = summing(table, kps.DistributedOptimizer(keras.optimizers.SGD(0.1)))
        Together().fit(model, x, np.zeros((len(x), WIDTH)))
        return stored(table)

    rows, seen, used_in = np.ones((KEYS, WIDTH)), collections.Counter(), {}
    for step, batch in enumerate(np.split(x, 20)):
        seen.update(key for key in batch.flat if key not in used_in)
        for key, gradient in zip(*gradients_of(rows, batch, np.zeros((8, WIDTH))), strict=True):
            if key in used_in or seen[key] >= 3:
                rows[key], used_in[key], seen[key] = rows[key] - 0.1 * gradient, step, 0
        for key in sorted(used_in, key=lambda key: (used_in[key], key))[:-12]:
            rows[key] = 1
            del used_in[key]
    found = pool.run(train, servers=servers)[1]
    assert found.keys() == used_in.keys() and len(found) == 12
    models.assert_close(list(found.values()), rows[list(found)])


def test_a_large_table_stays_within_max_rows_and_keeps_the_recent():
    table = kps.layers.ShardedEmbedding(10**6, WIDTH, max_rows=50_001)
    model = summing(table, "sgd", 1)
    for keys in np.split(np.arange(100_000), 10):
        model.train_on_batch(keys[:, None], np.zeros((len(keys), WIDTH)))
    kept = np.array(sorted(stored(table)))
    assert table.count_rows() == len(kept) == 50_001
    assert kept[0] >= 40_000 and np.array_equal(kept[-40_000:], np.arange(60_000, 100_000))


@pytest.mark.parametrize(
    "name", ["uniform", "random_normal", "truncated_normal", "glorot_uniform", "he_normal", "ones"]
)
def test_first_values_are_drawn_as_keras_draws_them(name):
    ours = kps.layers.ShardedEmbedding(4000, 50, name).get_weights()[0]
    theirs = keras.ops.convert_to_numpy(keras.initializers.get(name)((4000, 50)))
    levels = [0.005, 0.1, 0.3, 0.5, 0.7, 0.9, 0.995]
    np.testing.assert_allclose(
        np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.06 * theirs.std()
    )
    if name != "ones":
        assert abs(np.corrcoef(ours[:-1].ravel(), ours[1:].ravel())[0, 1]) < 0.01


def test_workers_fill_one_table_together_and_any_reads_it(pool):
    keys = np.random.default_rng(0).choice(2**31, 300_000, replace=False)
    rows = np.random.default_rng(1).normal(size=(len(keys), 32)).astype("float32")

    def fill():
        table = kps.layers.ShardedEmbedding(2**31, 32, min_count=5, replicas=2)
        table.write_rows(*kps.shard((keys, rows)))
        kps.barrier()
        batches = list(table.iter_rows(70_000))
        found, theirs = map(np.concatenate, zip(*batches, strict=True))
        assert np.array_equal(theirs[np.argsort(found)], rows[np.argsort(keys)])
        assert np.array_equal(table.read_rows(keys.reshape(3, -1)), rows.reshape(3, -1, 32))
        if kps.rank() == 0:  # One lookup of more than a frame holds, after the other has left.
            assert np.array_equal(keras.ops.convert_to_numpy(table(keys)), rows)
        return [len(batch[0]) for batch in batches], table.count_rows()

    for layout in ({}, {"servers": 2, "transport": "tcp"}):
        assert pool.run(fill, **layout) == [([70_000] * 4 + [20_000], len(keys))] * 2


def test_rows_are_freed_with_their_layer(pool):
    def fill():
        kept, dropped = (kps.layers.ShardedEmbedding(KEYS, WIDTH) for _ in range(2))
        kept.write_rows([1, 2, 3], np.ones((3, WIDTH)))
        dropped.write_rows(range(KEYS), matrix())
        del dropped
        gc.collect()
        count = kept.count_rows()
        kps.shutdown()
        with pytest.raises(kps.ConfigError, match=r"use or save it before kps\.shutdown"):
            kept.read_rows([1])
        return count

    assert pool.run(fill, servers=1) == [3, 3]
    assert "It held 3 rows" in pool.server_logs[0]
