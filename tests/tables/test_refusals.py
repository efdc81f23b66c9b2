"""What a sharded table cannot do is refused by name."""

import keras
import numpy as np
import pytest
from harness import models
from harness.models import BACKEND, Together
from harness.tables import KEYS, WIDTH, clicks, matrix, stored, tower, wide_integers
from harness.tasks import KPS, script

import kps
from kps.frontends.optional import tf
from kps.layers import ShardedEmbedding

optimizers = keras.optimizers


class Own(optimizers.SGD):
    pass


@pytest.fixture(autouse=True)
def fresh():
    models.reset()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (optimizers.RMSprop, "RMSprop is not among"),
        (Own, "Own is not among"),
        (optimizers.AdamW, "weight_decay changes every row"),
        (lambda: optimizers.SGD(momentum=0.9), "momentum changes every row"),
        (lambda: optimizers.Adam(global_clipnorm=1.0), "global_clipnorm needs the norm"),
        (lambda: optimizers.Adam(clipnorm=1.0), "clipnorm needs the norm"),
        (lambda: optimizers.Adam(amsgrad=True), "amsgrad is not among"),
        (lambda: optimizers.Adam(use_ema=True), "use_ema changes every row"),
    ],
)
def test_optimizer_that_cannot_run_on_a_server(make, cause):
    model = tower(table := ShardedEmbedding(KEYS, WIDTH))
    model.compile(make(), "mse")
    with pytest.raises(kps.ConfigError, match=rf"{cause}(.|\n)*optimizer=keras"):
        model.fit(*clicks(), verbose=0)
    with pytest.raises(kps.ConfigError, match=cause):
        ShardedEmbedding(KEYS, WIDTH, optimizer=make())
    assert table.count_rows() == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_dim": 0}, "input_dim must be a whole number"),
        ({"output_dim": 2.5}, "output_dim must be a whole number"),
        ({"min_count": 0}, "min_count must be"),
        ({"max_rows": 1e6}, "max_rows must be"),
        ({"replicas": True}, "replicas must be"),
        ({"embeddings_regularizer": "l2"}, "activity_regularizer"),
        ({"embeddings_initializer": "orthogonal"}, "Orthogonal cannot"),
        ({"dtype": "float64"}, "rows are float32"),
        ({"weights": [matrix()[1:]]}, r"has shape \(3000, 4\), but got \(2999, 4\)"),
    ],
)
def test_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        ShardedEmbedding(**{"input_dim": KEYS, "output_dim": WIDTH} | options)


def test_keys_and_rows_that_do_not_fit_change_nothing():
    table = ShardedEmbedding(KEYS, WIDTH, name="users")
    with pytest.raises(ValueError, match="'users' was given the key 3000"):
        table.write_rows([1, KEYS], np.ones((2, WIDTH)))
    with pytest.raises(ValueError, match=r"must be numbers of shape \(2, 4\)"):
        table.write_rows([1, 2], np.ones((2, 3)))
    with pytest.raises(TypeError, match="Keys must be integers"):
        table.read_rows([1.5])
    model = tower(table)
    model.compile("sgd", "mse")
    with pytest.raises(Exception, match="given the key -1, but its keys are 0 to 2999"):
        model.predict(np.array([[1, -1, 2]]), verbose=0)
    assert model.predict(np.array([[1, 0, 2]]), verbose=0).shape == (1, 1)
    assert table.count_rows() == 0


def test_keys_that_would_collide_on_their_way_in():
    if BACKEND != "tensorflow":
        with pytest.raises(kps.ConfigError, match="set_x64_mode"):
            ShardedEmbedding(None, WIDTH)
    with wide_integers():
        model = tower(table := ShardedEmbedding(None, WIDTH), dtype="float32")
        exact = np.array([[1, 2, 2**24 - 1]])
        assert model.predict(exact, verbose=0).shape == (1, 1)
        with pytest.raises(Exception, match=r'as a float(.|\n)*dtype="int64"'):
            model.predict(exact + 2, verbose=0)
    with pytest.raises(ValueError, match="iter_rows"):
        table.to_embedding()


def test_arrays_whose_keys_keras_would_round_or_cut():
    keys = np.array([[1, 2, 2**40 + 5]])
    model = tower(ShardedEmbedding(KEYS, WIDTH), dtype="int32")
    model.compile("sgd", "mse")
    for use in (model, model.predict, lambda x: model.fit(x, np.ones((1, 1)))):
        with pytest.raises(ValueError, match=f"{2**40 + 5}, which Keras would cut to int32"):
            use(keys)
    with wide_integers(), pytest.raises(ValueError, match="would round those to float32"):
        tower(ShardedEmbedding(None, WIDTH), dtype="int64").predict(keys.astype("float64"))


def test_wide_keys_reach_the_table_in_a_direct_call_and_with_no_input():
    keys = np.array([[5], [2**40 + 5], [-(2**50) + 5]])
    with wide_integers():
        (table := ShardedEmbedding(None, 1)).write_rows(keys, rows := [[[1]], [[2]], [[3]]])
        for use in (table, keras.Sequential([table]), keras.Sequential([table]).predict):
            np.testing.assert_array_equal(keras.ops.convert_to_numpy(use(keys)), rows)


