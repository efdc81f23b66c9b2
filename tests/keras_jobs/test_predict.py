"""`kps.predict` against `model.predict` in one process."""

import os
import signal
import sys

import cloudpickle
import keras
import numpy as np
import pandas as pd
import pytest
from harness.models import BACKEND, Together, assert_close, assert_same_bits, data, mlp

import kps
from kps.frontends.optional import tf


def two_ways():
    keras.utils.set_random_seed(0)
    inputs = {"a": keras.Input((6,), name="a"), "b": keras.Input((1,), name="b")}
    both = keras.layers.concatenate(list(inputs.values()))
    return keras.Model(inputs, {"wide": keras.layers.Dense(3)(both), "same": inputs["b"] * 1})


class Batches(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.batches, self.read = np.split(x, range(4, len(x), 4)), set()

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        self.read.add(index)
        return (self.batches[index],)


def loader(x, **options):
    import torch

    rows = torch.utils.data.TensorDataset(torch.tensor(x))
    return torch.utils.data.DataLoader(rows, **options)


KINDS = {
    "array": lambda x: x,
    "frame": lambda x: pd.DataFrame(x, index=range(len(x), 0, -1)),
    "tensor": lambda x: keras.ops.convert_to_tensor(x),
    "pydataset": Batches,
    "generator": lambda x: ((part, part) for part in np.split(x, [1, 2, 9]) if len(part)),
}
if BACKEND == "tensorflow":
    KINDS["dataset"] = lambda x: tf.data.Dataset.from_tensor_slices((x, x)).batch(4)
    KINDS["unknown length"] = lambda x: KINDS["dataset"](x).filter(lambda *_: True)
else:
    KINDS["loader"] = lambda x: loader(x, batch_size=4)
    KINDS["own batches"] = lambda x: loader(x, batch_sampler=[[i] for i in range(len(x))])


@pytest.mark.parametrize("kind", KINDS)
def test_results_are_in_order_for_any_length(pool, kind):
    lengths = [1, 5, 12, 41]

    def run():
        model, options = mlp(0), {"batch_size": 4} if kind in ("array", "tensor") else {}
        found = [kps.predict(model, KINDS[kind](data(n)[0]), verbose=0, **options) for n in lengths]
        return [*found, kps.predict(model, KINDS[kind](data(41)[0]), steps=2, **options)]

    results = pool.run(run, 3)
    assert_same_bits(results)
    first_two = {"frame": 41, "generator": 2, "own batches": 2}.get(kind, 8)
    right = [mlp(0)(data(n)[0]) for n in lengths] + [mlp(0)(data(41)[0][:first_two])]
    assert_close(results[0], map(keras.ops.convert_to_numpy, right))


def test_work_is_divided_and_nests_are_kept(pool):
    x, y = data(43)

    def run():
        calls, batches = [], Batches(x)
        count = keras.callbacks.LambdaCallback(
            on_predict_batch_end=lambda *_, **__: calls.append(1)
        )
        result = kps.predict(two_ways(), {"a": x, "b": y}, batch_size=4, callbacks=[count])
        kps.predict(mlp(0), batches, verbose=0)
        return result, len(calls), sorted(batches.read - {0})

    right = two_ways().predict({"a": x, "b": y}, verbose=0)
    results, calls, read = zip(*pool.run(run, 3), strict=True)
    assert_close([results[2][key] for key in right], right.values())
    assert (calls, read) == ((4, 4, 3), ([1, 2, 3], [4, 5, 6, 7], [8, 9, 10]))


def test_tensors_that_are_sparse_ragged_or_texts(pool):
    def predictions(predict):
        keras.utils.set_random_seed(0)
        sparse = keras.Sequential([keras.Input((6,), sparse=True), keras.layers.Dense(2)])
        words = keras.layers.StringLookup(vocabulary=list("abc"), invert=True)
        texts = keras.Sequential([keras.Input((None,), dtype="int64"), words])
        padded = tf.data.Dataset.range(7).map(lambda n: tf.range(n + 1) % 4).padded_batch(2)
        return (
            predict(sparse, tf.sparse.from_dense(data(70)[0].round())).round(4).tolist(),
            predict(texts, np.arange(70)[:, None] % 4).tolist(),
            predict(texts, padded).to_list(),
        )

    right = predictions(lambda model, x: model.predict(x, verbose=0))
    assert pool.run(lambda: predictions(kps.predict)) == [right] * 2


def test_what_would_give_wrong_results_is_refused_and_the_job_goes_on(pool):
    def run():
        x = data(40)[0]
        stateful = keras.Sequential(
            [keras.Input((6, 1), batch_size=4), keras.layers.GRU(1, stateful=True)]
        )
        shuffled = np.random.default_rng(kps.rank()).permutation(x)
        for model, given, words in [
            (mlp(kps.rank()), x, "differ in their weights"),
            (mlp(0), kps.shard(x), "no kps.shard"),
            (mlp(0), x[: 39 + kps.rank()], "same data"),
            (mlp(0), ((row[None],) for row in shuffled), "same order"),
            (stateful, x[..., None], "stateful"),
        ]:
            with pytest.raises(kps.ConfigError, match=words):
                kps.predict(model, given, verbose=0)
        with pytest.raises(
            (ValueError, RuntimeError), match="failed on rank 0" * kps.rank() or None
        ):
            kps.predict(mlp(0), x[:1, :5], verbose=0)
        return len(kps.predict(mlp(0), x, verbose=0))

    assert pool.run(run) == [40, 40]


def test_share_of_a_lost_worker_is_made_up_for():
    def run():
        def die(*_, **__):
            if kps.rank() == 1 and kps.size() == 3:
                os.kill(os.getpid(), signal.SIGKILL)

        callback = keras.callbacks.LambdaCallback(on_predict_batch_end=die)
        return kps.predict(mlp(0), data(99)[0], verbose=0, callbacks=[callback])

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    results = kps.launch(run, workers=3, min_workers=2)
    assert_close(results, [mlp(0).predict(data(99)[0], verbose=0)] * 2)


def test_model_with_a_sharded_table(pool):
    def run():
        keys = np.arange(50, dtype="int32") % 9
        table = kps.layers.ShardedEmbedding(9, 2)
        model = keras.Sequential([keras.Input((), dtype="int32"), table])
        model.compile(kps.DistributedOptimizer("sgd"), "mse")
        Together().fit(model, keys, np.ones((50, 2)))
        return kps.predict(model, keys, batch_size=8, verbose=0), table.read_rows(keys)

    for predicted, rows in pool.run(run, servers=1):
        np.testing.assert_array_equal(predicted, rows)
