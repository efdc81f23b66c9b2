"""kps's own loop calls the callbacks exactly as plain Keras's does."""

import signal

import keras
import numpy as np
import pytest
from harness.models import data, mlp, reset
from harness.tasks import Warm

import kps

pytestmark = pytest.mark.core
X, Y = data(20)
LABELS, WEIGHTS = (Y > 0).astype("int32"), np.linspace(0.5, 2, 20, dtype="float32")
HOOKS = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_")]


def recorder(calls, stops_at=None):
    def record(name, *args, **kwargs):
        *numbers, logs = (*args, *kwargs.values())
        values = {key: float(value) for key, value in (logs or {}).items()}
        calls.append(((name, *numbers, dict(callback.params)), values))
        if (name, *numbers) == stops_at:
            callback.model.stop_training = callback.model.stop_evaluating = True

    callback = keras.callbacks.Callback()
    vars(callback).update({n: lambda *a, n=n, **k: record(n, *a, **k) for n in HOOKS})
    return callback


class Batches(keras.utils.PyDataset):
    def __init__(self, calls):
        super().__init__()
        self.on_epoch_begin = lambda: calls.append(("the data's epoch begins", {}))
        self.on_epoch_end = lambda: calls.append(("the data's epoch ends", {}))

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return X[4 * i : 4 * i + 4], Y[4 * i : 4 * i + 4]


class Overriding(keras.Sequential):
    def fit(self, *args, **kwargs):
        return super().fit(*args, **kwargs | {"epochs": 2})

    def evaluate(self, *args, **kwargs):
        return super().evaluate(*args, **kwargs) | {"extra": 7.0}


def generator():
    yield from ((X[i : i + 4], Y[i : i + 4]) for i in range(0, 12, 4))


ARRAYS = {"x": X, "y": Y, "batch_size": 8, "shuffle": False}
FITS = {
    "validation": ARRAYS
    | {"validation_data": (X, Y, WEIGHTS), "validation_batch_size": 6, "validation_steps": 2},
    "split": ARRAYS | {"sample_weight": WEIGHTS, "validation_split": 0.25, "validation_freq": 2},
    "classes": ARRAYS | {"y": LABELS, "class_weight": {0: 1, 1: 3}, "initial_epoch": 1},
    "several steps": ARRAYS
    | {"batch_size": 4, "validation_data": (X, Y), "validation_freq": [1], "at_once": 2},
    "part of the data": ARRAYS | {"batch_size": 2, "steps_per_epoch": 3},
    "no epoch": ARRAYS | {"epochs": 0},
    "generator": {"x": generator, "epochs": 1, "shuffle": False},
    "PyDataset": {"x": Batches, "validation_data": Batches, "shuffle": False, "epochs": 2},
    "stop": ARRAYS | {"validation_data": (X, Y), "stops_at": ("on_train_batch_end", 1)},
    "subclass": ARRAYS | {"validation_data": (X, Y), "kind": Overriding},
    "own list": ARRAYS | {"validation_data": (X, Y), "in_a_list": True},
}


def calls_of_fit(wrap, ours, at_once=1, kind=None, stops_at=None, in_a_list=False, **options):
    calls, model = [], kind(mlp(0).layers) if kind else mlp(0)
    optimizer = wrap(keras.optimizers.SGD(0.05, use_ema=True))
    model.compile(optimizer, "mse", metrics=["mae"], run_eagerly=True, steps_per_execution=at_once)
    made = {generator: generator, Batches: lambda: Batches(calls)}
    options |= {k: made[v]() for k, v in options.items() if callable(v)}
    callbacks = [recorder(calls, stops_at), *ours]
    if in_a_list:
        callbacks = keras.callbacks.CallbackList(callbacks, add_history=True, model=model, steps=3)
    history = model.fit(**{"epochs": 3, "verbose": 0} | options, callbacks=callbacks)
    return calls, history.epoch, model.get_weights()


def ours():
    return [kps.callbacks.BroadcastGlobalVariablesCallback(), kps.callbacks.MetricAverageCallback()]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("case", FITS)
def test_fit_calls_what_keras_calls(pool, tmp_path, case, workers):
    def train():  # Workers with the same data have one process's values in every batch.
        backup = [kps.callbacks.BackupAndRestore(tmp_path)] if workers == 1 else []
        return calls_of_fit(kps.DistributedOptimizer, ours() + backup, **FITS[case])

    results = pool.run(train, workers)
    reset()
    expected, epochs, weights = calls_of_fit(lambda plain: plain, [], **FITS[case])
    assert len(expected) > 1
    if (case, workers) == ("PyDataset", 1):
        # It may shuffle when it is rewound, so that waits for a checkpoint's seed.
        expected = expected[[call[0] for call, _ in expected].index("on_train_begin") :]
        expected.insert(2, ("the data's epoch ends", {}))
    if (case, workers) == ("generator", 1):  # On TensorFlow, Keras begins a step with no batch.
        expected = [each for each in expected if each[0][:2] != ("on_train_batch_begin", 3)]
    for calls, own_epochs, own_weights in results:
        assert (calls, own_epochs) == (roughly(expected), epochs)
        for own, theirs in zip(own_weights, weights, strict=True):
            np.testing.assert_allclose(own, theirs, atol=1e-5)


def roughly(calls):
    return [(call, pytest.approx(logs, abs=1e-5)) for call, logs in calls]


@pytest.mark.parametrize("stops_at", [None, ("on_test_batch_end", 1)])
def test_evaluate_calls_and_returns_what_keras_does(pool, stops_at):
    def evaluate(callbacks):
        calls, model = [], mlp(0)
        model.compile("sgd", "mse", metrics=["mse", "mae"], run_eagerly=True)
        callbacks = [recorder(calls, stops_at), *callbacks]
        listed = model.evaluate(X, Y, 6, 0, WEIGHTS, None, callbacks)
        named = model.evaluate(X, Y, 4, 0, steps=3, callbacks=callbacks, return_dict=True)
        return calls, listed, named

    expected, listed, named = evaluate([])
    for calls, own_listed, own_named in pool.run(lambda: evaluate(ours())):
        assert calls == roughly(expected)
        assert (own_listed, own_named) == (pytest.approx(listed), pytest.approx(named))


def test_exception_leaves_sigterm_and_the_callbacks_as_they_were(pool, tmp_path):
    def train():
        def fail(*_):
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            raise KeyError("on purpose")

        (model := mlp(0)).compile("sgd", "mse", run_eagerly=True)
        given = [kps.callbacks.BackupAndRestore(tmp_path), keras.callbacks.LambdaCallback(fail)]
        listed = keras.callbacks.CallbackList(given, model=model)
        with pytest.raises(KeyError):
            model.fit(X, Y, callbacks=listed)
        assert listed.callbacks == given and given[0].run is None
        return signal.getsignal(signal.SIGTERM)

    assert pool.run(train, 1) == [signal.SIG_DFL]


def test_callbacks_that_are_loaded_only_within_the_call_of_fit(site, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import keras, kps, numpy as np\n"
        "kps.init()\n"
        "model, x = keras.Sequential([keras.layers.Dense(1)]), np.ones((4, 1))\n"
        "model.compile('sgd', 'mse', run_eagerly=True)\n"
        "model.fit(x, x, callbacks=kps.callbacks.BackupAndRestore('b', delete_checkpoint=False))\n"
    )
    site.start(Warm([script]), tmp_path).succeeds()
    assert list(tmp_path.glob("b/checkpoint-*/manifest.json"))
