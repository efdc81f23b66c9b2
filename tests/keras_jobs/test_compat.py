"""Scripts in the manner of Horovod and BytePS."""

import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness.models import BATCH, assert_close, assert_same_bits, data, mlp

import kps
import kps.compat.byteps as bps
import kps.compat.horovod as hvd

both = pytest.mark.parametrize("library", [hvd, bps], ids=["horovod", "byteps"])


def plain_sgd(x, y, batch, rate):
    model = mlp(0)
    model.compile(keras.optimizers.SGD(rate), "mse")
    model.fit(x, y, batch_size=batch, shuffle=False, verbose=0)
    return model.get_weights()


@both
def test_keras_script(pool, tmp_path, library):
    def train():
        library.init()
        gpus = tf.config.experimental.list_physical_devices("GPU")
        if gpus:
            tf.config.experimental.set_visible_devices(gpus[library.local_rank()], "GPU")
        model, (x, y) = mlp(library.rank()), data(32)
        rate = 0.01 * library.size()
        optimizer = library.DistributedOptimizer(
            keras.optimizers.SGD(rate), compression=library.Compression.fp16, device_dense="/cpu:0"
        )
        model.compile(optimizer, "mse")
        callbacks = [
            library.callbacks.BroadcastGlobalVariablesCallback(0, device="/gpu:0"),
            library.callbacks.MetricAverageCallback(device="/gpu:0"),
            library.callbacks.LearningRateWarmupCallback(
                initial_lr=rate, warmup_epochs=2, verbose=1
            ),
            library.callbacks.LearningRateScheduleCallback(
                initial_lr=rate, multiplier=0.5, start_epoch=2
            ),
        ]
        if library.rank() == 0:
            callbacks.append(keras.callbacks.ModelCheckpoint(f"{tmp_path}/{{epoch}}.keras"))
        own = slice(library.rank(), None, library.size())
        history = model.fit(x[own], y[own], BATCH, epochs=4, callbacks=callbacks, verbose=0).history
        epoch = int(library.broadcast(4 if library.rank() == 0 else 0, 0))
        resumed = library.load_model(
            f"{tmp_path}/{epoch}.keras", compression=library.Compression.fp16
        )
        resumed.fit(x[own], y[own], BATCH, callbacks=callbacks[:1], verbose=0)
        return [history["lr"], history["loss"], *resumed.get_weights()]

    results = pool.run(train)
    assert_same_bits(results)
    assert_close([results[0][0]], [[0.015, 0.02, 0.02 if library is hvd else 0.01, 0.01]])


