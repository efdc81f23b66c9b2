"""Which Keras models a checkpoint fits, and what comes back with it."""

import json
import shutil

import keras
import numpy as np
import pytest
from harness import models
from harness.elastic import await_checkpoints
from harness.models import BACKEND, Together, assert_same_bits, data, mlp, state
from harness.tasks import ROOT
from keras import layers

import kps
from kps.frontends.keras.outline import check_same, outline_of

IDS = {"user": np.arange(16) % 5, "item": 100 + np.arange(16) % 8}
TARGETS = np.linspace(-1, 1, 16, dtype="float32")[:, None]


class CrashError(Exception):
    pass


def compiled(model):
    model.compile(kps.DistributedOptimizer(keras.optimizers.Adagrad(0.1)), "mse", run_eagerly=True)
    return model


def fit(model, x, y, folder, epochs, *callbacks, save_freq="epoch"):
    backup = kps.callbacks.BackupAndRestore(folder, save_freq, delete_checkpoint=False)
    return Together().fit(model, x, y, *callbacks, backup, epochs=epochs).history


def two_towers(order, make=lambda name: layers.Embedding(200, 2, name=name)):
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in order}
    towers = [make(f"{name}_rows")(inputs[name]) for name in order]
    return keras.Model(inputs, layers.Dot(1)(towers))


def table(name):
    first = keras.initializers.RandomUniform(seed=1)
    return kps.layers.ShardedEmbedding(200, 2, embeddings_initializer=first, name=name)


class Keyed(keras.Model):
    def __init__(self, order):
        super().__init__()
        self.heads = {name: layers.Dense(1) for name in order}
        self.derived = layers.Dense(1, name=f"{self.name}_output")
        self.scale = self.add_weight(())
        for layer in [*self.heads.values(), self.derived]:
            layer.build((1, 1))


def test_outline_ignores_keras_numbering_and_names_every_other_difference():
    def nested(frozen=False, width=2, skip=0):
        inner = [layers.Bidirectional(layers.LSTM(width)), layers.BatchNormalization()]
        inner[0].trainable = not frozen
        block = keras.Sequential(inner[: 2 - skip])
        return keras.Sequential([keras.Input((3, 1)), layers.Conv1D(1, 1), block])

    def check(saved, own):
        check_same(json.loads(json.dumps(outline_of(saved))), outline_of(own))

    def unnamed(order):
        return two_towers(order, lambda _: layers.Embedding(200, 2))

    for build in (nested, lambda: Keyed("ab"), lambda: unnamed("ab")):
        check(build(), build())
    for saved, own, mention in [
        (nested(), nested(skip=1), r"batch_normalization/gamma \(4,\), which this model lacks"),
        (nested(skip=1), nested(), "lacks the variable sequential/batch_normalization/gamma"),
        (nested(), nested(width=3), r"lstm_cell/kernel has the shape \(1, 8\), .*weights\[2\]"),
        (nested(), nested(frozen=True), "was trained, and is now frozen"),
        (nested(frozen=True), nested(), "was frozen, and is now trainable"),
        (two_towers("ab"), two_towers("ba"), "another order, with the variable a_rows/embeddings"),
        (unnamed("ab"), unnamed("ba"), "another order, with the input a where"),
        (Keyed("ab"), Keyed("ba"), r"another order, with the variable heads\[a\]/kernel"),
    ]:
        with pytest.raises(ValueError, match=mention):
            check(saved, own)


def test_sample_of_format_3_resumes_and_refuses_its_tables_in_another_order(pool, tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "checkpoint-format-3", tmp_path / "sample")

    def train(folder, order=("user", "item")):
        model = compiled(two_towers(order, table))
        if folder == "afresh":  # The sample has these in its first save alone.
            model.get_layer("user_rows").write_rows(range(50, 99), np.ones((49, 2)))
        losses = fit(model, IDS, TARGETS, tmp_path / folder, 5)["loss"]
        return [losses, *(model.get_layer(f"{name}_rows").read_rows(range(200)) for name in order)]

    pool.fail(lambda: train("sample", ("item", "user")), kps.ConfigError, "another order")
    resumed = pool.run(lambda: train("sample"))[0]
    assert "Resuming at epoch 4" in pool.logs[0]
    models.assert_close(resumed, pool.run(lambda: train("afresh"))[0])


