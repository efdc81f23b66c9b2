"""What happens around the step, with kps's callbacks first in the list and last."""

import gc
import itertools
import threading
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
from harness import parts
from harness.fitting import as_input, compiled, own_batches
from harness.models import (
    BACKEND,
    BATCH,
    MODES,
    Together,
    assert_close,
    assert_same_bits,
    check_like_one_process,
    data,
    mlp,
    state,
)
from harness.tasks import until

import kps
from kps.frontends.optional import tf

first_or_last = pytest.mark.parametrize("first", [True, False], ids=["first", "last"])
on_some = pytest.mark.parametrize("ranks", [(0, 1), (0,), (1,)], ids=["all", "rank0", "rank1"])


@pytest.mark.core
@pytest.mark.parametrize(
    ("counts", "form", "first", "options"),
    [
        ((10, 10, 13), "arrays", True, {}),
        pytest.param((10, 13, 10), "dataset", False, {"jit_compile": True}, id="xla"),
        ((13, 10, 10), "unknown length", True, {"steps_per_execution": 4}),
        ((3, 0, 2), "dataset", False, {}),
        ((0, 3, 2), "unknown length", True, {}),
        ((0, 3, 2), "arrays", True, {"run_eagerly": True}),
    ],
)
def test_uneven_data(pool, counts, form, first, options):
    def train():
        model, seen = compiled(metrics=["mae"], **options), []

        def look(*_):
            seen.append(state(model))

        spy = keras.callbacks.LambdaCallback(on_test_begin=look, on_epoch_end=look)
        history = model.fit(
            **as_input(form, counts[kps.rank()]),
            validation_data=data(4),
            epochs=2,
            shuffle=False,
            verbose=0,
            callbacks=Together(first).callbacks(spy),
        ).history
        return [history["mae"], *itertools.chain(*seen), *state(model)]

    results = pool.run(train, 3)
    assert_same_bits(results)
    assert "drifted" not in pool.logs[0]

    oracle, errors = mlp(0), []
    oracle.compile(keras.optimizers.Adam(0.01), "mse")
    steps = list(itertools.zip_longest(*map(own_batches, range(3), counts)))
    for step in steps * 2:
        x, y = map(np.concatenate, zip(*filter(None, step), strict=True))
        errors.append(np.abs(oracle.predict_on_batch(x) - y))
        oracle.train_on_batch(x, y)
    assert_close(results[0][-len(state(oracle)) :], state(oracle))
    assert_close([results[0][0][1]], [np.concatenate(errors[len(steps) :]).mean()])


def test_uneven_data_leaves_the_accumulated_gradient_of_one_process(pool):
    def train():
        model = compiled(0, keras.optimizers.SGD(0.0, gradient_accumulation_steps=4))
        model.fit(
            **as_input("dataset", (2, 5)[kps.rank()]),
            shuffle=False,
            callbacks=Together().callbacks(),
            verbose=0,
        )
        return [store.numpy() for store in model.optimizer._accumulated_gradients]

    results = pool.run(train)
    assert_same_bits(results)
    # The first four steps have made an update, so one process is left with the fifth's gradient.
    model, (x, y) = mlp(0), own_batches(1, 5)[4]
    assert_close(results[0], parts.gradients_of_mse(model, x, y))


@pytest.mark.core
@first_or_last
@on_some
def test_early_stopping(pool, first, ranks):
    def train(side):
        model = mlp(side.rank)
        model.compile(side.wrap(keras.optimizers.Adam(0.05)), "mse")
        x, y = data(32)
        stopper = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        mine = [stopper] if side.rank in ranks or not isinstance(side, Together) else []
        history = side.fit(model, x, y, *mine, validation_data=side.shard((x, -y)), epochs=30)
        assert len(history.epoch) < 10
        return [history.history["val_loss"], *state(model)]

    check_like_one_process(pool, train, first=first)


@first_or_last
@on_some
def test_reduce_lr_on_plateau(pool, first, ranks):
    def train(side):
        model = mlp(side.rank)
        model.compile(side.wrap(keras.optimizers.Adam(0.05)), "mse")
        x, y = data(32)
        reducer = keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5)
        mine = [reducer] if side.rank in ranks or not isinstance(side, Together) else []
        side.fit(model, x, y, *mine, validation_data=side.shard((x, -y)), epochs=5)
        assert model.optimizer.learning_rate.numpy() < 0.03
        return state(model)

    check_like_one_process(pool, train, first=first)


def test_learning_rate_scheduler_on_rank_zero_alone(pool):
    def train(side):
        model = mlp(side.rank)
        model.compile(side.wrap(keras.optimizers.SGD()), "mse")
        scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1))
        side.fit(model, *data(16), *([] if side.rank else [scheduler]), epochs=3)
        return state(model)

    check_like_one_process(pool, train)


