"""With KPS_MIN_WORKERS, an unchanged fit goes on without a lost task."""

import itertools
import signal

import keras
import numpy as np
import pytest
from harness import models
from harness.elastic import NUMPY, ROWS, Job, rows, said
from harness.hosts import drop
from harness.tasks import script, warm_script

KILL, FREEZE = int(signal.SIGKILL), int(signal.SIGSTOP)
FAULTS = {"killed": KILL, "frozen": FREEZE}
# Wide enough for the gradients to go through the servers.
WIDE = {"width": 8000}


def updates_of(task):
    return [step["updates"] for step in said(task, "step")]


@pytest.mark.parametrize(
    ("fault", "victim", "transport", "replica"),
    [
        *itertools.product(FAULTS, ["worker 0", "worker 2", "ps 0"], ["auto", "tcp"], ["numpy"]),
        ("frozen", "worker 2", "auto", "keras"),
        ("killed", "ps 0", "tcp", "keras"),
    ],
)
def test_lost_task(site, tmp_path, fault, victim, transport, replica):
    fault, script = FAULTS[fault], NUMPY if replica == "numpy" else {}
    gate = tmp_path / "gate"
    own = (
        {"worker 1": {"step": {5: str(gate)}}}
        if victim == "ps 0"
        else {victim: {"step": {5: fault}}}
    )
    apart = ["worker 1", "ps 0"] if transport == "auto" else []  # Or the ps task would sum nothing.
    env = {"KPS_TRANSPORT": transport, "KPS_PEER_TIMEOUT": 3}
    job = Job(site, 3, 2, 1, options=WIDE, own=own, apart=apart, **env, **script)
    if victim == "ps 0":
        job["worker 1"].says('"order"')
        job[victim].signal(fault)
        gate.touch()
    end = job.ends_alike(victim)
    # The NumPy replica cuts its data anew for each epoch. No step is lost.
    assert end["updates"] == (8 + 2 * 12 if script and victim != "ps 0" else 3 * 8)
    assert updates_of(job["worker 1"]) == list(range(1, end["updates"] + 1))
    assert any(f"kps: {victim} at" in task.output for task in job.tasks.values())


@pytest.mark.core
@pytest.mark.parametrize(
    "compiled",
    [{}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 3}],
    ids=["graph", "xla", "eager", "several steps"],
)
def test_result_is_that_of_one_process_on_the_joined_batches(site, tmp_path, compiled):
    own = {"worker 0": {"step": {3: KILL}}}
    Job(
        site, 3, 2, options={"compile": compiled}, own=own, script=["fit_and_keep_state", tmp_path]
    ).ends_alike("worker 0")

    models.reset()
    model = models.mlp(0, features=4)
    model.compile(keras.optimizers.Adam(0.01, global_clipnorm=0.1), "mse")
    x, y = rows()
    for batch in [slice(first, first + 15) for first in range(0, ROWS, 15)] * 2:
        model.train_on_batch(x[batch], y[batch])
    models.assert_close(np.load(tmp_path / "state0.npz").values(), models.state(model))


@pytest.mark.parametrize("hook", ["validation", "epoch_end", "train_end"])
def test_rank_zero_lost_between_steps(site, hook):
    own = {"worker 0": {hook: {24 if hook == "train_end" else 8: KILL}}}
    job = Job(site, 3, 2, options={"validation": {}}, own=own)
    assert job.ends_alike("worker 0")["updates"] == 24
    losses = [[epoch["loss"] for epoch in said(job[f"worker {i}"], "epoch")] for i in (1, 2)]
    assert losses[0] == losses[1] and len(losses[0]) == 3


def test_survivor_that_is_behind_takes_the_state_of_the_one_ahead(site):
    # Worker 1 stays without the result of a step that the other two complete.
    job = Job(
        site,
        3,
        2,
        options={"compile": {"run_eagerly": True}, "epochs": 1},
        script=["lose_a_result"],
    )
    assert job.ends_alike()["updates"] == 8
    assert said(job["worker 1"], "fault") and "The result is lost." in job["worker 0"].output
    for task in job.tasks.values():
        assert updates_of(task) == list(range(1, 9))


def test_step_with_two_optimizers_is_never_half_applied(site):
    Job(site, 3, 2, script=["two_optimizers"]).ends_alike("worker 2")


