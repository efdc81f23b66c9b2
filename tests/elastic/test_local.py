"""`mode="local"` while workers are lost, and join."""

import signal

import pytest
from harness.elastic import ROWS, Job, said

KILL, TERM = int(signal.SIGKILL), int(signal.SIGTERM)
LOCAL = {"mode": "local", "batch": 1}


@pytest.mark.parametrize(
    "apart", [["worker 0", "worker 1", "worker 2"], ["worker 2"]], ids=["3", "2"]
)
def test_survivors_keep_their_own_steps_and_a_newcomer_joins_in_mid_epoch(site, endless, apart):
    own = {"worker 0": {"step": {21: KILL}}, "worker 2": {"pause": 0.06}}
    options = endless | LOCAL | {"seed": 10}  # Some seeds start so well that the loss cannot halve.
    job = Job(site, 3, 1, options=options, own=own, apart=apart)
    (lost := job["worker 0"]).wait()
    job.wait_for("worker 1", "step", size=2)
    job.start("worker 0")
    for _ in range(3):
        job.wait_for("worker 0", "epoch", size=3)
    endless.end()
    job.ends_alike()
    # The slow one was behind at the loss, and has skipped nothing.
    batches = [step["batch"] for step in said(job["worker 2"], "step") if step["epoch"] == 1]
    steps = [step for task in (lost, *job.tasks.values()) for step in said(task, "step")]
    assert batches == list(range(len(batches)))
    assert ROWS <= sum(step["epoch"] == 1 for step in steps) <= ROWS + 5  # The lost one made 5.
    assert said(job["worker 0"], "step")[0]["updates"] > 21
    losses = [epoch["loss"] for epoch in said(job["worker 1"], "epoch")]
    assert losses[-1] < 0.5 * losses[0] and max(losses[2:]) < losses[0]


def test_loss_while_the_others_wait_at_the_end_of_the_epoch(site):
    own = {"worker 1": {"pause": 0.1, "step": {14: KILL}}}
    job = Job(site, 3, 2, options=LOCAL, own=own, apart=["worker 2"])
    job.ends_alike("worker 1")
    assert len(said(job["worker 0"], "epoch")) == 3


@pytest.mark.parametrize("least", [None, 3])
def test_sigterm_saves_the_steps_of_all_and_fewer_workers_resume(site, tmp_path, least):
    options = LOCAL | {"backup": [str(tmp_path / "backup")], "pause": 0.02}
    own = {"worker 1": {"step": {19: TERM}}}
    job = Job(site, 3, least, options=options, own=own, apart=["worker 2"])
    assert [task.wait() for task in job.tasks.values()] == [143] * 3, job["worker 0"].output
    job = Job(site, 2, None, options=options, apart=["worker 1"])
    job.ends_alike()
    assert "Resuming at epoch 2" in job["worker 0"].output


def test_without_min_workers_a_loss_is_named_on_all_hosts(site):
    own = {"worker 1": {"step": {5: KILL}}}
    job = Job(site, 3, None, options=LOCAL | {"epochs": 999}, own=own, apart=["worker 2"])
    for name in ("worker 0", "worker 2"):
        job[name].fails("PeerLostError", "worker 1")