@first_or_last
@pytest.mark.parametrize(("ranks", "updates"), [((0, 1), 3), ((0,), 4)], ids=["all", "rank0"])
def test_terminate_on_nan(pool, first, ranks, updates):
    def train():
        model, (x, y) = compiled(), data(8 * 2 * BATCH)
        y[2 * 2 * BATCH + 1] = np.nan  # In the third batch of rank 1. Rank 0 sees it one later.
        mine = [keras.callbacks.TerminateOnNaN()] if kps.rank() in ranks else []
        history = Together(first).fit(model, x, y, *mine, epochs=3)
        return [len(history.epoch), model.optimizer.iterations.numpy(), *state(model)]

    results = pool.run(train)
    assert_same_bits(results)
    assert results[0][:2] == [1, updates]


class StopAfter(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training |= batch == 2


@pytest.mark.core
@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
def test_stop_in_mid_epoch_on_one_worker(pool, options):
    def train(side):
        model = mlp(side.rank)
        model.compile(side.wrap(keras.optimizers.Adam(0.01)), "mse", metrics=["mae"], **options)
        stops = side.rank == 1 or not isinstance(side, Together)
        for _ in range(2):
            logs = side.fit(model, *data(96), *([StopAfter()] if stops else []), epochs=2).history
        assert model.optimizer.iterations.numpy() == 6
        return [logs["loss"], logs["mae"], *state(model)]

    check_like_one_process(pool, train, n=3)


@pytest.mark.parametrize("accumulated", [2, 3])
def test_logs_after_a_stop_with_accumulation(pool, accumulated):
    def train(side):
        model = mlp(side.rank)
        optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=accumulated)
        model.compile(side.wrap(optimizer), "mse", metrics=["mae"])
        stops = side.rank == 1 or not isinstance(side, Together)
        logs = side.fit(model, *data(96), *([StopAfter()] if stops else []), epochs=2).history
        return [logs["loss"], logs["mae"], *model.get_weights()]

    check_like_one_process(pool, train, n=3)


def test_iterators_end_on_another_thread(pool):
    def train():
        make, threads = tf.data.Dataset.__iter__, []

        def watched(dataset):
            iterator = make(dataset)
            iterator.witness = witness = set()
            weakref.finalize(witness, lambda: threads.append(threading.current_thread().name))
            return iterator

        with mock.patch.object(tf.data.Dataset, "__iter__", watched):
            Together().fit(compiled(), *data(16), epochs=3)
        gc.collect()
        until(lambda: threads.count("kps-iterators") == 3, f"one for each epoch, in {threads}", 20)

    pool.run(train)


def test_workers_with_different_numbers_of_epochs_stop_together(pool):
    def train():
        model = compiled()
        history = Together().fit(model, *data(16), epochs=3, initial_epoch=1 - kps.rank())
        return [len(history.epoch), *state(model)]

    results = pool.run(train)
    assert_same_bits(results)
    assert results[0][0] == 2


@pytest.mark.parametrize("then", ["fit", "evaluate"])
@pytest.mark.parametrize("restorer", [0, 1])
def test_weights_restored_after_fit_are_spread(pool, then, restorer):
    def train(side):
        model = mlp(side.rank)
        model.compile(side.wrap(keras.optimizers.SGD(0.1)), "mse")
        side.fit(model, *data(16))
        if side.rank == restorer or not isinstance(side, Together):
            model.set_weights(mlp(42).get_weights())
        if then == "fit":
            return [side.fit(model, *data(16)).history["loss"], *state(model)]
        return [
            model.evaluate(*side.shard(data(16)), callbacks=side.callbacks(), verbose=0),
            *state(model),
        ]

    check_like_one_process(pool, train)


def classifier(side):
    model = mlp(side.rank)
    model.add(keras.layers.Activation("sigmoid"))
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision"), "accuracy"]
    model.compile(side.wrap(keras.optimizers.SGD(0.1)), "binary_crossentropy", metrics=metrics)
    return model


def labelled(rows, seed):
    x, y = data(rows, seed=seed)
    return x, (y > 0).astype("float32")


@pytest.mark.core
@first_or_last
@pytest.mark.parametrize("cut", [37, 50], ids=["unequal", "rank 0 has all"])
def test_metrics_cover_all_the_data(pool, first, cut):
    def train(side):
        model, seen = classifier(side), {}
        rows = slice(None)
        if isinstance(side, Together):
            rows = slice(cut, None) if side.rank else slice(cut)
        held = parts.batched(*(a[rows] for a in labelled(50, 1)), 8)
        spy = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.update(logs))
        history = side.fit(model, *labelled(32, 0), spy, validation_data=held, epochs=2).history
        assert seen == {name: values[-1] for name, values in history.items()}
        scores = model.evaluate(held, callbacks=side.callbacks(), verbose=0)
        return [*(history[name] for name in sorted(history)), scores]

    check_like_one_process(pool, train, first=first)


