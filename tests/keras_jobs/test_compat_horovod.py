"""What only Horovod's interface for TensorFlow has."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness.models import BATCH, assert_close, data, mlp

import kps
import kps.compat.horovod as hvd


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_collectives(pool, mode):
    def run():
        def calls(own):
            small = tf.cast(own * 100, tf.uint8)
            rows = tf.stack([own, 2 * own, 3 * own, 4 * own])
            return [
                *hvd.grouped_allreduce([own + 1, small], op=hvd.Product),
                *hvd.grouped_allreduce([own, small, tf.cast(-own, tf.int8)], op=hvd.Sum),
                hvd.allreduce(small),
                hvd.allreduce(tf.cast(own, tf.int32), op=hvd.Sum, prescale_factor=1.5),
                *hvd.grouped_allgather([own]),
                *hvd.grouped_reducescatter([rows], op=hvd.Sum, postscale_factor=2.0),
                hvd.alltoall(rows),
                tf.stack([hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()]),
                *hvd.broadcast_([variable], 1),
            ]

        variable = tf.Variable(float(hvd.rank()))
        compiled = calls if mode == "eager" else tf.function(calls, jit_compile=mode == "xla")
        results = [each.numpy().tolist() for each in compiled(tf.constant(hvd.rank() + 1.0))]
        return [*results, float(variable), hvd.cross_rank(), hvd.cross_size()]

    common = [6, 100 * 200 % 256, 3, 300 % 256, -3, 150, 4, [1, 2]]
    assert pool.run(run) == [
        [*common, [6, 12], [1, 2, 2, 4], [0, 2, 0, 2], 1, 1, 0, 1],
        [*common, [18, 24], [3, 4, 6, 8], [1, 2, 1, 2], 1, 1, 0, 1],
    ]


def test_join_lets_a_tape_go_on_with_dense_and_sparse_gradients(pool):
    def run():
        table, bias = tf.Variable(tf.zeros((100_000, 1))), tf.Variable(0.0)

        @tf.function
        def gradients():
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = tf.gather(table, [7]) * 4 + bias * 2
            rows, slope = tape.gradient(loss, [table, bias])
            return rows.values[0, 0], slope

        found = [list(map(float, gradients())) for _ in range(3 - 2 * hvd.rank())]
        return found, int(hvd.join())

    assert pool.run(run) == [([[4, 2], [2, 1], [2, 1]], 0), ([[4, 2]], 0)]


def with_a_head_each(passes):
    """The oracle: one model with a shared layer, and a last one for each worker."""
    shared, heads = mlp(0).layers[0], [mlp(rank).layers[1] for rank in range(2)]
    inputs = [keras.Input((6,)) for _ in heads]
    model = keras.Model(inputs, [head(shared(x)) for head, x in zip(heads, inputs, strict=True)])
    optimizer = keras.optimizers.SGD(
        0.1, 0.9, gradient_accumulation_steps=passes if passes > 1 else None
    )
    model.compile(optimizer, ["mse"] * 2, loss_weights=[0.5, 0.5])
    (x0, y0), (x1, y1) = (data(3 * BATCH, seed=rank) for rank in range(2))
    model.fit([x0, x1], [y0, y1], BATCH, epochs=2, shuffle=False, verbose=0)
    return [shared.get_weights() + head.get_weights() for head in heads]


@pytest.mark.parametrize("passes", [1, 2])
def test_fit_leaves_local_layers_to_their_workers(pool, passes):
    def train():
        model = mlp(hvd.rank())
        optimizer = hvd.PartialDistributedOptimizer(
            keras.optimizers.SGD(0.1, 0.9),
            local_layers=model.layers[1],
            backward_passes_per_step=passes,
            average_aggregated_gradients=True,
        )
        model.compile(optimizer, "mse")
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
        x, y = data(3 * BATCH, seed=hvd.rank())
        model.fit(x, y, BATCH, epochs=2, shuffle=False, callbacks=callbacks, verbose=0)
        return model.get_weights()

    for ours, right in zip(pool.run(train), with_a_head_each(passes), strict=True):
        assert_close(ours, right)
    assert "drifted" not in pool.logs[0]


def test_tape_leaves_local_layers_to_their_workers(pool):
    def train():
        model, optimizer = mlp(hvd.rank()), keras.optimizers.SGD(0.1, 0.9)
        hvd.broadcast_variables(model.layers[0].variables, 0)
        x, y = (array.reshape(3, BATCH, -1) for array in data(3 * BATCH, seed=hvd.rank()))
        for step in range(6):
            with tf.GradientTape() as plain:
                loss = tf.reduce_mean(tf.square(model(x[step % 3]) - y[step % 3]))
            tape = hvd.PartialDistributedGradientTape(plain, local_layers=[model.layers[1]])
            local, shared = tape.get_local_and_global_gradients(loss, model.trainable_weights)
            assert len(local) == len(shared) == 2
            optimizer.apply_gradients((gradient, source) for source, gradient in shared + local)
        return model.get_weights()

    for ours, right in zip(pool.run(train), with_a_head_each(1), strict=True):
        assert_close(ours, right)


def test_local_variables_are_refused_where_they_would_be_lost(pool, tmp_path):
    def train():
        model = mlp(0)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        model.optimizer.register_local_var(model.layers[1].kernel)
        model.fit(*data(8), callbacks=[kps.callbacks.BackupAndRestore(str(tmp_path))], verbose=0)

    pool.fail(train, kps.ConfigError, "kernel is a local variable", "BackupAndRestore")
    pool.fail(train, kps.ConfigError, "local variable", "KPS_MIN_WORKERS", min_workers=2)
    with pytest.raises(ValueError, match="Build it first"):
        hvd.PartialDistributedOptimizer(keras.optimizers.SGD(), local_layers=keras.layers.Dense(1))


def test_size_op_follows_the_job_when_it_runs(pool):
    def run():
        size = tf.function(hvd.size_op)
        before, job = int(size()), kps.runtime.session.current()
        job.size = 5  # As a regrouping does.
        for follow in job.on_change:
            follow()
        job.size = 2
        return np.array([before, size()]).tolist()

    assert pool.run(run, min_workers=2) == [[2, 5]] * 2


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_each_process_set_trains_the_model_of_its_own_rows(pool, mode):
    def trained(parts, wrap=lambda optimizer: optimizer, spread=lambda model: None):
        model = mlp(seed=parts[0])
        optimizer = wrap(keras.optimizers.SGD(0.1))
        x, y = (
            np.concatenate(each) for each in zip(*(data(BATCH, seed=r) for r in parts), strict=True)
        )

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        spread(model)
        step = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
        for _ in range(3):
            step()
        return model.get_weights()

    def run():
        sets = [hvd.ProcessSet([0, 2]), hvd.ProcessSet([1, 3])]
        hvd.init(process_sets=sets)
        own, other = sets[hvd.rank() % 2], sets[1 - hvd.rank() % 2]
        assert (own.rank(), own.size(), other.rank()) == (hvd.rank() // 2, 2, -1)
        assert [hvd.process_set_included_op(s.process_set_id) for s in (own, other)] == [1, 0]
        assert hvd.allreduce(1.0 * hvd.rank(), process_set=own) == np.mean(own.ranks)
        assert hvd.allgather([hvd.rank()], process_set=own).numpy().tolist() == own.ranks
        return trained(
            [hvd.rank()],
            lambda optimizer: hvd.DistributedOptimizer(optimizer, process_set=own),
            lambda model: hvd.broadcast_variables(model.variables, own.ranks[0], process_set=own),
        )

    expected = [trained([0, 2]), trained([1, 3])]
    for rank, weights in enumerate(pool.run(run, 4)):
        assert_close(weights, expected[rank % 2])


def test_a_callback_that_would_join_the_sets_is_refused(pool):
    def run():
        model, alone = mlp(0), hvd.add_process_set([0])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), process_set=alone), "mse")
        callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        model.fit(*data(BATCH), callbacks=[callback], verbose=0)

    pool.fail(run, kps.ConfigError, "process set")
