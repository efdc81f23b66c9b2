"""Files of a model whose optimizer's state is sharded."""

import contextlib
import json
import shutil

import keras
import numpy as np
import pytest
from harness import elastic, one_line, parts
from harness.models import BACKEND, Together, data, mlp
from harness.tasks import ROOT

import kps

X, Y = data(36)
QUICK = {} if BACKEND == "jax" else {"run_eagerly": True}


def compiled(wrap=lambda optimizer: optimizer):
    model = mlp(0, width=16)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.01))
    model.compile(wrap(optimizer), "mse", **QUICK)
    return model


def sharded(optimizer):
    return kps.DistributedOptimizer(optimizer, shard_state=True)


def fit(model, epochs, *callbacks):
    return model.fit(X, Y, 12, epochs, verbose=0, shuffle=False, callbacks=list(callbacks))


def contents(path):
    model = keras.saving.load_model(path)
    return {i: v.numpy() for i, v in enumerate(model.weights + model.optimizer.variables)}


def test_saved_models_are_whole_and_load_in_parts(pool, tmp_path):
    def script():
        folder = tmp_path / str(kps.runtime.session.has_peers())
        folder.mkdir(exist_ok=True)
        model = compiled()
        each_epoch = keras.callbacks.ModelCheckpoint(folder / "epoch{epoch}.keras")
        fit(model, 2, each_epoch, keras.callbacks.ModelCheckpoint(folder / "b.keras", save_freq=3))
        model.save(folder / "end.keras")
        model = keras.saving.load_model(folder / "epoch1.keras")
        held = sum(np.prod(v.shape) for v in model.optimizer.variables) / model.count_params()
        assert held < 0.8 if folder.name == "True" else held > 2
        return parts.outcome(model, fit(model, 1))

    one_line.check(pool, script, shard_state=True)
    for name in ("epoch1.keras", "b.keras", "end.keras"):
        parts.assert_like([contents(tmp_path / "True" / name)], contents(tmp_path / "False" / name))


@pytest.mark.parametrize("others", ["end", "wait", "save", "exchange"])
def test_one_worker_saves_alone(pool, tmp_path, others):
    def run():
        model = compiled(sharded)
        Together().fit(model, X, Y)
        if kps.rank() == 1 or others == "save":
            model.save(tmp_path / f"{kps.rank()}.keras")
        del model
        {"wait": kps.barrier, "exchange": lambda: kps.push_pull(1.0)}.get(others, lambda: None)()

    if others == "exchange":
        return pool.fail(run, kps.MismatchError, "saving the optimizer's state", "push_pull", n=3)
    pool.run(run, 3)
    fit(model := compiled(), 1)
    model.save(tmp_path / "plain.keras")
    parts.assert_like([contents(tmp_path / "1.keras")], contents(tmp_path / "plain.keras"))


def test_a_state_that_only_the_root_has_loaded_is_refused(pool, tmp_path):
    fit(model := compiled(), 1)
    model.save(path := tmp_path / "model.keras")

    def run():
        model = compiled(sharded) if kps.rank() else kps.load_model(path, shard_state=True)
        Together().fit(model, X, Y)

    pool.fail(run, kps.MismatchError, "Load the same file on every worker")


def with_backup(pool, folder, workers, shard_state, stop_after=None):
    def stop():
        elastic.await_checkpoints()
        raise InterruptedError

    def run():
        kps.distribute(shard_state=shard_state)
        backup = keras.callbacks.BackupAndRestore(folder, 2, delete_checkpoint=False)
        stops = [one_line.After(stop_after, stop)] if stop_after else []
        with contextlib.suppress(InterruptedError):
            return parts.outcome(model := compiled(), fit(model, 4, backup, *stops))

    return pool.run(run, workers)


def undisturbed():
    return one_line.plain(lambda: parts.outcome(model := compiled(), fit(model, 4)))


def test_a_checkpoint_resumes_on_any_workers_with_or_without_sharding(pool, tmp_path):
    for workers, shard_state in [(3, True), (2, True), (2, False), (4, True)]:
        with_backup(pool, tmp_path, workers, shard_state, stop_after=2)
        latest = max(tmp_path.glob("checkpoint-*"))
        assert len(list(latest.glob("owned-*"))) == workers * shard_state
        assert json.loads((latest / "manifest.json").read_text())["format"] == 3 + shard_state
    results = with_backup(pool, tmp_path, 1, True)
    assert "Resuming at epoch 3, batch 2" in pool.logs[0]
    parts.assert_like(results, undisturbed())


@pytest.mark.skipif(BACKEND == "jax", reason="There plain Keras's scaled Nadam makes other steps.")
def test_a_stored_checkpoint_goes_on_to_the_same_model(pool, tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "checkpoint-format-4", tmp_path, dirs_exist_ok=True)
    results = with_backup(pool, tmp_path, 2, True)
    assert "Resuming at epoch 2, batch 2" in pool.logs[0]
    (model := compiled()).set_weights(list(np.load(tmp_path / "first-weights.npz").values()))
    parts.assert_like(results, parts.outcome(model, fit(model, 4)))


def test_model_checkpoint_saves_by_batches_after_a_resume_in_mid_epoch(pool, tmp_path):
    def run():
        kps.distribute(shard_state=True)
        saver = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras", save_freq=3)
        fit(compiled(), 4, keras.callbacks.BackupAndRestore(tmp_path / "backup"), saver)

    with_backup(pool, tmp_path / "backup", 2, True, stop_after=2)
    pool.run(run, 2)
    assert "Resuming at epoch 1, batch 3" in pool.logs[0]
    fit(model := compiled(), 4)
    model.save(tmp_path / "plain.keras")
    parts.assert_like([contents(tmp_path / "model.keras")], contents(tmp_path / "plain.keras"))


def test_a_damaged_part_makes_all_take_the_checkpoint_before(pool, tmp_path):
    with_backup(pool, tmp_path, 3, True, stop_after=4)
    part = max(max(tmp_path.glob("checkpoint-*")).glob("owned-*"))
    part.write_bytes(part.read_bytes()[::-1])
    results = with_backup(pool, tmp_path, 2, True)
    assert "Resuming at epoch 1, batch 3" in pool.logs[0]
    assert "is not the one that was written" in "".join(pool.logs)
    parts.assert_like(results, undisturbed())


def test_the_directory_must_be_shared(pool, tmp_path):
    def run():
        kps.distribute(shard_state=True)
        fit(compiled(), 1, keras.callbacks.BackupAndRestore(tmp_path / str(kps.rank())))

    pool.fail(run, kps.ConfigError, "shared file system")