@pytest.mark.core
@first_or_last
def test_validation_on_rank_zero_alone(pool, first):
    def train(side):
        model, sums = classifier(side), []
        held = None if side.rank else labelled(50, 1)
        add = kps.push_pull if isinstance(side, Together) else lambda *_, op: 2.0
        spy = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: sums.append(add(1.0, op="sum"))
        )
        history = side.fit(model, *labelled(32, 0), spy, validation_data=held, epochs=2).history
        return [history["val_auc"], history["loss"], sums, *state(model)]

    check_like_one_process(pool, train, first=first)


def test_a_callback_may_evaluate_and_predict_on_one_worker(pool):
    class Inspect(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.evaluate(*data(8), verbose=0)
            self.model.predict(data(8)[0], verbose=0)

    def train(side):
        model = mlp(side.rank)
        model.compile(side.wrap(keras.optimizers.SGD(0.1)), "mse")
        side.fit(model, *data(16), *([] if side.rank else [Inspect()]), epochs=2)
        return state(model)

    check_like_one_process(pool, train)


def test_a_collective_on_one_worker_alone_is_named(pool):
    def train():
        lonely = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kps.push_pull(1.0))
        Together().fit(compiled(), *data(16), *([lonely] if kps.rank() else []))

    pool.fail(train, kps.MismatchError, "worker 1 at", "started push_pull", "epoch's callbacks")


def test_fit_restores_the_model_even_after_an_exception(pool):
    def train():
        model = compiled()
        Together().fit(model, *data(16), validation_data=data(4))
        assert not [value for value in vars(model).values() if hasattr(value, "kps_plain")]
        failing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            Together().fit(model, *data(16), failing)
        if kps.rank() == 0:
            model.evaluate(*data(8), verbose=0)
        Together().fit(model, *data(16))
        return state(model)

    assert_same_bits(pool.run(train))


def test_drift_is_repaired_and_reported(pool):
    def train():
        model = compiled()
        nudge = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: model.weights[-1].assign_add([1e-6 * kps.rank()])
        )
        Together().fit(model, *data(16), nudge)
        return state(model)

    assert_same_bits(pool.run(train))
    assert "rank 1 drifted" in pool.logs[0] and "bias" in pool.logs[0]


@pytest.mark.parametrize("form", ["arrays", "dataset", "generator", "sharded"])
def test_workers_that_read_the_same_data_are_warned(pool, form):
    def train():
        model, (x, y) = compiled(), data(64)
        slices = lambda: tf.data.Dataset.from_tensor_slices((x, y))  # noqa: E731
        given = {
            "arrays": lambda: (x, y),
            "dataset": lambda: [slices().shuffle(64).batch(8)],
            "generator": lambda: [(batch for batch in own_batches(0, 3))],
            "sharded": lambda: [kps.shard(slices()).shuffle(64).batch(8)],
        }
        model.fit(*given[form](), callbacks=Together().callbacks(), verbose=0)

    pool.run(train)
    assert ("read the same data" in pool.logs[0]) == (form != "sharded")


@pytest.mark.skipif(BACKEND == "jax", reason="There plain Keras's fit leaves that memory at zero.")
def test_stateful_rnn_keeps_its_own_memory(pool):
    def train():
        rnn = keras.layers.SimpleRNN(1, stateful=True)
        model = keras.Sequential([keras.Input(batch_shape=(BATCH, 6, 1)), rnn])
        model.compile(kps.DistributedOptimizer("sgd"), "mse")
        x, y = data(16)
        Together().fit(model, x[..., None], y)
        return rnn.states[0].numpy().tobytes()

    assert len(set(pool.run(train))) == 2


def test_root_other_than_zero(pool):
    def train():
        model = compiled(optimizer=keras.optimizers.SGD(0.0))
        model.fit(
            *data(4), callbacks=[kps.callbacks.BroadcastGlobalVariablesCallback(1)], verbose=0
        )
        return model.get_weights()

    assert_same_bits([*pool.run(train), mlp(1).get_weights()])


@pytest.mark.parametrize("in_a_list", [False, True])
def test_callbacks_called_by_a_custom_loop(pool, in_a_list):
    def run():
        model, logs = compiled(), {"loss": float(kps.rank())}
        callbacks = [*Together().callbacks(), history := keras.callbacks.History()]
        for callback in [keras.callbacks.CallbackList(callbacks)] if in_a_list else callbacks:
            callback.set_model(model)
            callback.on_train_begin()
            callback.on_epoch_end(0, logs)
            callback.on_train_end()
        return [history.history["loss"][0], *model.get_weights()]

    assert_same_bits([*pool.run(run), [0.5, *mlp(0).get_weights()]])
