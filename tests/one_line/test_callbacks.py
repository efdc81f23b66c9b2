"""Keras's callbacks and files under `kps.distribute()`."""

import contextlib
import fcntl
import io
import os
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from harness import elastic, parts
from harness.models import data, mlp
from harness.one_line import After, Counter, check, distributed, plain
from harness.tasks import ROOT
from keras import callbacks

import kps

X, Y = data(23)


def compiled():
    model = mlp(0)
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    return model


class Steering(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, batch, logs):
        self.seen.append([logs["loss"], logs["mae"]])
        self.model.optimizer.learning_rate = 0.1 / (1 + logs["loss"])
        self.model.stop_training = len(self.seen) == 9

    def on_test_batch_end(self, batch, logs):
        self.seen.append([0, logs["mae"]])


def test_callbacks_see_the_whole_jobs_logs_and_steer(pool):
    def script():
        model, best = compiled(), callbacks.EarlyStopping(patience=5, restore_best_weights=True)
        options = {"validation_data": (X[:14], Y[:14]), "shuffle": False}
        history = model.fit(X, Y, 7, 9, 0, [steering := Steering(), best], **options)
        return parts.outcome(model, history) | {"seen": steering.seen}

    assert len(check(pool, script)["loss"]) == 2


@pytest.mark.parametrize("at", [1, 3])
def test_one_worker_stops_all_after_the_same_batch(pool, at):
    def script(stops=True):
        model = compiled()
        stop = After(at, lambda: setattr(model, "stop_training", stops))
        return parts.outcome(model, model.fit(X, Y, 7, 2, 0, [stop], shuffle=False))

    results = pool.run(distributed(lambda: script(kps.rank() == 2)), 3)
    parts.assert_like(results, plain(script))


def test_there_is_one_progress_bar(pool):
    def script():
        with contextlib.redirect_stdout(text := io.StringIO()):
            loss = compiled().fit(X, Y, 7, 2).history["loss"][-1]
        return text.getvalue(), loss

    (shown, loss), (other, _) = pool.run(distributed(script))
    assert other == "" and shown.count("Epoch 2/2") == 1
    assert "4/4" in shown and f"loss: {loss:.4f}" in shown.splitlines()[-1]


@pytest.mark.parametrize("disks", ["shared", "apart"])
def test_files_are_written_once_and_all_load_them(pool, tmp_path, disks):
    def script():
        (folder := tmp_path / str(kps.rank() if disks == "apart" else 0)).mkdir(exist_ok=True)
        if disks == "apart" and kps.rank():
            (folder / "best.weights.h5").write_bytes(b"From an earlier run.")
        model, path = compiled(), str(folder / "best.weights.h5")
        best = callbacks.ModelCheckpoint(path, "loss", save_best_only=True, save_weights_only=True)
        model.fit(X, Y, 7, 3, 0, [best, callbacks.CSVLogger(folder / "log.csv", append=True)])
        model.save(folder / "model.keras")
        (other := compiled()).load_weights(path)
        loaded = keras.saving.load_model(folder / "model.keras")
        for each in (other, loaded):
            np.testing.assert_array_equal(each.get_weights()[0], model.get_weights()[0])
        return best.best, loaded.fit(X, Y, 7, verbose=0).history, loaded.get_weights()[0].tolist()

    first, second = pool.run(distributed(script))
    assert first == second
    assert len((tmp_path / "0" / "log.csv").read_text().splitlines()) == 4
    assert [path.name for path in tmp_path.glob("1/*")] == ["best.weights.h5"] * (disks == "apart")


def test_a_failed_save_raises_on_every_worker(pool, tmp_path):
    def script():
        with pytest.raises(FileNotFoundError):
            compiled().save(tmp_path / "missing" / "model.keras")
        return compiled().evaluate(X, Y, verbose=0)

    first, second = pool.run(distributed(script))
    assert first == second


def test_a_callback_may_save_predict_and_evaluate(pool, tmp_path):
    def script():
        model, seen = compiled(), []

        def look(epoch, logs):
            model.save_weights(tmp_path / "each.weights.h5")
            seen.append([model.predict(X, 8, 0).sum(), model.evaluate(X, Y, verbose=0)[0]])

        hooks = [callbacks.LambdaCallback(on_epoch_end=look)]
        return parts.outcome(model, model.fit(X, Y, 7, 2, 0, hooks, shuffle=False)) | {"seen": seen}

    check(pool, script, n=2)


def test_workers_download_in_turn(pool, tmp_path):
    (source := tmp_path / "data.bin").write_bytes(os.urandom(20 << 20))

    def script():
        path = keras.utils.get_file("data.bin", source.as_uri(), cache_dir=tmp_path)
        return Path(path).stat().st_size, Path(path).stat().st_mtime_ns

    first, *others = pool.run(distributed(script), 3)
    assert first[0] == 20 << 20 and others == [first] * 2


def test_the_wait_for_a_download_has_a_deadline(pool, tmp_path):
    def script():
        keras.utils.get_file("data.bin", (tmp_path / "data.bin").as_uri(), cache_dir=tmp_path)

    with open(ROOT / "kps" / "one_line" / "files.py", "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pool.fail(distributed(script), kps.DeadlineError, "finish a download", stall_timeout=3)


def interrupted(folder, batches, rows=None, **options):
    def stop():
        elastic.await_checkpoints()
        raise InterruptedError

    rows = np.arange(40, dtype="int32")[:, None] if rows is None else rows
    model, backup = Counter(40), callbacks.BackupAndRestore(str(folder), 1, delete_checkpoint=False)
    with contextlib.suppress(InterruptedError):
        model.fit(
            rows, rows * 0.0, 7, verbose=0, callbacks=[backup, After(batches, stop)], **options
        )
    return model.get_weights()[0].round().tolist()


def test_a_resume_with_a_shuffle_and_another_seed_uses_each_row_once(pool, tmp_path):
    def script(seed, batches):
        np.random.seed(seed)
        return interrupted(tmp_path, batches, epochs=3, steps_per_epoch=3)

    assert sum(pool.run(distributed(lambda: script(0, 4)), 3)[0]) == 28
    uses = pool.run(distributed(lambda: script(1, 99)), 2)[0]
    assert sum(uses) == 40 + 21 and set(uses) == {1, 2}


def test_a_script_with_no_seed_splits_alike_after_a_restart(pool, tmp_path):
    def script(batches, home="home"):
        with mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path / home)):
            np.random.seed()
            kps.distribute()
            return interrupted(tmp_path / "backup", batches, np.random.permutation(40)[:30, None])

    assert sum(pool.run(lambda: script(2))[0]) == 14
    pool.fail(lambda: script(99, "another machine"), kps.ConfigError, "other data", "KPS_SEED=")
    assert sorted(pool.run(lambda: script(99), 3)[0]) == [0] * 10 + [1] * 30
    assert not list(tmp_path.glob("home/kps/*"))
