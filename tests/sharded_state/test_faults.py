"""Sharded state through the loss of workers."""

import random
import signal
import threading
import time

import keras
import pytest
from harness import elastic, parts
from harness.models import BACKEND, Alone, Together, data, mlp, reset
from harness.tasks import until

import kps
from kps.runtime import session

SCRIPT = {"script": ["one_line_faults"]}
KILL, TERM = int(signal.SIGKILL), int(signal.SIGTERM)
SHARDS = {"shards": True}


def outcomes(job, *names):
    for name in names or job.names:
        assert "drifted" not in job[name].succeeds()
    return [elastic.said(job[name], "outcome")[-1] for name in names or job.names]


def undisturbed(site, **options):
    return outcomes(elastic.Job(site, 1, None, options=options, **SCRIPT))[0]


@pytest.mark.parametrize("dealt", [True, False])
def test_a_step_commits_on_all_workers_or_on_none(pool, tmp_path, dealt):
    """The job fails at random moments. Without the line, one worker has fewer batches."""
    x, y = data(26)

    def train(side):
        model = mlp(0, width=16)
        optimizer = keras.optimizers.Adam(0.01, epsilon=1e-3, global_clipnorm=0.1, use_ema=True)
        callbacks = [
            keras.callbacks.LambdaCallback(on_batch_end=lambda *_, **__: time.sleep(0.005))
        ]
        if isinstance(side, Together):
            kps.DistributedOptimizer(optimizer, shard_state=True)
            callbacks.append(kps.callbacks.BackupAndRestore(tmp_path, 2))
        model.compile(optimizer, "mse", run_eagerly=BACKEND == "torch")
        if dealt:
            return parts.outcome(model, model.fit(x, y, 12, 12, 0, callbacks, shuffle=False))
        return parts.outcome(model, side.fit(model, x, y, *callbacks, epochs=12))

    def run():
        job, is_over, draw = session.current(), threading.Event(), random.Random(kps.rank())
        if dealt:
            kps.distribute(shard_state=True)

        def disturb():
            while not is_over.wait(draw.uniform(0.1, 1)):
                with (engine := job.engine).held() as is_open:
                    if is_open and job.replay.in_fit:
                        engine.abort(kps.PeerLostError("The link is lost."))

        (thread := threading.Thread(target=disturb)).start()
        try:
            return train(Together()), job.generation.number
        finally:
            is_over.set()
            thread.join()

    results, generations = zip(*pool.run(run, 3, min_workers=3), strict=True)
    reset()
    right = train(Alone(3))
    # With `kps.shard`, a loss leaves some batches out of the logs.
    names = [name for name in right if dealt or name != "loss"]
    parts.assert_like([{n: own[n] for n in names} for own in results], {n: right[n] for n in names})
    assert generations[0] > 3


@pytest.mark.parametrize("options", [{}, {"micro": 2}, {"loss": "dice"}], ids=str)
def test_two_workers_are_lost_in_turn(site, tmp_path, options):
    own = {"worker 0": {"prediction": {12: KILL}}, "worker 1": {"step": {3: KILL}}}
    saves = {"saves": str(tmp_path / "model.keras")}
    job = elastic.Job(site, 4, 2, options=options | SHARDS | saves, own=own, **SCRIPT)
    parts.assert_like(outcomes(job, "worker 2", "worker 3"), undisturbed(site, **options))
    assert int(keras.saving.load_model(saves["saves"]).optimizer.iterations) == 24


@pytest.mark.parametrize("step", [2, 3])
def test_a_new_rank_0_saves_at_the_batches_that_the_others_foresee(site, tmp_path, step):
    saves, own = {"saves": str(tmp_path / "model.keras")}, {"worker 0": {"step": {step: KILL}}}
    job = elastic.Job(site, 3, 2, options=SHARDS | saves, own=own, **SCRIPT)
    parts.assert_like(outcomes(job, "worker 1", "worker 2"), undisturbed(site))
    assert int(keras.saving.load_model(saves["saves"]).optimizer.iterations) == 24


def test_a_newcomer_takes_its_share_and_ends_alone(site):
    own = {"worker 0": {"awaits": 29, "step": {36: TERM}}, "worker 1": {"step": {2: TERM}}}
    job = elastic.Job(site, 2, 1, options=SHARDS | {"fits": 2}, own=own, **SCRIPT)
    assert job["worker 1"].wait() == 143
    until(lambda: len(elastic.said(job["worker 0"], "step")) >= 29, "the time to return")
    job.start("worker 1")
    parts.assert_like(outcomes(job, "worker 1"), undisturbed(site, fits=2))
    assert job["worker 0"].wait() == 143


@pytest.mark.parametrize("has_backup", [True, False])
def test_both_owners_are_lost(site, tmp_path, has_backup):
    options = SHARDS | ({"backup": str(tmp_path)} if has_backup else {})
    own = {f"worker {rank}": {"step": {9: KILL}} for rank in (2, 3)}
    job = elastic.Job(site, 5, 2, options=options, own=own, **SCRIPT)
    if not has_backup:
        assert job["worker 0"].wait() == 1
        assert "Both owners of a part of the optimizer's state are lost" in job["worker 0"].output
        return
    parts.assert_like(outcomes(job, "worker 0", "worker 1", "worker 4"), undisturbed(site))
    assert "are lost. The job resumes from its latest checkpoint" in job["worker 0"].output
    assert "Resuming at epoch 2, batch 1" in job["worker 0"].output


@pytest.mark.parametrize("least", [None, 3])
def test_all_stop_on_sigterm_and_fewer_resume(site, tmp_path, least):
    options, own = SHARDS | {"backup": str(tmp_path)}, {"worker 1": {"step": {8: TERM}}}
    job = elastic.Job(site, 3, least, options=options, own=own, **SCRIPT)
    assert [task.wait() for task in job.tasks.values()] == [143] * 3
    resumed = elastic.Job(site, 2, None, options=options, **SCRIPT)
    parts.assert_like(outcomes(resumed), undisturbed(site))
    assert elastic.said(resumed["worker 0"], "step")[0]["updates"] > 8


def test_a_step_outside_fit_is_refused(pool):
    def run():
        (model := mlp(0)).compile(kps.DistributedOptimizer("adam", shard_state=True), "mse")
        model.train_on_batch(*data(4))

    pool.fail(run, kps.ConfigError, "outside fit", min_workers=2)
