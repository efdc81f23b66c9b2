"""`kps.Loop` through kills, returns and restarts. The oracle is always one process with no kps."""

import json
import random
import shutil
import signal
import threading
import time

import numpy as np
import pytest
from harness import own_loops
from harness.elastic import said
from harness.tasks import ROOT, script

import kps
from kps.runtime import session

KILL, TERM = int(signal.SIGKILL), int(signal.SIGTERM)


def start(site, cluster, index, least=1, **options):
    command = script("own_loop", json.dumps(options))
    env = {"KPS_MIN_WORKERS": least or "", "PYTHONPATH": ROOT / "tests", "OMP_NUM_THREADS": 1}
    return site.task(cluster, "worker", index, command, **env)


def check(task, **options):
    task.succeeds()
    (result,) = said(task, "result")
    own_loops.check((result["state"], result["history"]), **options)


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("scaled", "backward 3", "update 9"),
        ("accumulates", "step 3", "validation 11"),
        ("DDP", "update 1", "between 1"),
        ("jax", "step 4", "update 12"),
    ],
)
def test_two_of_three_workers_are_killed(site, kind, first, second):
    cluster, orders = site.cluster(worker=3), [{first: KILL}, {}, {second: KILL}]
    tasks = [start(site, cluster, i, kind=kind, orders=orders[i]) for i in range(3)]
    check(tasks[1], kind=kind)
    assert [task.wait() for task in tasks[::2]] == [-KILL] * 2


@pytest.mark.parametrize("kind", ["accumulates", "scaled", "words", "jax"])
def test_the_job_fails_at_random_moments_and_goes_on(pool, kind):
    def run():
        job, is_over, draw = session.current(), threading.Event(), random.Random(kps.rank())

        def disturb():
            while not is_over.wait(draw.uniform(0.05, 0.6)):
                with (engine := job.engine).held() as is_open:
                    if is_open and job.replay.in_fit:
                        engine.abort(kps.PeerLostError("The link is lost."))

        (thread := threading.Thread(target=disturb)).start()
        try:
            result = own_loops.train(kps.Loop, lambda *_: time.sleep(0.005), kind=kind, epochs=6)
        finally:
            is_over.set()
            thread.join()
        return result, job.generation.number

    for result, generations in pool.run(run, 3, min_workers=3):
        own_loops.check(result, kind=kind, epochs=6)
        assert generations > 3


@pytest.mark.parametrize(
    ("kind", "number", "where"),
    [("accumulates", KILL, "step 9"), ("DDP", TERM, "between 1"), ("jax", KILL, "step 9")],
)
def test_a_worker_comes_back_and_finishes_alone(site, tmp_path, kind, number, where):
    cluster, gate = site.cluster(worker=2), tmp_path / "gate"
    old = start(site, cluster, 0, kind=kind, orders={where: str(gate), "step 18": TERM})
    start(site, cluster, 1, kind=kind, orders={"step 2": number}).wait()
    old.says('@["order"')
    new = start(site, cluster, 1, kind=kind)
    new.says("has found the job running")
    time.sleep(1)  # For the survivor to hear of it.
    gate.touch()
    check(new, kind=kind)
    assert said(new, "step")[0]["number"] >= 9


@pytest.mark.parametrize(
    ("kind", "number", "where"),
    [("scaled", KILL, "step 11"), ("accumulates", TERM, "step 9"), ("jax", KILL, "step 8")],
)
def test_a_job_resumes_on_other_workers(site, pool, tmp_path, kind, number, where):
    options = {"kind": kind, "backup": str(tmp_path), "save_every": 5}
    cluster = site.cluster(worker=2)
    first = [start(site, cluster, i, 0, orders={where: number}, **options) for i in range(2)]
    assert [task.wait() for task in first] == [-KILL if number == KILL else 143] * 2

    def run(epochs):
        steps = []
        return own_loops.train(
            kps.Loop, lambda *at: steps.append(at), epochs=epochs, **options
        ), steps

    result, steps = pool.run(lambda: run(3), 3)[0]
    own_loops.check(result, kind=kind)
    assert steps[0] == ("step", 7 if kind == "jax" else 10)
    result, steps = pool.run(lambda: run(4), 1)[0]
    own_loops.check(result, kind=kind, epochs=4)
    assert steps[0] == ("step", 21)


def test_a_checkpoint_opens_with_numpy_and_fits_only_its_model(pool, tmp_path):
    state, _ = pool.run(lambda: own_loops.train(kps.Loop, backup=tmp_path, epochs=1))[0]
    (path,) = tmp_path.glob("checkpoint-*/state.npz")
    np.testing.assert_array_equal(np.load(path)["0 Sequential/0.weight"].ravel(), state[:8])
    other = lambda: own_loops.train(kps.Loop, backup=tmp_path, kind="words")  # noqa: E731
    pool.fail(other, kps.ConfigError, "does not fit this model")
    assert path.exists()


@pytest.mark.parametrize("kind", ["scaled", "jax"])
@pytest.mark.parametrize("folder", ["loop-format-3", "loop-format-4"])
def test_a_stored_checkpoint_goes_on_to_the_same_model(pool, tmp_path, kind, folder):
    shutil.copytree(ROOT / "tests" / "data" / folder / kind, tmp_path, dirs_exist_ok=True)

    def run():
        steps = []
        return own_loops.train(
            kps.Loop, lambda *at: steps.append(at), kind=kind, backup=tmp_path
        ), steps

    result, steps = pool.run(run)[0]
    own_loops.check(result, kind=kind)
    assert steps[0] == ("step", 7)


@pytest.mark.parametrize("kind", ["plain", "jax"])
def test_sharded_state_passes_through_a_newcomer(site, tmp_path, kind):
    cluster, gate, options = (
        site.cluster(worker=3),
        tmp_path / "gate",
        {"kind": kind, "shards": True},
    )
    old = start(site, cluster, 0, orders={"step 9": str(gate), "step 16": TERM}, **options)
    other = start(site, cluster, 1, orders={"step 18": TERM}, **options)
    start(site, cluster, 2, orders={"update 3": KILL}, **options).wait()
    old.says('@["order"')
    new = start(site, cluster, 2, **options)
    new.says("has found the job running")
    time.sleep(1)  # For the survivors to hear of it.
    gate.touch()
    check(new, kind=kind)
    assert [old.wait(), other.wait()] == [143] * 2
