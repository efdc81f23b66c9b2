"""Whatever happens to its workers, a job under `kps.distribute()` ends as one worker would."""

import signal

import pytest
from harness import elastic, parts
from harness.models import BACKEND
from harness.tasks import until

SCRIPT = {"script": ["one_line_faults"]}
KILL, TERM = int(signal.SIGKILL), int(signal.SIGTERM)


def outcomes(job, *names):
    for name in names or job.names:
        assert "drifted" not in job[name].succeeds()
    return [elastic.said(job[name], "outcome")[-1] for name in names or job.names]


def undisturbed(site, options):
    return outcomes(elastic.Job(site, 1, None, options=options, **SCRIPT))[0]


@pytest.mark.parametrize("options", [{}, {"micro": 2}, {"loss": "dice"}], ids=str)
def test_two_losses_of_which_one_is_rank_zero_in_validation(site, options):
    own = {"worker 0": {"prediction": {12: KILL}}, "worker 2": {"step": {3: KILL}}}
    job = elastic.Job(site, 4, 2, options=options, own=own, **SCRIPT)
    parts.assert_like(outcomes(job, "worker 1", "worker 3"), undisturbed(site, options))
    assert "Epoch 4/4" in job["worker 1"].output and "Epoch" not in job["worker 3"].output


RETURNS = [{"steps": 4}, {"form": "generator", "steps": 4, "fits": 2}]
RETURNS += [{"form": "tf.data", "fits": 2}] if BACKEND == "tensorflow" else [{"loss": "dice"}]


@pytest.mark.parametrize("options", RETURNS, ids=str)
def test_a_worker_leaves_on_sigterm_and_returns(site, options):
    back = 9 if "fits" not in options else 26
    own = {"worker 0": {"awaits": back}, "worker 1": {"step": {2: TERM}}}
    job = elastic.Job(site, 3, 2, options=options, own=own, **SCRIPT)
    assert job["worker 1"].wait() == 143
    until(lambda: len(elastic.said(job["worker 0"], "step")) >= back, "the time to return")
    job.start("worker 1")
    found = outcomes(job)
    assert any(step["size"] == 3 for step in elastic.said(job["worker 1"], "step"))
    parts.assert_like(found, undisturbed(site, options))


@pytest.mark.parametrize("least", [None, 3])
def test_all_stop_on_sigterm_and_fewer_resume(site, tmp_path, least):
    options = {"micro": 2, "steps": 4}
    backup = options | {"backup": str(tmp_path)}
    job = elastic.Job(
        site, 3, least, options=backup, own={"worker 1": {"step": {6: TERM}}}, **SCRIPT
    )
    assert [task.wait() for task in job.tasks.values()] == [143] * 3
    resumed = elastic.Job(site, 2, None, options=backup, **SCRIPT)
    parts.assert_like(outcomes(resumed), undisturbed(site, options))
    assert elastic.said(resumed["worker 0"], "step")[0]["updates"] > 6
