"""A click model in the shape of Criteo's data: 13 numbers, and 26 keys of very unequal ranges.

Run as a program, it is a task of `tf.distribute`'s ParameterServerStrategy.
"""

import json
import os
import sys
import time
from typing import Any

import numpy as np

BATCH, NUMBERS, WIDTH, HIDDEN, RATE = 4096, 13, 16, (128, 64, 1), 0.05
ROWS = [int(size) for size in np.geomspace(10, 2_000_000, 26)]
_BATCHES, _ZIPF = 16, 1.1


def batches(seed: int) -> Any:
    """An endless dataset of ((numbers, keys), clicks)."""
    import tensorflow as tf

    random, count = np.random.default_rng(seed), _BATCHES * BATCH
    columns = []
    for size in ROWS:
        shares = np.cumsum(np.arange(1, size + 1) ** -_ZIPF)
        ranks = np.searchsorted(shares, random.uniform(0, shares[-1], count))
        columns.append(ranks * 1_000_003 % size)  # Frequent keys lie anywhere in the table.
    keys = np.stack(columns, 1).astype("int32").reshape(_BATCHES, BATCH, -1)
    numbers = random.normal(size=(_BATCHES, BATCH, NUMBERS)).astype("float32")
    clicks = (numbers[..., :1] + keys[..., :1] % 2 > 0.5).astype("float32")
    return tf.data.Dataset.from_tensor_slices(((numbers, keys), clicks)).cache().repeat()


def keras_model() -> Any:
    import keras

    import kps

    numbers, keys = keras.Input((NUMBERS,)), keras.Input((len(ROWS),), dtype="int32")
    rows = [kps.layers.ShardedEmbedding(n, WIDTH)(keys[:, i]) for i, n in enumerate(ROWS)]
    x = keras.layers.Concatenate()([numbers, *rows])
    for width in HIDDEN:
        x = keras.layers.Dense(width, "relu" if width > 1 else None)(x)
    model = keras.Model((numbers, keys), x)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(kps.DistributedOptimizer(keras.optimizers.Adagrad(RATE)), loss)
    return model


def _coordinate(resolver: Any) -> None:
    """For each line "VARIANT STEPS" on its input, prints the seconds for each worker's step."""
    import tensorflow as tf

    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(256 << 10, 2)
    strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    workers, sizes = (
        resolver.cluster_spec().num_tasks("worker"),
        [NUMBERS + len(ROWS) * WIDTH, *HIDDEN],
    )

    def variable(*shape: int) -> Any:
        return tf.Variable(
            lambda: tf.random.uniform(shape, -0.05, 0.05), shape=shape, dtype="float32"
        )

    with strategy.scope():
        tables = [variable(size, WIDTH) for size in ROWS]
        layers = [(variable(a, b), variable(b)) for a, b in zip(sizes, HIDDEN, strict=False)]
    whole = [*tables, *(each for layer in layers for each in layer)]
    shards = [shard for each in whole for shard in getattr(each, "variables", [each])]
    sums = []
    for shard in shards:
        with tf.device(shard.device):
            sums.append(tf.Variable(tf.fill(shard.shape, 0.1)))

    def look_up(table: Any, keys: Any, distinct: bool) -> Any:
        if not distinct:
            return tf.nn.embedding_lookup(table, keys)
        keys, places = tf.unique(keys)
        return tf.gather(tf.identity(tf.nn.embedding_lookup(table, keys)) * 1, places)

    def train(batch: Any, distinct: bool) -> Any:
        (numbers, keys), clicks = batch
        with tf.GradientTape() as tape:
            rows = [look_up(table, keys[:, i], distinct) for i, table in enumerate(tables)]
            x = tf.concat([numbers, *rows], 1)
            for kernel, bias in layers:
                x = x @ tf.convert_to_tensor(kernel) + bias
                x = tf.nn.relu(x) if x.shape[1] > 1 else x
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(clicks, x))
        for shard, total, gradient in zip(shards, sums, tape.gradient(loss, shards), strict=True):
            common = {"var": shard.handle, "accum": total.handle, "lr": RATE, "epsilon": 1e-7}
            if isinstance(gradient, tf.IndexedSlices):
                some = {"grad": gradient.values, "indices": gradient.indices}
                tf.raw_ops.ResourceSparseApplyAdagradV2(**common, **some)
            else:
                tf.raw_ops.ResourceApplyAdagradV2(**common, grad=gradient)
        return loss

    @tf.function
    def steps(iterator: Any, count: Any, distinct: bool) -> Any:
        loss = 0.0
        for _ in tf.range(count):
            loss = strategy.run(train, (next(iterator), distinct))
        return loss

    data = batches(0)
    iterator = iter(coordinator.create_per_worker_dataset(data))
    for variant, count in map(str.split, sys.stdin):
        began, given = time.monotonic(), (iterator, tf.constant(int(count)), variant == "distinct")
        losses = [coordinator.schedule(steps, given) for _ in range(workers)]
        coordinator.join()
        seconds = (time.monotonic() - began) / int(count)
        if not all(0 < loss.fetch() < 0.8 for loss in losses):
            raise AssertionError("ParameterServerStrategy does not train.")
        print(seconds, flush=True)


def main() -> None:
    import tensorflow as tf

    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if json.loads(os.environ["TF_CONFIG"])["task"]["type"] == "chief":
        _coordinate(resolver)
        os._exit(0)
    place = {"job_name": resolver.task_type, "task_index": resolver.task_id}
    tf.distribute.Server(resolver.cluster_spec(), protocol="grpc", **place).join()


if __name__ == "__main__":
    main()
