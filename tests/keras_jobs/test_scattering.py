"""`alltoall` and `reducescatter` in TensorFlow's graphs, and in a model."""

import keras
import numpy as np
import pytest
from harness.models import BATCH, MODES, Together, check_like_one_process, data, mlp, state

import kps
from kps.frontends.optional import tf

WAYS = {
    "eager": lambda function: function,
    "graph": lambda function: tf.function(function),
    "any length": lambda f: tf.function(f, input_signature=[tf.TensorSpec([None, 2], "float64")]),
    "xla": lambda function: tf.function(function, jit_compile=True),
}


def numbers(rank, rows, seed=0):
    return np.random.default_rng([rank, seed]).normal(size=(rows, 2))


def with_gradient(way, collective, x, upstream):
    def both(given):
        with tf.GradientTape() as tape:
            tape.watch(given)
            result = collective(given)
            loss = tf.reduce_sum(result * upstream)
        return result, tape.gradient(loss, given)

    return [each.numpy() for each in WAYS[way](both)(tf.constant(x))]


@pytest.mark.parametrize("way", WAYS)
def test_tensors_of_alltoall(pool, way):
    splits = np.full((3, 3), 9000) if way == "xla" else np.array([[0, 9000, 2], [5, 0, 0], [1] * 3])

    def run():
        own = splits[kps.rank()]
        x, upstream = (
            numbers(kps.rank(), sum(own)),
            numbers(kps.rank(), sum(splits.T[kps.rank()]), 1),
        )
        given = None if way == "xla" else tf.constant(own)
        return with_gradient(way, lambda t: kps.alltoall(t, given), x, upstream)

    for rank, results in enumerate(pool.run(run, 3, transport="tcp")):
        for seed, table in enumerate([splits, splits.T]):
            cut = [np.split(numbers(r, sum(s), seed), np.cumsum(s)) for r, s in enumerate(table)]
            np.testing.assert_array_equal(results[seed], np.vstack([each[rank] for each in cut]))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("rows", "op"), [(2, "sum"), (9001, "mean")])
def test_tensors_of_reducescatter(pool, way, rows, op):
    upstream = numbers(0, rows, 1)

    def run():
        own = np.array_split(upstream, 3)[kps.rank()]
        return with_gradient(
            way, lambda t: kps.reducescatter(t, op=op), numbers(kps.rank(), rows), own
        )

    whole = getattr(np, op)([numbers(rank, rows) for rank in range(3)], axis=0)
    for rank, (result, gradient) in enumerate(pool.run(run, 3)):
        np.testing.assert_allclose(result, np.array_split(whole, 3)[rank], atol=1e-14)
        np.testing.assert_allclose(gradient, upstream / (3 if op == "mean" else 1))


def test_tensors_with_splits_that_cannot_work(pool):
    def run():
        def call(splits):
            return kps.alltoall(tf.ones(4), splits)

        with pytest.raises(TypeError, match="no splits in XLA"):
            tf.function(call, jit_compile=True)(tf.constant([1, 3]))
        with pytest.raises(tf.errors.OpError, match=r"4 rows among 2 workers as \[1,2\]"):
            tf.function(call)(tf.constant([1, 2]))
        return len(call([1, 3]))

    assert pool.run(run) == [2, 6]


class Elsewhere(keras.layers.Dense):
    """Each row is worked on by another worker, as by an expert there."""

    travels = False

    def call(self, x):
        return kps.alltoall(super().call(kps.alltoall(x))) if self.travels else super().call(x)

    def compute_output_spec(self, x):
        return keras.KerasTensor(self.compute_output_shape(x.shape))


def fit_with_travel(side, rows, **options):
    model = mlp(0, layer := Elsewhere(5, "tanh"))
    layer.travels = isinstance(side, Together)
    model.compile(side.wrap(keras.optimizers.SGD(0.1)), "mse", **options)
    side.fit(model, *data(rows), epochs=2)
    return state(model)


@pytest.mark.parametrize("mode", MODES)
def test_model_with_alltoall_trains_like_one_process(pool, mode):
    check_like_one_process(pool, lambda side: fit_with_travel(side, 6 * BATCH, **MODES[mode]))


def test_worker_with_fewer_batches_is_named(pool):
    def train():
        model = mlp(0, layer := Elsewhere(5))
        layer.travels = True
        model.compile(kps.DistributedOptimizer("sgd"), "mse")
        x, y = data(BATCH * (2 + kps.rank()))
        model.fit(x, y, BATCH, callbacks=Together().callbacks(), verbose=0)

    pool.fail(train, kps.MismatchError, "alltoall", "but worker 0", "equally many batches")


@pytest.mark.parametrize("way", WAYS)
def test_tensors_of_a_group_are_those_of_a_job_of_its_members(pool, way):
    def run(ranks=None):
        group = ranks and kps.group(ranks)
        if group and kps.rank() not in group:
            return None
        place, root = (group.rank(), ranks[1]) if group else (kps.rank(), 1)

        def each(x):
            calls = kps.push_pull, kps.allgather, kps.alltoall, kps.reducescatter
            parts = [*(call(x, group=group) for call in calls), kps.broadcast(x, root, group=group)]
            return tf.concat(parts, 0)

        found = with_gradient(way, each, numbers(place, 4), numbers(place, 22, 1))
        return [array.tolist() for array in found]

    first, second = pool.run(run)
    assert pool.run(lambda: run([1, 2]), 3) == [None, first, second]