def test_write_that_would_lose_written_rows():
    table = ShardedEmbedding(10**6, WIDTH, max_rows=20_000)
    table.write_rows(range(18_000), np.ones((18_000, WIDTH)))
    assert table.count_rows() == 18_000
    with pytest.raises(kps.ConfigError, match="cannot keep all the rows that were written"):
        table.write_rows(range(20_000), np.ones((20_000, WIDTH)))

    # Rows that training has left unused make way, as they do for training.
    model = tower(table := ShardedEmbedding(KEYS, WIDTH, max_rows=3))
    model.compile("sgd", "mse")
    model.train_on_batch(np.array([[1, 2, 3]]), np.ones(1))
    table.write_rows([7, 8, 9], np.ones((3, WIDTH)))
    assert sorted(stored(table)) == [7, 8, 9]


def test_rows_that_the_roots_table_would_replace(pool):
    def train(by_all):
        spare = ShardedEmbedding(KEYS, WIDTH) if kps.rank() == 0 else None  # noqa: F841
        model = tower(table := ShardedEmbedding(KEYS, WIDTH))
        if by_all or kps.rank() == 1:
            table.write_rows([5], np.ones((1, WIDTH)))
        kps.broadcast_variables(model.variables)
        return table.read_rows([5]).tolist()

    assert pool.run(lambda: train(True)) == [[[1] * WIDTH]] * 2
    pool.fail(lambda: train(False), kps.MismatchError, "Rank 1 has written rows")


def test_ways_to_keep_weights_that_would_leave_out_the_rows(tmp_path):
    model = tower(ShardedEmbedding(KEYS, WIDTH))
    model.compile("sgd", "mse")
    stopper = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    with pytest.raises(kps.ConfigError, match="ModelCheckpoint"):
        model.fit(*clicks(), callbacks=[stopper])
    with pytest.raises(ValueError, match=r"Save as \.keras"):
        model.save(tmp_path / "m.h5")
    with pytest.raises(ValueError, match="to_embedding"):
        model.export(tmp_path / "exported")
    with pytest.raises(ValueError, match="set_weights cannot set the rows"):
        model.set_weights(model.get_weights())
    model.layers[0].stand_in.assign_add(np.ones(model.layers[0].stand_in.shape, "float32"))
    with pytest.raises(Exception, match="only stands for the rows"):
        model.predict(clicks()[0], verbose=0)


@pytest.mark.parametrize(
    ("options", "inner", "cause"),
    [
        ({"mode": "async"}, {}, 'mode="async"'),
        ({}, {"gradient_accumulation_steps": 2}, "gradient_acc"),
    ],
)
def test_ways_to_train(pool, options, inner, cause):
    def train():
        model = tower(kps.layers.ShardedEmbedding(KEYS, WIDTH, optimizer="sgd"))
        model.compile(kps.DistributedOptimizer(keras.optimizers.SGD(**inner), **options), "mse")
        Together().fit(model, *clicks())

    pool.fail(train, kps.ConfigError, f"cannot be trained with {cause}")


def test_forward_overlap_is_turned_off(pool):
    def train():
        model = tower(kps.layers.ShardedEmbedding(KEYS, WIDTH))
        model.compile(kps.DistributedOptimizer("sgd", overlap="forward"), "mse")
        Together().fit(model, *clicks())

    pool.run(train)
    assert "a table's update must be whole" in pool.logs[0]


def test_plain_optimizer_among_several_workers(pool):
    def train():
        model = tower(kps.layers.ShardedEmbedding(KEYS, WIDTH))
        model.compile("sgd", "mse")
        model.train_on_batch(*clicks())

    pool.fail(train, kps.ConfigError, "only a distributed optimizer can train it")


def test_tape_that_is_distributed_or_reuses_a_gradient(pool):
    def gradients(model, wrap):
        with wrap(tf.GradientTape()) as tape:
            total = model(clicks()[0])
        return tape.gradient(total, model.trainable_weights)

    def train():
        gradients(tower(kps.layers.ShardedEmbedding(KEYS, WIDTH)), kps.DistributedGradientTape)

    pool.fail(train, kps.ConfigError, "a distributed tape")
    model, optimizer = tower(ShardedEmbedding(KEYS, WIDTH)), optimizers.SGD()
    optimizer.apply(once := gradients(model, lambda tape: tape), model.trainable_weights)
    with pytest.raises(kps.ConfigError, match="Apply each gradient once"):
        optimizer.apply(once)
    clipped = [tf.clip_by_value(g, -0.01, 0.01) for g in gradients(model, lambda tape: tape)]
    with pytest.raises(kps.ConfigError, match="changed value by value"):
        optimizer.apply(clipped)


def test_server_that_is_out_of_memory_names_the_table(site):
    cluster = site.cluster(worker=1, ps=1)
    server = site.task(cluster, "ps", 0, ["prlimit", f"--data={400 << 20}", *KPS, "server"])
    worker = site.task(cluster, "worker", 0, script("fill_a_table"))
    for task in (worker, server):
        found = task.fails("ps 0 at", "is out of memory for the table 'items'", "Add ps tasks")
        rows, megabytes = found.partition("It holds ")[2].split()[0:6:5]
        assert 100 < int(megabytes) == int(rows) * 1024 // 10**6 < 420