@pytest.mark.parametrize("mistake", ["is one checkpoint", "name has been changed"])
def test_checkpoint_that_a_resume_would_overlook_is_an_error(pool, tmp_path, mistake):
    def train(directory, epochs=1):
        return fit(compiled(mlp(0, features=4)), *data(8, 4), directory, epochs)["loss"]

    pool.run(lambda: train(tmp_path), n=1)
    (tmp_path / "notes.txt").touch()
    [saved] = tmp_path.glob("checkpoint-*")
    best = saved.rename(tmp_path / "checkpoint-best")
    given = best if mistake == "is one checkpoint" else tmp_path
    pool.fail(lambda: train(given, 3), kps.ConfigError, mistake)
    best.rename(tmp_path / "checkpoint-000000000-0000-00000000")  # As the message says.
    pool.run(lambda: train(tmp_path, 3))
    assert "Resuming at epoch 2" in pool.logs[0]


def test_rows_that_are_not_finite_never_replace_a_checkpoint(pool, tmp_path):
    def train():
        def poison(epoch, logs):
            if epoch == 1:
                model.get_layer("item_rows").write_rows([7], [[1, np.nan]])

        model = compiled(two_towers(IDS, table))
        fit(model, IDS, TARGETS, tmp_path, 2, keras.callbacks.LambdaCallback(on_epoch_end=poison))

    pool.fail(train, kps.ConfigError, "rows of the table 'item_rows' are not finite")
    assert [path.parent.name.split("-")[2] for path in tmp_path.glob("*/*.json")] == ["0001"]


@pytest.mark.parametrize("change", ["removed", "frozen"])
def test_first_format_refuses_a_layer_that_is_gone_or_frozen(pool, tmp_path, change):
    shutil.copytree(ROOT / "tests" / "data" / "checkpoint-format-1", tmp_path, dirs_exist_ok=True)

    def train():
        model = mlp(0, features=4)
        model.layers[1].trainable = False
        model = keras.Sequential(model.layers[:1]) if change == "removed" else model
        model.compile(kps.DistributedOptimizer("adam"), "mse", run_eagerly=True)
        fit(model, *data(8, 4), tmp_path, 3)

    pool.fail(train, kps.ConfigError, "does not fit this model", "trained other variables", n=1)


class OwnLogs(keras.Sequential):
    def train_step(self, *arguments):
        result = super().train_step(*arguments)
        logs = result[0] if BACKEND == "jax" else result
        logs["mean input"] = keras.ops.mean(arguments[-1][0])
        return result


@pytest.mark.parametrize(("kind", "workers"), [(keras.Sequential, 2), (OwnLogs, 2), (OwnLogs, 1)])
def test_resume_from_an_epochs_last_batch_keeps_its_logs_and_dropout(pool, tmp_path, kind, workers):
    def train(folder, crashes=False):
        def crash(batch, logs):
            if crashes and len(seen) == 1:
                await_checkpoints()
                raise CrashError

        seen = []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_begin=crash, on_epoch_end=lambda epoch, logs: seen.append(logs["loss"])
        )
        model = compiled(kind([keras.Input((6,)), *mlp(0, layers.Dropout(0.5, seed=3)).layers]))
        history = fit(model, *data(8 * workers), tmp_path / folder, 2, note, save_freq=2)
        return [*(history[name] for name in sorted(history)), seen], state(model)

    def twice():
        with pytest.raises(CrashError):
            train("resumed", crashes=True)
        kps.barrier()
        return train("resumed"), train("straight")

    for (logs, weights), (right_logs, right_weights) in pool.run(twice, workers):
        models.assert_close(logs, right_logs)
        assert_same_bits([weights, right_weights])
    assert "Resuming at epoch 1, batch 3" in pool.logs[0]


