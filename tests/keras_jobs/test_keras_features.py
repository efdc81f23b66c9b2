"""Keras's own hooks, callbacks and ways of running, beside kps."""

import shutil

import keras
import numpy as np
import pytest
from harness import parts
from harness.models import (
    BACKEND,
    Together,
    check_like_one_process,
    data,
    mlp,
    state,
)
from harness.tasks import ROOT, warm_script

import kps
from kps.frontends.optional import tf


class StoppedError(Exception):
    pass


def interrupt_at(stop):
    def look(epoch, logs):
        if epoch == stop:
            raise StoppedError

    return keras.callbacks.LambdaCallback(on_epoch_begin=look)


@pytest.mark.core
@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_end", "on_train_batch_end"])
@pytest.mark.parametrize("change", ["function", "compile"])
def test_callback_may_have_keras_make_the_step_again(pool, hook, change):
    if (BACKEND, change) == ("jax", "compile"):
        pytest.skip("There plain Keras cannot take a new optimizer during fit.")
    batches = [[data(4), data(1, seed=1)], [data(2, seed=seed) for seed in (2, 3, 4)]]

    def train(side):
        model = mlp(side.rank)
        model.compile(side.wrap(keras.optimizers.SGD(0.1)), "mse", run_eagerly=True)

        def again(number=0, logs=None):
            if number:
                return
            if change == "compile":
                model.compile(side.wrap(keras.optimizers.Adam(0.05)), "mae", run_eagerly=True)
            model.make_train_function(force=True)
            model.make_test_function(force=True)

        own = parts.own_batches(side, batches)
        callbacks = side.callbacks(keras.callbacks.LambdaCallback(**{hook: again}))
        logs = model.fit(
            own, validation_data=own, epochs=2, shuffle=False, verbose=0, callbacks=callbacks
        ).history
        return [logs["loss"], logs["val_loss"], *state(model)]

    check_like_one_process(pool, train)


def test_callback_that_compiles_with_a_plain_optimizer_is_refused(pool):
    def train():
        model = mlp(0)
        model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
        again = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.compile("sgd", "mse"))
        Together().fit(model, *data(16), again, epochs=2)

    pool.fail(train, kps.ConfigError, "not distributed")


def resumed(side, folder, make_callbacks, optimizer, stop, **options):
    """Trains until an interruption and then, with everything made anew, to the end."""
    for last in [stop, None] if isinstance(side, Together) else [None]:
        model = mlp(side.rank + 10 * (last != stop and isinstance(side, Together)))
        model.compile(side.wrap(optimizer()), "mse", metrics=["mae"], run_eagerly=True)
        callbacks = [*make_callbacks(), interrupt_at(last)]
        if isinstance(side, Together):
            callbacks.append(kps.callbacks.BackupAndRestore(folder))
        try:
            history = side.fit(model, *data(16), *callbacks, **options)
        except StoppedError:
            kps.barrier()
    return [history.history["loss"], *state(model)]


@pytest.mark.core
@pytest.mark.parametrize("where", ["everywhere", "on rank 0"])
def test_best_weights_from_before_a_resume_are_restored(pool, tmp_path, where):
    def train(side):
        def stopper():
            # The training loss falls, so by this measure the first epoch stays the best.
            early = keras.callbacks.EarlyStopping(
                "loss", 0, 4, mode="max", restore_best_weights=True
            )
            wraps = where == "on rank 0" and isinstance(side, Together)
            return [kps.callbacks.OnRankZero(early) if wraps else early]

        return resumed(side, tmp_path, stopper, lambda: keras.optimizers.SGD(0.05), 3, epochs=9)

    assert len(check_like_one_process(pool, train)[0]) == 5


def test_backup_under_swapped_averages_holds_the_training_weights(pool, tmp_path):
    def train(side):
        return resumed(
            side,
            tmp_path,
            lambda: [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)],
            lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.7),
            2,
            epochs=4,
        )

    check_like_one_process(pool, train)


def test_logs_of_an_epoch_that_resumes_in_its_middle_cover_all_of_it(pool, tmp_path):
    batches = [
        [data(size, seed=size + rank) for size in (4, 1 + rank, 3 - rank)] for rank in (0, 1)
    ]

    def train(side):
        def stop(batch, logs):
            if batch == 2 and not (tmp_path / f"stopped{side.rank}").exists():
                (tmp_path / f"stopped{side.rank}").touch()
                raise StoppedError

        while True:
            model, extra = mlp(0), []
            model.compile(
                side.wrap(keras.optimizers.SGD(0.1)),
                keras.losses.Huber(reduction="sum"),
                metrics=["mae"],
                run_eagerly=True,
            )
            if isinstance(side, Together):
                extra = [keras.callbacks.LambdaCallback(on_train_batch_begin=stop)]
                extra.append(kps.callbacks.BackupAndRestore(tmp_path / "backup", 2))
            own, callbacks = parts.own_batches(side, batches), side.callbacks(*extra)
            try:
                logs = model.fit(own, shuffle=False, verbose=0, callbacks=callbacks).history
                return [logs["loss"], logs["mae"], *state(model)]
            except StoppedError:
                kps.barrier()

    check_like_one_process(pool, train)
    assert "Resuming at epoch 1, batch 3" in pool.logs[0]