@both
@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_gradient_tape_script(pool, library, compression):
    def train():
        model, optimizer = mlp(0), keras.optimizers.SGD(0.1)

        @tf.function
        def step(x, y, first_batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
            tape = library.DistributedGradientTape(
                tape, compression=library.Compression[compression]
            )
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
            if first_batch:
                library.broadcast_variables(model.variables, root_rank=0)
                library.broadcast_variables(optimizer.variables, root_rank=0)

        dataset = tf.data.Dataset.from_tensor_slices(data(32)).shard(library.size(), library.rank())
        for number, (x, y) in enumerate(dataset.batch(BATCH)):
            step(x, y, number == 0)
        return model.get_weights()

    results = pool.run(train)
    assert_same_bits(results)
    assert_close(
        results[0], plain_sgd(*data(32), 2 * BATCH, 0.1), 1e-3 if compression == "fp16" else 1e-5
    )


@pytest.mark.parametrize(
    ("options", "batches", "factor"),
    [
        ({"op": hvd.Sum}, 1, 2),
        ({"backward_passes_per_step": 2}, 2, 2),
        ({"backward_passes_per_step": 2, "average_aggregated_gradients": True}, 2, 1),
        ({"gradient_predivide_factor": 2.0, "num_groups": 1}, 1, 1),
    ],
    ids=str,
)
def test_optimizer_arguments(pool, options, batches, factor):
    def train():
        model = mlp(0)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.02), **options), "mse")
        model.fit(*kps.shard(data(32)), batch_size=BATCH, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(pool.run(train)[0], plain_sgd(*data(32), 2 * BATCH * batches, 0.02 * factor))


@pytest.mark.parametrize(("rows", "megabytes"), [(2, [0, 0, 0.5]), (10_000, [1, 1, 0.5])])
def test_sparse_as_dense_decides_the_form_and_fp16_the_bytes(pool, rows, megabytes):
    def sent():
        table, counts = tf.Variable(tf.ones((10_000, 25))), []
        for options in (
            {},
            {"sparse_as_dense": True},
            {"sparse_as_dense": True, "compression": hvd.Compression.fp16},
        ):
            with tf.GradientTape() as tape:
                loss = tf.gather(table, tf.range(kps.rank(), rows))
            before = kps.stats()["bytes_sent"]
            gradient = hvd.DistributedGradientTape(tape, **options).gradient(loss, table)
            assert isinstance(gradient, tf.IndexedSlices) == (not options)
            assert list(tf.convert_to_tensor(gradient)[:3, 0]) == [0.5, 1, rows > 2]
            kps.barrier()
            counts.append(round((kps.stats()["bytes_sent"] - before) / 1e6, 1))
        return counts

    assert pool.run(sent, transport="tcp")[1] == megabytes


def test_rows_are_not_merged_on_the_thread_that_sends_heartbeats(pool):
    count = 1 << 20

    def engine_seconds():
        threads = Path("/proc/self/task").iterdir()
        engine = next(each for each in threads if (each / "comm").read_text() == "kps-engine\n")
        return int((engine / "schedstat").read_text().split()[0]) / 1e9

    def run():
        table = tf.Variable(tf.zeros((8 * count, 1)))

        @tf.function(autograph=False)
        def mean(indices):
            with tf.GradientTape() as tape:
                loss = tf.gather(table, indices)
            return hvd.DistributedGradientTape(tape).gradient(loss, table).values

        indices = tf.constant(np.random.default_rng(hvd.rank()).permutation(count))
        mean(indices)
        engine, whole = engine_seconds(), time.process_time()
        assert (mean(indices).numpy() == np.ones((count, 1))).all()
        return (engine_seconds() - engine) / (time.process_time() - whole)

    assert max(pool.run(run, 2)) < 0.25


def test_collectives(pool):
    def run():
        own = hvd.rank() + 1.0
        sparse = hvd.allreduce(
            tf.IndexedSlices(tf.ones((1, 1)), tf.constant([hvd.rank()]), tf.constant([3, 1]))
        )
        values = [
            hvd.allreduce(own),
            hvd.allreduce(own, average=False),
            hvd.allreduce(own, "a name"),
            hvd.allreduce(own, op=hvd.Max, prescale_factor=2.0, postscale_factor=3.0),
            hvd.allreduce(4 * hvd.rank()),
            *hvd.grouped_allreduce([own], op=hvd.Sum),
            bps.push_pull(own, average=False),
            bps.push_pull(own, op=bps.Average, compression=bps.Compression.fp16),
            hvd.allgather([own])[1],
            tf.convert_to_tensor(sparse)[1, 0],
        ]
        return [value.numpy() for value in values], hvd.broadcast_object(own, root_rank=1)

    assert pool.run(run) == [([1.5, 3, 1.5, 12, 2, 3, 3, 1.5, 2, 0.5], 2)] * 2


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda: hvd.DistributedOptimizer(keras.optimizers.SGD(), op=hvd.Adasum), "op='Adasum'"),
        (lambda: hvd.DistributedOptimizer(keras.optimizers.SGD(), process_set=[0]), "process_set"),
        (lambda: hvd.DistributedOptimizer(keras.optimizers.SGD(), compression=np), "compression"),
        (lambda: hvd.allreduce(1.0, op=hvd.Adasum), "op='Adasum'"),
        (lambda: hvd.allreduce(1.0, process_set=hvd.ProcessSet([0])), "add_process_set"),
        (lambda: hvd.start_timeline("trace.json"), "KPS_TIMELINE"),
        (lambda: hvd.init(comm=[0, 1]), "comm"),
        (lambda: bps.push_pull(1.0, enable_async=True), "enable_async"),
        (lambda: bps.broadcast_global_variables(0), "broadcast_variables"),
    ],
)
def test_what_kps_cannot_honour_is_refused_by_name(call, argument):
    with pytest.raises(kps.ConfigError, match=argument):
        call()


def test_sparse_integers_stay_integers_and_gradients_are_horovods(pool):
    def run():
        rows = tf.IndexedSlices(tf.constant([[5]]), tf.constant([hvd.rank()]), tf.constant([2, 1]))
        reduced = [hvd.allreduce(rows, op=op).values.numpy() for op in (hvd.Sum, hvd.Average)]
        own = tf.Variable([1.0])
        with tf.GradientTape(persistent=True) as tape:
            results = hvd.allgather(own) * (1 + 2 * hvd.rank()), hvd.broadcast(own, 0) * 3
        gradients = [float(tape.gradient(result, own)[0]) for result in results]
        return [(values.dtype.name, values.tolist()) for values in reduced], gradients

    sums = [("int32", [[5], [5]]), ("int32", [[2], [2]])]
    assert pool.run(run) == [(sums, [2, 3]), (sums, [2, 0])]
