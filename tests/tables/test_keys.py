"""Keys reach a table as they were given, or are refused, by whatever way they come."""

import sys

import keras
import numpy as np
import pytest
from harness import models
from harness.models import BACKEND
from harness.tables import KEYS, WIDTH, stored, tower, wide_integers

from kps.frontends.optional import tf
from kps.layers import ShardedEmbedding

GOOD, Y = np.array([[1, 2, 3]]), np.ones((1, 1), "float32")


@pytest.fixture(autouse=True)
def fresh():
    models.reset()


class Listed(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def native(batches):
    arrays = tuple(map(np.concatenate, zip(*batches, strict=True)))
    if BACKEND == "tensorflow":
        return tf.data.Dataset.from_tensor_slices(arrays).batch(1)
    import torch

    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, arrays)))


SOURCES = {"generator": lambda batches: (b for b in batches), "listed": Listed, "native": native}


def compiled(table, dtype, **options):
    model = tower(table, dtype=dtype)
    model.compile("sgd", "mse", **options)
    return model


def ending_in(last):
    return [(keys.astype(last.dtype), Y) for keys in (GOOD, GOOD, GOOD, last)]


@pytest.mark.parametrize("source", SOURCES)
def test_key_in_a_dataset_that_would_be_cut(source):
    model = compiled(table := ShardedEmbedding(KEYS, WIDTH), "int32")
    model.fit(SOURCES[source](ending_in(GOOD + 3)), shuffle=False, verbose=0)
    with pytest.raises(Exception, match=f"{2**32 + 7}, which Keras would cut to int32"):
        model.fit(SOURCES[source](ending_in(GOOD + 2**32 + 6)), shuffle=False, verbose=0)
    assert sorted(stored(table)) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("source", SOURCES)
def test_wide_keys_in_a_dataset_arrive_whole_and_floats_are_refused(source):
    with wide_integers():
        model = compiled(table := ShardedEmbedding(None, WIDTH), "int64", steps_per_execution=2)
        model.fit(SOURCES[source](ending_in(GOOD + 2**40)), shuffle=False, verbose=0)
        assert sorted(stored(table)) == [1, 2, 3, 2**40 + 1, 2**40 + 2, 2**40 + 3]
        with pytest.raises(Exception, match="would round those to float32"):
            model.predict(SOURCES[source](ending_in(GOOD.astype("f") + 2**30)), verbose=0)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (np.array([[np.nan, 2**30, 2**30 + 1]]), "is given nan"),
        (np.array([[1, 2.5, 3]]), "is given 2.5"),
        (np.array([[1, 2, 2**30]], "float32"), "would round"),
        (np.array([[1, 2, 4097]], "float16"), "would round those to float16"),
        (np.array([[1, 2, 2**30 + 1]], object), "would round"),
    ],
)
def test_floats_that_are_no_keys(keys, cause):
    with wide_integers():
        model = compiled(table := ShardedEmbedding(None, WIDTH), "int64")
        with pytest.raises(ValueError, match=cause):
            model.fit(keys, Y, verbose=0)
        if keys.dtype != object:
            with pytest.raises(ValueError, match=cause):
                model(keras.ops.convert_to_tensor(keys))
        assert table.count_rows() == 0


@pytest.mark.parametrize("value", [np.nan, 2.5])
def test_float_that_is_no_key_reaches_the_table_itself(value):
    model = tower(table := ShardedEmbedding(KEYS, WIDTH), dtype="float32")
    np.testing.assert_array_equal(
        table.read_rows(GOOD), keras.ops.convert_to_numpy(table(GOOD * 1.0))
    )
    with pytest.raises(Exception, match="NaN, too large or no whole number"):
        model.predict(np.array([[1, value, 3]]), verbose=0)


def test_narrow_input_of_an_inner_model():
    with wide_integers():
        inner = tower(ShardedEmbedding(None, WIDTH), dtype="int32")
        assert inner.predict(GOOD, verbose=0).shape == inner(GOOD).shape == (1, 1)
        with pytest.raises(ValueError, match="cannot see whether keys are cut"):
            inner(keras.Input((3,), dtype="int64"))


@pytest.mark.skipif(BACKEND == "torch", reason="Its steps have values.")
def test_scripts_own_trace_that_would_cut_keys():
    with wide_integers():
        is_jax = BACKEND == "jax"  # There it is jax.jit that cuts them.
        model = tower(ShardedEmbedding(None, WIDTH), dtype="int64" if is_jax else "int32")
        trace = sys.modules["jax"].jit if is_jax else tf.function
        with pytest.raises(ValueError, match="cannot see whether keys are cut"):
            trace(lambda keys: model(keys))(GOOD + 2**40)


@pytest.mark.parametrize("method", ["fit", "evaluate"])
@pytest.mark.parametrize("trainable", [True, False])
def test_bad_key_in_the_last_batch_raises(method, trainable):
    """The steps are large enough for JAX to run them in the background."""
    table, dense = ShardedEmbedding(KEYS, 512, trainable=trainable), keras.layers.Dense
    layers = [table, keras.layers.Flatten(), dense(512), dense(1)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.compile("sgd", "mse")
    x, options = np.ones((128, 3), "int32"), {"shuffle": False} if method == "fit" else {}
    x[-1, 0] = KEYS
    with pytest.raises(Exception, match=f"was given the key {KEYS}"):
        getattr(model, method)(x, np.ones(128), verbose=0, **options)
