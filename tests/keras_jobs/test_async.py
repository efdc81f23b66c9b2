"""`mode="async"`."""

import threading
import time

import keras
import numpy as np
import pytest
from harness.models import MODES, Together, assert_close, assert_same_bits, data, mlp, state
from harness.tasks import until
from keras import ops

import kps
from kps.frontends.optional import tf


class Sum(keras.layers.Layer):
    """Its gradient does not depend on its weights, so the order of updates does not matter."""

    def build(self, shape):
        self.kernel = self.add_weight((6, 3000), "zeros")
        self.bias = self.add_weight((), "zeros", dtype="float64")

    def call(self, x):
        return ops.sum(ops.matmul(x, self.kernel), 1) + ops.cast(self.bias, "float32")


def summing(optimizer, mode="graph", **options):
    model = keras.Sequential([keras.Input((6,)), Sum()])
    model.compile(
        kps.DistributedOptimizer(optimizer, mode="async", **options), lambda _, y: y, **MODES[mode]
    )
    return model


def rows(rank, count):
    return data(count, seed=rank)[0], np.zeros(count)


def sgd(**options):
    return keras.optimizers.SGD(1.0, **options)


@pytest.mark.parametrize(
    ("mode", "layout", "optimizer"),
    [
        ("graph", {}, sgd),
        ("xla", {"transport": "tcp", "servers": 1}, sgd),
        ("eager", {"settings": [{}, {}, {"transport": "tcp"}]}, sgd),
        (
            "graph",
            {"transport": "tcp"},
            lambda: keras.optimizers.LossScaleOptimizer(
                keras.optimizers.SGD(2.0, gradient_accumulation_steps=2)
            ),
        ),
    ],
)
def test_every_update_counts_once_and_each_epoch_ends_alike(pool, mode, layout, optimizer):
    counts = [4, 12, 8]

    def train():
        model, seen = summing(optimizer(), mode), []
        note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.extend(state(model)))
        model.fit(
            *rows(kps.rank(), counts[kps.rank()]),
            1,
            epochs=2,
            callbacks=Together().callbacks(note),
            verbose=0,
        )
        return [*model.get_weights(), *seen]

    results = pool.run(train, 3, **layout)
    assert_same_bits(results)
    total = sum(rows(rank, count)[0].sum(0) for rank, count in enumerate(counts))
    assert_close(results[0][:2], [np.tile(-2 * total[:, None] / 3, 3000), -2 * sum(counts) / 3])
    assert "drifted" not in pool.logs[0]


@pytest.mark.parametrize(("bound", "reached"), [(None, 12), (3, 5), (0, 2)])
def test_how_far_a_worker_runs_ahead_of_one_that_is_held_up(pool, tmp_path, bound, reached):
    def train():
        def after(batch, logs):
            if kps.rank() == 0:
                (tmp_path / f"{batch + 1}").touch()
            elif batch == 1:
                until((tmp_path / f"{reached}").exists, "the fast worker")
                time.sleep(0.5)
                assert not (tmp_path / f"{reached + 1}").exists()

        note = keras.callbacks.LambdaCallback(on_train_batch_end=after)
        model = summing(sgd(), max_staleness=bound)
        model.fit(*rows(kps.rank(), 12), 1, callbacks=Together().callbacks(note), verbose=0)
        return model.get_weights()[1]

    assert pool.run(train) == [-12, -12]


def test_a_stall_names_the_worker_that_is_behind(pool):
    def train():
        def after(batch, logs):
            if kps.rank() == 1:
                until(kps.runtime.session.current().engine.failure, "the deadline")

        note = keras.callbacks.LambdaCallback(on_train_batch_end=after)
        summing(sgd(), max_staleness=1).fit(
            *rows(kps.rank(), 12), 1, callbacks=Together().callbacks(note), verbose=0
        )

    pool.fail(train, kps.DeadlineError, "weight changes", "for worker 1", stall_timeout=5)


@pytest.mark.core
def test_it_learns_and_one_worker_can_stop_all(pool):
    def train():
        model = mlp(kps.rank(), width=32)
        model.compile(
            kps.DistributedOptimizer(keras.optimizers.Adam(0.02), mode="async", max_staleness=2),
            "mse",
        )

        def after(batch, logs):
            model.stop_training |= kps.rank() == 1 and int(model.optimizer.iterations) == 250

        stop = keras.callbacks.LambdaCallback(on_train_batch_end=after)
        history = Together().fit(model, *data(480), stop, epochs=50, batch_size=8)
        return [*state(model), np.array(history.history["loss"])]

    results = pool.run(train, transport="tcp")
    assert_same_bits(results)
    losses = results[0][-1]
    assert len(losses) == 9 and losses[-1] < losses[0] / 4


def test_a_custom_loop_takes_broadcast_weights_and_outlasts_a_worker(pool, tmp_path):
    def train():
        weight = keras.Variable(np.zeros(50_000, "float32"))
        optimizer = kps.DistributedOptimizer(sgd(), mode="async")
        step = tf.function(lambda: optimizer.apply([tf.ones(50_000)], [weight]))
        step(), step()
        weight.assign(np.full(50_000, 100))
        kps.broadcast_variables([weight])
        step()
        if kps.rank() == 1:
            return threading.Timer(0.5, (tmp_path / "left").touch).start()
        until((tmp_path / "left").exists, "the other worker to leave")
        step(), step()
        return set(weight.numpy())

    assert pool.run(train, transport="tcp")[0] == {98}


@pytest.mark.parametrize(
    ("theirs", "mention"),
    [({}, "gradients"), ({"mode": "async", "max_staleness": 2}, "max_staleness=2")],
)
def test_workers_that_disagree(pool, theirs, mention):
    def train():
        model = mlp(0)
        model.compile(
            kps.DistributedOptimizer("sgd", **theirs if kps.rank() else {"mode": "async"}), "mse"
        )
        Together().fit(model, *data(8))

    pool.fail(train, kps.MismatchError, mention)


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({"mode": "ASYNC"}, "mode must be"),
        ({"max_staleness": 2}, "is for mode='async'"),
        *(({"mode": "async", "max_staleness": v}, "whole number") for v in (-1, 1.5, "2", True)),
        ({"mode": "async", "compression": kps.compression.FP16()}, "cannot be combined"),
    ],
)
def test_bad_options(options, mention):
    with pytest.raises(ValueError, match=mention):
        kps.DistributedOptimizer("sgd", **options)
