"""Small models and data, and the comparison with one plain Keras process."""

import keras
import numpy as np

import kps
from kps.frontends import all_layers
from kps.frontends.optional import tf

BACKEND, BATCH = keras.backend.backend(), 4
MODES = {"graph": {}, "xla": {"jit_compile": True}, "eager": {"run_eagerly": True}}


def reset():
    all_layers.by_id.clear()  # TensorFlow's caches keep some layers of earlier tests alive.
    keras.backend.clear_session(free_memory=False)
    keras.mixed_precision.set_global_policy("float32")
    keras.utils.set_random_seed(0)  # Some versions of Keras seed a layer when it is made.
    if BACKEND == "tensorflow":
        tf.random.set_seed(None)


def data(rows, features=6, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, features)).astype("float32")
    return x, (np.tanh(x[:, :1]) + x[:, 1:2] * x[:, 2:3]).astype("float32")


def mlp(seed, *middle, width=8, features=6, **first):
    keras.utils.set_random_seed(seed)
    hidden = keras.layers.Dense(width, activation="tanh", **first)
    return keras.Sequential([keras.Input((features,)), hidden, *middle, keras.layers.Dense(1)])


class Alone:
    """One process of plain Keras, with the joined batches of `workers` workers."""

    rank = 0

    def __init__(self, workers):
        self.batch = BATCH * workers

    def wrap(self, optimizer):
        return optimizer

    shard = tape = wrap

    def callbacks(self, *others):
        return list(others)

    def fit(self, model, x, y, *callbacks, **options):
        options = {"batch_size": self.batch, "shuffle": False, "verbose": 0} | options
        return model.fit(*self.shard((x, y)), callbacks=self.callbacks(*callbacks), **options)


class Together(Alone):
    """The same calls on one of several workers."""

    def __init__(self, first=True):
        self.batch, self.rank, self._first = BATCH, kps.rank(), first
        self.wrap, self.shard = kps.DistributedOptimizer, kps.shard

    def tape(self, plain):
        return kps.DistributedGradientTape(plain)

    def callbacks(self, *others):
        ours = [
            kps.callbacks.BroadcastGlobalVariablesCallback(0),
            kps.callbacks.MetricAverageCallback(),
        ]
        return [*ours, *others] if self._first else [*others, *reversed(ours)]


def state(model, *optimizers):
    optimizers = optimizers or [model.optimizer]
    variables = model.weights + [v for optimizer in optimizers for v in optimizer.variables]
    return [np.asarray(variable.numpy()) for variable in variables]


def assert_same_bits(results):
    for other in results[1:]:
        assert [np.asarray(x).tobytes() for x in other] == [
            np.asarray(x).tobytes() for x in results[0]
        ]


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def check_like_one_process(pool, train, n=2, tolerance=1e-5, first=True, **options):
    """`train(side)` returns arrays: the same bits on all workers, and close to one process's."""
    results = pool.run(_on_worker(train, first), n, **options)
    assert_same_bits(results)
    assert "drifted" not in pool.logs[0]
    reset()
    try:
        assert_close(results[0], train(Alone(n)), tolerance)
    finally:
        reset()
    return results[0]


def _on_worker(train, first):
    def call():
        return train(Together(first))

    call.__module__ = train.__module__
    return call