def test_checkpoint_has_the_gradients_that_other_workers_have_accumulated(pool, tmp_path):
    def train(folder, crashes=False):
        def crash(batch, logs):
            if crashes and batch >= 8:
                await_checkpoints()
                raise CrashError

        def batches():  # Of a length that Keras does not know.
            yield from (data(4, seed=10 * kps.rank() + i) for i in range(12))

        model, optimizer = mlp(0), keras.optimizers.SGD(0.1, gradient_accumulation_steps=3)
        model.compile(kps.DistributedOptimizer(optimizer), "mse", steps_per_execution=2)
        backup = kps.callbacks.BackupAndRestore(tmp_path / folder, 2)
        callbacks = Together().callbacks(keras.callbacks.LambdaCallback(on_train_batch_begin=crash))
        model.fit(batches(), shuffle=False, verbose=0, callbacks=[*callbacks, backup])
        return state(model)

    def twice():
        with pytest.raises(CrashError):
            train("resumed", crashes=True)
        kps.barrier()
        return train("resumed"), train("straight")

    models.assert_close(*pool.run(twice)[0])
    assert "Resuming at epoch 1, batch 9" in pool.logs[0]


if BACKEND == "torch":

    def test_buffers_of_a_torch_module_come_back_on_every_worker(pool, tmp_path):
        def train(folder, epochs):
            import torch

            class Counting(torch.nn.BatchNorm1d):
                def __init__(self):
                    super().__init__(8)
                    self.register_buffer("calls", torch.zeros(()))

                def forward(self, x):
                    self.calls += 1
                    return super().forward(x)

            module = Counting()
            model = compiled(mlp(0, layers.TorchModuleWrapper(module)))
            fit(model, *data(16), tmp_path / folder, epochs)
            return [*(buffer.numpy() for buffer in module.buffers()), *state(model)]

        pool.run(lambda: train("resumed", 1))
        resumed = pool.run(lambda: train("resumed", 2))
        assert "Resuming at epoch 2" in pool.logs[0]
        assert_same_bits([*resumed, pool.run(lambda: train("straight", 2))[0]])


@pytest.mark.parametrize(
    ("save_freq", "updates", "fewer"), [("epoch", 4, 4), (2, 6, 4), (4, 5, 0)], ids=str
)
def test_resumed_run_with_dropout_equals_an_undisturbed_one(
    pool, tmp_path, save_freq, updates, fewer
):
    def run(stops, folder, seed):
        def stop(batch, logs):
            if stops and int(model.optimizer.iterations) == updates:
                raise InterruptedError

        models.reset()
        keras.utils.set_random_seed(seed)
        noise = [] if BACKEND == "jax" else [layers.Lambda(lambda x: x + keras.random.normal((6,)))]
        model = keras.Sequential([keras.Input((6,)), *noise, layers.Dropout(0.5), layers.Dense(1)])
        model.compile(kps.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse", run_eagerly=True)
        callbacks = [
            kps.callbacks.BackupAndRestore(tmp_path / folder, save_freq),
            keras.callbacks.LambdaCallback(on_train_batch_begin=stop),
        ]
        x, y = data(16 - fewer * kps.rank(), seed=kps.rank())  # They may draw unequally often.
        model.fit(x, y, batch_size=4, epochs=3, shuffle=False, callbacks=callbacks, verbose=0)
        return model.get_weights()

    def train():
        undisturbed = run(False, "whole", seed=1)
        with pytest.raises(InterruptedError):
            run(True, "resumed", seed=1)
        return undisturbed, run(False, "resumed", seed=2)

    for undisturbed, resumed in pool.run(train):
        np.testing.assert_equal(resumed, undisturbed)