def test_slow_worker_is_waited_for_while_the_others_regroup(site):
    cluster = site.cluster(worker=4)
    cluster["worker"][1] = f"localhost:{site.port()}"
    tasks = site.job(cluster, warm_script("slow_worker"), KPS_MIN_WORKERS=1, KPS_PEER_TIMEOUT=2)
    for i in range(3):
        tasks[f"worker {i}"].succeeds()


def test_broadcast_whose_root_is_lost_fails(site):
    job = Job(site, 3, 1, script=["lose_the_root"], KPS_START_TIMEOUT=10)
    for i in (1, 2):
        job[f"worker {i}"].fails("kps.PeerLostError: worker 0 was rank 0 and the root")


def test_mismatch_still_ends_the_job(site):
    for task in Job(site, 2, 1, 1, script=["mismatch"]).tasks.values():
        task.fails("kps.MismatchError")


def test_too_few_workers_wait_and_then_fail(site):
    job = Job(site, 3, 3, script=["lose_one_of_three"], KPS_START_TIMEOUT=5)
    for i in (0, 1):
        job[f"worker {i}"].fails(
            "kps.PeerLostError: worker 2 at", "for workers to return", "KPS_MIN_WORKERS is 3"
        )


def cut(bed, one, other):
    for side, far in ((one, other), (other, one)):
        for host in side:
            drop(bed, host, f"ip saddr {{ {','.join(map(bed.ip, far))} }}")


@pytest.mark.parametrize(
    ("places", "losers"),
    [
        ([0, 1, 2, 3], ["worker 0"]),
        ([0, 1, 2], ["worker 1"]),
        ([0, 0, 1, 1, 2], ["worker 2", "worker 3"]),
        ([0, 1, 1, 2], ["worker 0"]),
        ([0, 0, 1, 2], ["ps 0"]),
    ],
    ids=["majority", "tie", "tie with shared memory", "majority with shared memory", "ps"],
)
def test_partition(site, hosts, tmp_path, places, losers):
    """`places` are the hosts of the workers and, last, of the ps task."""
    bed, gate, end = hosts(max(places) + 1), tmp_path / "gate", tmp_path / "end"
    options = WIDE | {"step": {3: str(gate)}, "epochs": 10_000, "until": str(end)}
    job = Job(
        site, len(places) - 1, 1, 1, options=options, on=(bed, places), KPS_PEER_TIMEOUT=3, **NUMPY
    )
    winners = [name for name in job.names if name not in losers]
    for name in job.names[:-1]:
        job[name].says('"order"')
    cut(bed, *({job.hosts[name] for name in side} for side in (winners, losers)))
    gate.touch()
    job.wait_for(winners[0], "epoch", epoch=1)
    for host in bed.hosts:
        bed.run(host, "nft flush ruleset")
    if losers == ["ps 0"]:
        job[winners[0]].says("A task has come to join")
        losers = []
    for name in losers:
        job[name].fails(f"kps.PeerLostError: The job has gone on without {name}")
        assert updates_of(job[name]) == [1, 2, 3]
    end.touch()
    job.ends_alike(*losers)


def test_frozen_worker_that_wakes_cannot_touch_the_job(site, tmp_path):
    options = WIDE | {"epochs": 10_000, "until": str(tmp_path / "end")}
    own = {"worker 0": {"step": {2: FREEZE}}}
    job = Job(site, 3, 1, options=options, own=own, KPS_PEER_TIMEOUT=3, **NUMPY)
    job.wait_for("worker 1", "step", size=2)
    job["worker 0"].signal(signal.SIGCONT)
    job["worker 0"].fails("The job has gone on without worker 0", "Start this task again")
    assert updates_of(job["worker 0"]) == [1, 2]
    (tmp_path / "end").touch()
    assert job.ends_alike("worker 0")["size"] == 2


@pytest.mark.parametrize(("kind", "index", "left"), [("worker", 2, 2), ("ps", 0, 3)])
def test_task_whose_membership_thread_fails_says_so_and_leaves(site, kind, index, left):
    cluster, broken = site.cluster(worker=3, ps=1), f'"{kind}", "index": {index}'
    tasks = site.job(cluster, script("break_membership"), KPS_MIN_WORKERS=2, BROKEN=broken)
    tasks.pop(f"{kind} {index}").fails("membership thread failed with OSError: no more files")
    for name in ("worker 0", "worker 1"):
        assert f"going on with {left}" in tasks[name].succeeds()