@pytest.mark.parametrize(
    ("saved", "own", "mention"),
    [
        (keras.optimizers.Adam, keras.optimizers.Adadelta, "Adam(momentum, velocity)"),
        (
            lambda: keras.optimizers.RMSprop(momentum=0.5),
            lambda: keras.optimizers.RMSprop(centered=True),
            "RMSprop(velocity, momentum)",
        ),
        (None, keras.optimizers.Adadelta, "the optimizer Adam,"),
    ],
    ids=["class", "state", "first release"],
)
def test_checkpoint_of_another_optimizer_is_refused_and_kept(pool, tmp_path, saved, own, mention):
    def train(optimizer):
        model = mlp(0, features=4)
        model.compile(kps.DistributedOptimizer(optimizer()), "mse", run_eagerly=True)
        backup = kps.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=optimizer is own)
        Together().fit(model, *data(8, 4), backup)

    if saved:
        pool.run(lambda: train(saved))
    else:
        shutil.copytree(ROOT / "tests/data/checkpoint-format-1", tmp_path, dirs_exist_ok=True)

    def read():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    files = read()
    pool.fail(lambda: train(own), kps.ConfigError, mention, "kept")
    assert len(files) == 2 and files == read()


def test_checkpoint_with_another_vocabulary_is_refused(pool, tmp_path):
    def train(words):
        lookup = keras.layers.IntegerLookup(vocabulary=words, output_mode="one_hot", name="words")
        model = keras.Sequential([lookup, keras.layers.Dense(1)])
        model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
        backup = kps.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
        Together().fit(model, np.arange(8), np.ones(8), backup)

    pool.run(lambda: train([1, 2]))
    pool.fail(lambda: train([2, 1]), kps.ConfigError, "vocabulary of 'words'")


@pytest.mark.parametrize("on_rank_zero", [False, True])
def test_keras_backup_is_refused_before_it_acts(pool, tmp_path, on_rank_zero):
    (tmp_path / "latest.weights.h5").touch()

    def train():
        model, backup = mlp(0), keras.callbacks.BackupAndRestore(tmp_path)
        model.compile(kps.DistributedOptimizer("sgd"), "mse")
        backup = kps.callbacks.OnRankZero(backup) if on_rank_zero else backup
        Together(first=False).fit(model, *data(16), backup)

    pool.fail(train, kps.ConfigError, "Use kps.callbacks.BackupAndRestore")
    assert (tmp_path / "latest.weights.h5").exists()


class StartsFromWeights(keras.optimizers.Optimizer):
    """Pulls the weights towards where they were when it was built."""

    def build(self, variables):
        super().build(variables)
        self.starts = [self.add_variable_from_reference(v, "start") for v in variables]
        for start, variable in zip(self.starts, variables, strict=True):
            start.assign(variable)

    def update_step(self, gradient, variable, learning_rate):
        start = self.starts[self._get_variable_index(variable)]
        self.assign_sub(variable, learning_rate * (gradient + variable - start))


@pytest.mark.core
@pytest.mark.parametrize("case", ["unbuilt model", "backup", "built before the broadcast"])
@pytest.mark.parametrize("eager", [True, False], ids=["eager", "graph"])
def test_optimizer_that_acts_when_it_is_built(pool, tmp_path, case, eager):
    def train(side):
        together = isinstance(side, Together)
        model = keras.Sequential(
            [keras.layers.Dense(1, kernel_initializer=keras.initializers.HeNormal(side.rank))]
        )
        optimizer = getattr(keras.optimizers, "ScheduleFreeAdamW", StartsFromWeights)(0.05)
        if case != "unbuilt model":
            model.build((None, 6))
        if case == "built before the broadcast":
            optimizer.build(model.trainable_weights)
        model.compile(side.wrap(optimizer), "mse", run_eagerly=eager)
        backup = [kps.callbacks.BackupAndRestore(tmp_path)] if together and case == "backup" else []
        side.fit(model, *data(32), *backup)
        return state(model)

    if BACKEND == "tensorflow" and not eager and case != "built before the broadcast":
        pool.fail(lambda: train(Together()), kps.ConfigError, "sets its state", "optimizer.build(")
    else:
        check_like_one_process(pool, train)


def test_step_that_fit_has_compiled_does_not_fail_in_silence_later(pool):
    def train():
        model, (x, y) = mlp(0), data(8)
        model.compile(kps.DistributedOptimizer("sgd"), "mse", jit_compile=True)
        Together().fit(model, x, y)
        if kps.rank() == 1:
            kps.barrier()
        with pytest.raises(tf.errors.OpError, match=r"kps\.MismatchError"):
            model.train_on_batch(x[:4], y[:4])
        kps.barrier()

    pool.fail(train, kps.MismatchError, "barrier")


def test_session_is_refused_but_its_arrays_are_not(pool):
    def run():
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            own = tf.constant(float(kps.rank()))
            for call in (kps.push_pull, kps.broadcast, kps.allgather):
                with pytest.raises(kps.ConfigError, match=r"Session\.run"):
                    call(own)
            return kps.push_pull(session.run(own))

    assert pool.run(run) == [0.5, 0.5]


def test_mirrored_strategy_is_refused(site):
    for task in site.job(site.cluster(worker=2), warm_script("mirrored_strategy")).values():
        task.succeeds()


def test_keras_2_is_refused(pool):
    def run():
        # Stand-ins that have only the module names of tf_keras's classes.
        optimizer, model = (
            type(n, (), {"__module__": "tf_keras.src.x"})() for n in ("Adam", "Model")
        )
        for call in (
            lambda: kps.DistributedOptimizer(optimizer),
            lambda: kps.callbacks.BroadcastGlobalVariablesCallback(0).set_model(model),
        ):
            with pytest.raises(kps.ConfigError, match="TF_USE_LEGACY_KERAS"):
                call()

    pool.run(run)
