"""Models with embeddings, which are plain in one process and sharded on workers."""

import contextlib
import sys

import keras
import numpy as np

import kps
from harness import models

KEYS, WIDTH = 3000, 4  # Enough keys for several buckets.


def matrix(seed=0, rows=KEYS):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, (rows, WIDTH)).astype("float32")


class Embedding(keras.layers.Embedding):
    """On TensorFlow, Keras's optimizers square each repeat of a key on its own. With a dense
    gradient they do what they do on JAX and torch.
    """

    @property
    def embeddings(self):
        return self._embeddings * 1


def embedding(side, seed=0, **options):
    is_sharded = type(side) is not models.Alone
    kind = kps.layers.ShardedEmbedding if is_sharded else Embedding
    return kind(KEYS, WIDTH, weights=[matrix(seed)], **options)


class Sharded(models.Alone):
    """One process with sharded tables, and nothing else of kps's."""


def clicks(rows=48, length=3, seed=0):
    """A few keys are frequent, and some are padding."""
    random = np.random.default_rng(seed)
    keys = (random.zipf(1.3, (rows, length)) - 1) * 7 % KEYS
    keys[:, 0] = np.maximum(keys[:, 0], 1)
    return keys.astype("int32"), random.normal(size=(rows, 1)).astype("float32")


def tower(table, length=3, dtype="int32"):
    pool = keras.layers.GlobalAveragePooling1D()
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.7))
    return keras.Sequential([keras.Input((length,), dtype=dtype), table, pool, dense])


def three_lookups(side, **options):
    """Two tables, of which one is used twice and has a mask."""
    shared, other = embedding(side, 0, mask_zero=True, **options), embedding(side, 1, **options)
    keras.utils.set_random_seed(1)
    keys = keras.Input((3,), dtype="int32")
    history = keras.layers.GlobalAveragePooling1D()(shared(keys))
    parts = [history, shared(keys[:, 0]) * other(keys[:, 2])]
    return keras.Model(keys, keras.layers.Dense(1)(keras.layers.Concatenate()(parts)))


def tables_of(model):
    kinds = kps.layers.ShardedEmbedding, keras.layers.Embedding
    return [layer for layer in model._flatten_layers() if isinstance(layer, kinds)]


def weights(model):
    """The tables as matrices, and then all other weights."""
    tables = tables_of(model)
    theirs = {id(weight) for table in tables for weight in table.weights}
    rest = [np.asarray(w.numpy()) for w in model.weights if id(w) not in theirs]
    return [*(table.get_weights()[0] for table in tables), *rest]


def stored(table):
    return {
        int(k): row for keys, rows in table.iter_rows() for k, row in zip(keys, rows, strict=True)
    }


@contextlib.contextmanager
def wide_integers():
    before = keras.config.x64_mode() if models.BACKEND != "tensorflow" else None
    if before:
        keras.config.set_x64_mode("explicit_x64")
    try:
        yield
    finally:
        if before:
            keras.config.set_x64_mode(before)
        if models.BACKEND == "jax":  # Keras leaves that on.
            sys.modules["jax"].config.update("jax_explicit_x64_dtypes", "warn")
