"""Any shard can be made again of what a script has made from its own."""

import keras
import numpy as np
import pandas as pd
import pytest

import kps
from kps.frontends import shards
from kps.frontends.optional import tf


def pipeline_of(dataset):
    from kps.frontends.tensorflow.rebuilding import Pipeline

    return Pipeline(dataset)


def read(dataset):
    return [np.asarray(each).tolist() for each in dataset.as_numpy_iterator()]


def test_dataset_keeps_shuffles_with_one_seed_alike_and_others_apart(pool):
    def pairs():
        part = kps.shard(tf.data.Dataset.range(40))
        both = {
            "one seed": (part.shuffle(40, 1).map(lambda x: x), part.shuffle(40, 1)),
            "two seeds": (part.shuffle(40, 1), part.shuffle(40, 2)),
            "no seed": (part.shuffle(40), part.shuffle(40)),
            "one step": (once := part.shuffle(40, 1), once),
        }
        made = {k: pipeline_of(tf.data.Dataset.zip(v)).passes((1, 2, 0)) for k, v in both.items()}
        found = {name: np.array(read(make(5))) for name, make in made.items()}
        assert all(sorted(rows[:, 0]) == list(range(1, 40, 2)) for rows in found.values())
        assert read(made["no seed"](5)) != read(made["no seed"](6))
        return {name: (rows[:, 0] == rows[:, 1]).all() for name, rows in found.items()}, found

    (alike, ours), (_, theirs) = pool.run(pairs)
    assert [name for name in alike if alike[name]] == ["one seed"]
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("workers", [1, 2])
def test_dataset_has_the_same_shards_on_one_worker_and_on_two(pool, tmp_path, workers):
    for i in range(4):
        np.savetxt(tmp_path / f"{i}.txt", np.arange(3) + 10 * i, "%d")

    def made():
        rows = tf.data.Dataset.range(12)
        names = kps.shard(
            tf.data.Dataset.from_tensor_slices([f"{tmp_path}/{i}.txt" for i in range(4)])
        )
        given = {
            "batched before": kps.shard(rows.batch(2)),
            "shuffled before": kps.shard(rows.shuffle(1, seed=1).batch(2).prefetch(1)),
            "files": tf.data.TextLineDataset(names).map(tf.strings.to_number).batch(2),
            "interleaved": names.interleave(tf.data.TextLineDataset)
            .map(tf.strings.to_number)
            .batch(2),
        }
        pipelines = {name: pipeline_of(each) for name, each in given.items()}
        return {
            k: (v.batch, read(v.passes((1, 2, v.batch and 3))(0))) for k, v in pipelines.items()
        }

    assert pool.run(made, workers)[0] == {
        "batched before": (0, [[2, 3], [6, 7], [10, 11]]),
        "shuffled before": (2, [[1, 3, 5], [7, 9, 11]]),
        "files": (2, [[10, 11, 12], [30, 31, 32]]),
        "interleaved": (2, [[10, 30, 11], [31, 12, 32]]),
    }


@pytest.mark.parametrize("kind", [np.array, pd.Series, pd.DataFrame])
def test_one_changed_row_makes_it_a_workers_own_data(pool, kind):
    def origins():
        wholes = [kind(np.arange(5000.0)) for _ in range(3)]
        parts = [kps.shard(whole) for whole in wholes]
        getattr(parts[1], "iloc", parts[1])[7] = -1
        getattr(wholes[2], "iloc", wholes[2])[14 + kps.rank()] = -1
        return [bool(shards.origin_of(part)) for part in parts]

    assert pool.run(origins) == [[True, False, False]] * 2


def test_checkpoints_after_a_worker_has_finished_leave_the_logs_alone(pool, tmp_path):
    def losses(*backup):
        dense = keras.layers.Dense(1, kernel_initializer="zeros")
        model, x = keras.Sequential([keras.Input((1,)), dense]), np.arange(13.0)[:, None]
        loss = keras.losses.MeanSquaredError(reduction="sum")
        model.compile(kps.DistributedOptimizer(keras.optimizers.SGD(0.0)), loss, metrics=["mae"])
        callbacks = [kps.callbacks.BroadcastGlobalVariablesCallback(0), *backup]
        options = {"batch_size": 2, "epochs": 2, "shuffle": False, "verbose": 0}
        return model.fit(*kps.shard((x, x)), callbacks=callbacks, **options).history

    for plain, saved in pool.run(
        lambda: (losses(), losses(kps.callbacks.BackupAndRestore(tmp_path, 2)))
    ):
        assert saved == {name: pytest.approx(values) for name, values in plain.items()}
