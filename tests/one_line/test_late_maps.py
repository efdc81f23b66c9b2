"""A worker runs the maps of a `tf.data.Dataset` on its own examples alone."""

import keras
import numpy as np
import pytest
from harness import parts
from harness.models import BACKEND, data, mlp
from harness.one_line import check, distributed

import kps
from kps.frontends.optional import tf

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="It needs tf.data.")
X, Y = data(23)


def written(folder, rows):
    folder.mkdir()
    for row in rows:
        X[row].astype("float32").tofile(folder / str(row))
    return folder


def from_files(folder, rows=23):
    def load(name, y):
        return tf.ensure_shape(tf.io.decode_raw(tf.io.read_file(name), "float32"), X.shape[1:]), y

    names = [str(folder / str(row)) for row in range(rows)]
    return tf.data.Dataset.from_tensor_slices((names, Y[:rows])).map(load, tf.data.AUTOTUNE)


def trained(dataset, loss="mse"):
    model = mlp(0)
    model.compile(keras.optimizers.SGD(0.05), loss, metrics=["mae"])
    history = model.fit(dataset, validation_data=dataset, epochs=2, verbose=0)
    return parts.outcome(model, history)


def of_whole_batch(y_true, y_pred):
    return keras.ops.std(y_true - y_pred)


@pytest.mark.parametrize("loss", ["mse", of_whole_batch])
@pytest.mark.parametrize("drops", [False, True])
def test_mapped_files_give_plain_keras(pool, tmp_path, loss, drops):
    folder = written(tmp_path / "all", range(len(X)))

    def script():
        halved = from_files(folder).map(lambda x, y: (x / 2, y))
        return trained(halved.batch(7, drops).prefetch(1), loss)

    check(pool, script)


def test_no_worker_reads_the_files_of_another(pool, tmp_path):
    """Only the first batches are read whole, to compare the data and to build the model."""
    own = [[row for row in range(20) if row < 10 or row % 2 == rank] for rank in range(2)]
    folders = [written(tmp_path / str(rank), rows) for rank, rows in enumerate(own)]
    whole = written(tmp_path / "all", range(20))

    def script(folder):
        model = mlp(0)
        model.compile(keras.optimizers.SGD(0.05), "mse")
        model.fit(from_files(folder, 20).batch(2), verbose=0)
        return model.get_weights()

    for weights in pool.run(distributed(lambda: script(folders[kps.rank()])), 2):
        for found, expected in zip(weights, script(whole), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6)


def test_only_maps_that_can_be_repeated_are_put_off():
    from kps.frontends.tensorflow import late_maps

    numbers, draws = tf.data.Dataset.range(8), keras.layers.GaussianNoise(1)
    for each in (
        lambda i: tf.random.uniform([]),
        lambda i: tf.cond(i > 0, lambda: tf.random.uniform([]), lambda: 0.0),
        lambda i: draws(tf.zeros([1]), training=True),
        lambda i: tf.numpy_function(lambda i: i, [i], tf.int64),
    ):
        assert late_maps.of(numbers.map(each).batch(4)) is None
    maps = late_maps.of(numbers.map(tf.range).map(tf.reduce_sum).map(lambda i: {"i": i}).batch(4))
    maps.want(1, 3)
    assert [list(rows["i"]) for *_, rows in maps.batches()] == [[0, 1], [10, 15]]
