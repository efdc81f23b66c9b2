"""No shard overlaps another in silence, however the data is ordered or shuffles itself."""

import contextlib
import random

import keras
import numpy as np
import pytest
from harness.elastic import await_checkpoints
from harness.models import BACKEND

import kps

on_torch = pytest.mark.skipif(BACKEND != "torch", reason="It needs torch's loaders.")
ROWS = 60
ALL = range(ROWS)


class Minus(keras.losses.Loss):
    def call(self, _, output):
        return -output[:, 0]


def uses(data):
    """Returns how often each row was trained on in three epochs."""
    layer = keras.layers.Embedding(ROWS, 1, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((), dtype="int32"), layer])
    optimizer = kps.DistributedOptimizer(keras.optimizers.SGD(1.0))
    model.compile(optimizer, Minus(reduction="sum"), run_eagerly=True)
    callbacks = [kps.callbacks.BroadcastGlobalVariablesCallback(0)]
    model.fit(data, epochs=3, callbacks=callbacks, verbose=0)
    return layer.get_weights()[0].ravel().round().tolist()


class Batches(keras.utils.PyDataset):
    def __init__(self, shuffler=None, order=ALL):
        super().__init__()
        self.order, self.shuffler, self.noise = list(order), shuffler, []

    def __len__(self):
        return ROWS // 10

    def __getitem__(self, index):
        self.noise += np.random.random(index + 1)[:1].tolist()
        rows = np.array(self.order[10 * index : 10 * index + 10], "int32")
        return rows, np.zeros((10, 1), "float32")

    def on_epoch_end(self):
        (self.shuffler or np.random).shuffle(self.order)


def stream(permutation, **options):
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((np.int32(row), np.zeros(1, "f")) for row in permutation(torch))

    return kps.shard(torch.utils.data.DataLoader(Stream(), 5, **options))


def listed(kind):
    """The same examples, in the order in which this worker's disk has listed each class's."""
    order = np.concatenate([np.arange(30)[:: 1 - 2 * kps.rank()] + first for first in (0, 30)])
    labels = np.repeat([0, 1], 30)
    if kind == "names":
        return [f"{'cat' if row < 30 else 'dog'}/{row}.jpg" for row in order], labels
    if kind == "PyDataset":
        return Batches(order=order)
    images = np.random.default_rng(0).random((ROWS, 3))[order]
    if kind == "images":
        return images, labels
    import torch

    return torch.utils.data.TensorDataset(torch.tensor(images), torch.tensor(labels))


@pytest.mark.parametrize(
    "kind", ["names", "images", "PyDataset", pytest.param("torch", marks=on_torch)]
)
def test_files_listed_in_another_order_are_refused_though_the_labels_agree(pool, kind):
    pool.fail(lambda: kps.shard(listed(kind)), kps.ConfigError, "Sort what comes from")


@on_torch
def test_examples_that_are_augmented_in_any_way_are_accepted(pool):
    def length():
        import torch

        class Noisy(torch.utils.data.Dataset):
            def __len__(self):
                return 10

            def __getitem__(self, i):
                own = np.random.default_rng().random(2)
                return {"a": torch.rand(3), "b": own, "name": f"row {i}", "any": object()}, i

        torch.manual_seed(kps.rank())
        return len(kps.shard(Noisy()))

    assert pool.run(length) == [5, 5]


@pytest.mark.parametrize("seed", [None, 1])
def test_batches_that_shuffle_and_augment_with_one_generator(pool, seed):
    def train():
        np.random.seed(seed)
        part = kps.shard(data := Batches())
        return uses(part), data.order, set(data.noise[-6:])

    (ours, order, noise), (theirs, _, other_noise) = pool.run(train)
    assert ours == theirs == [3] * ROWS and order != list(range(ROWS))
    assert len(noise - other_noise) >= 3


def test_batches_that_shuffle_with_a_generator_of_their_own_are_refused(pool):
    pool.fail(lambda: uses(kps.shard(Batches(random.Random()))), kps.ConfigError, "shards overlap")


@on_torch
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["here", "in a child"]
)
def test_streams_that_shuffle_themselves(pool, options):
    def train():
        keras.utils.set_random_seed(7)
        return uses(stream(lambda torch: torch.randperm(ROWS).tolist(), **options))

    def train_apart():
        return uses(stream(lambda _: random.Random().sample(range(ROWS), ROWS), **options))

    assert pool.run(train) == [[3] * ROWS] * 2
    pool.fail(train_apart, kps.ConfigError, "shards overlap")


def test_logs_are_the_whole_jobs_without_the_metric_callback(pool):
    def logs():
        y = np.arange(8, dtype="f")[:, None] % 2 * 4
        dense = keras.layers.Dense(1, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), dense])
        model.compile(kps.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
        data, callbacks = kps.shard((y, y)), [kps.callbacks.BroadcastGlobalVariablesCallback(0)]
        return model.fit(*data, validation_data=data, verbose=0, callbacks=callbacks).history

    assert pool.run(logs) == [{"loss": [8], "val_loss": [8]}] * 2


@pytest.mark.parametrize("steps", [None, 6])
def test_stream_in_another_order_resumes_in_mid_epoch_only_if_it_is_cut(pool, tmp_path, steps):
    def train(first, stops=False):
        def stop(batch, logs):
            if stops and batch == 3:
                await_checkpoints()
                raise InterruptedError

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
        rows = (np.array([[i], [i + 1]], "f") / 99 for i in range(first, first + 6))
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=stop)]
        callbacks.append(kps.callbacks.BackupAndRestore(tmp_path, 2))
        with contextlib.suppress(InterruptedError):
            model.fit(((x, x) for x in rows), steps_per_epoch=steps, callbacks=callbacks, verbose=0)
        return int(model.optimizer.iterations)

    pool.run(lambda: train(0, stops=True), 1)
    if steps:
        assert pool.run(lambda: train(20), 1) == [6] and "begins otherwise" in pool.logs[0]
    else:
        pool.fail(lambda: train(20), kps.ConfigError, "on other data", n=1)
