"""With `kps.shard`, each example is used once in each epoch, whatever happens to the workers."""

import signal

import numpy as np
import pytest
from harness.elastic import Job, said
from harness.models import BACKEND

KILL, TERM, ROWS = int(signal.SIGKILL), int(signal.SIGTERM), 50
STREAMS = ["dataset"] if BACKEND == "tensorflow" else ["loader", "stream"]
ENDLESS = {"kind": "endless", "fit": {"steps_per_epoch": 4}}
CASES = {kind: {"kind": kind, "validation": {}} for kind in ["arrays", "PyDataset", *STREAMS]}
CASES |= {"split": {"fit": {"validation_split": 0.3}}, "long pass": {"fit": {"steps_per_epoch": 3}}}
CASES |= {"dataset that repeats": ENDLESS} if BACKEND == "tensorflow" else {}
_undisturbed = {}


def start(site, workers, least, options, own=None, **more):
    return Job(site, workers, least, options=options, own=own, script=["fit_shards"], **more)


def states(*tasks):
    return {state["epoch"]: state for task in tasks for state in said(task, "state")}


def undisturbed(site, options):
    if (key := str(options)) not in _undisturbed:
        job = start(site, 3, 3, options)
        job.ends_alike()
        _undisturbed[key] = states(job["worker 0"])
    return _undisturbed[key]


def assert_as_undisturbed(site, found, options):
    wanted = undisturbed(site, options)
    assert found.keys() == wanted.keys()
    for epoch, state in found.items():
        np.testing.assert_allclose(state["uses"], wanted[epoch]["uses"], atol=1e-6)
        for ours, theirs in zip(state["head"], wanted[epoch]["head"], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)
        assert state["error"] == pytest.approx(wanted[epoch]["error"], rel=1e-5)
        if not {"fit", "warm_up"} & options.keys():
            assert state["uses"] == [epoch + 1] * ROWS


@pytest.mark.parametrize("case", CASES)
def test_kills(site, case):
    own = {"worker 0": {"step": {2: KILL}}, "worker 2": {"step": {6: KILL}}}
    job = start(site, 3, 1, CASES[case], own)
    job.ends_alike(*own)
    assert_as_undisturbed(site, states(job["worker 1"]), CASES[case])


def test_split_leaves_out_the_same_rows_as_one_process_and_no_others(site):
    assert undisturbed(site, CASES["split"])[2]["uses"] == [3] * 33 + [0] * 17


def test_long_pass_uses_each_row_once_in_two_epochs(site):
    assert undisturbed(site, CASES["long pass"])[1]["uses"] == [1] * ROWS


@pytest.mark.parametrize("case", CASES)
def test_sigterm_and_resumes_on_fewer_and_on_more_workers(site, tmp_path, case):
    options, tasks = CASES[case] | {"backup": [str(tmp_path), 2], "divides": True}, []
    for workers, fault in ((3, {"step": {1: TERM}}), (1, {"step": {5: KILL}}), (4, {})):
        job = start(site, workers, None, options, {"worker 0": fault})
        tasks.append(job["worker 0"])
        ended = [task.wait() for task in job.tasks.values()]
        assert ended == {3: [143] * 3, 1: [-KILL], 4: [0] * 4}[workers], tasks[-1].output
    assert_as_undisturbed(site, states(*tasks), CASES[case])


@pytest.mark.parametrize("case", ["arrays", "PyDataset", STREAMS[0]])
def test_worker_that_returns_in_mid_epoch(site, case):
    job = start(site, 3, 3, CASES[case], {"worker 0": {"step": {7: KILL}}})
    job["worker 0"].wait()
    job.start("worker 0")
    job.ends_alike()
    assert_as_undisturbed(site, states(job["worker 1"]), CASES[case])


def test_last_batch_that_only_the_lost_worker_had_and_a_loss_in_validation(site):
    own = {"worker 0": {"step": {4: KILL}}, "worker 2": {"validation": {10: KILL}}}
    job = start(site, 3, 1, CASES["PyDataset"], own)
    job.ends_alike(*own)
    assert_as_undisturbed(site, states(job["worker 1"]), CASES["PyDataset"])


def test_several_steps_in_a_call(site):
    options = CASES["arrays"] | {"compile": {"steps_per_execution": 2}}
    job = start(site, 3, 1, options, {"worker 1": {"step": {2: KILL}}})
    job.ends_alike("worker 1")
    assert_as_undisturbed(site, states(job["worker 0"]), CASES["arrays"])


def test_data_of_their_own_is_refused_unless_the_job_waits_for_it(site):
    options = {"kind": "own", "of": 2}
    for task in start(site, 2, 1, options).tasks.values():
        task.fails("kps.ConfigError", "worker 1: 7 batches of 4", "KPS_MIN_WORKERS=2")
    job = start(site, 2, 2, options, {"worker 0": {"step": {9: KILL}}})
    job["worker 0"].wait()
    job.start("worker 0").fails("not that with which it began")  # It has read its new rank.
    job.start("worker 0", own=0)
    job.ends_alike()
    assert [state["uses"] for state in said(job["worker 1"], "state")][-1] == [3] * ROWS


@pytest.mark.parametrize(
    ("first", "workers", "then", "mention"),
    [
        ({"kind": "own", "of": 2}, 1, {}, "on 2 workers that each had data of their own"),
        ({}, 2, {"fit": {"batch_size": 5}}, "with another batch_size"),
        ({"warm_up": "scaled"}, 1, {}, "Put 2 in place of kps.size()"),
        *[({"kind": "dataset", "skips": True}, 1, {}, "take or skip")] * (BACKEND == "tensorflow"),
    ],
    ids=["own data", "batch size", "rate", *["dataset"] * (BACKEND == "tensorflow")],
)
def test_resume_in_mid_epoch_that_would_miss_rows_is_refused(
    site, tmp_path, first, workers, then, mention
):
    options = first | {"backup": [str(tmp_path)]}
    job = start(site, 2, None, options, {"worker 0": {"step": {2: TERM}}})
    assert [task.wait() for task in job.tasks.values()] == [143, 143]
    start(site, workers, None, options | then)["worker 0"].fails("kps.ConfigError", mention)


def test_warm_up_goes_on_as_it_began(site, tmp_path):
    options = {"warm_up": 0.3, "backup": [str(tmp_path)]}
    first = start(site, 3, None, options, {"worker 0": {"step": {1: TERM}}})
    assert [task.wait() for task in first.tasks.values()] == [143] * 3
    (second := start(site, 1, None, options)).ends_alike()
    assert_as_undisturbed(site, states(second["worker 0"]), {"warm_up": 0.3})


@pytest.mark.parametrize("again", ["constant", "asks"])
def test_fit_that_begins_after_a_loss_keeps_the_joined_batch(site, again):
    job = start(site, 3, 2, {"epochs": 1, "again": again}, {"worker 1": {"step": {2: KILL}}})
    assert job.ends_alike("worker 1")["updates"] == 2 * 5


def used(mode, *tasks, fewest=2):
    """Returns how often each row counts in the first epoch."""
    if mode == "async":  # The servers add 1/N of each change.
        uses = np.array(states(*tasks)[0]["uses"])
        return np.digitize(uses, [0.1, 1 / fewest + 0.1])
    steps = (step for task in tasks for step in said(task, "rows") if step["epoch"] == 0)
    return np.bincount([row for step in steps for row in step["rows"]], minlength=ROWS)


@pytest.mark.parametrize("mode", ["async", "local"])
@pytest.mark.parametrize(("workers", "kind"), [(1, "arrays"), (3, "arrays"), (3, "whole")])
def test_resume_goes_on_with_each_shard_where_it_was(site, tmp_path, mode, workers, kind):
    options = {"mode": mode, "backup": [str(tmp_path)], "epochs": 1, "kind": kind}
    options["fit"] = {"batch_size": 2 if kind == "whole" else 1}
    own = {"worker 0": {"step": {12: TERM}}, "worker 1": {"pause": 0.2}}
    first = start(site, 2, None, options, own, KPS_TRANSPORT="tcp")
    assert [task.wait() for task in first.tasks.values()] == [143, 143]
    second = start(site, workers, None, options, KPS_TRANSPORT="tcp")
    second.ends_alike()
    tasks = [*first.tasks.values(), *second.tasks.values()]
    assert used(mode, *tasks, fewest=min(workers, 2)).tolist() == [1] * ROWS


def test_checkpoint_of_asynchronous_steps_holds_the_updates_that_it_counts(site, tmp_path):
    options = {"mode": "async", "backup": [str(tmp_path), 4], "epochs": 1, "fit": {"batch_size": 1}}
    first = start(site, 2, None, options, {"worker 1": {"pause": 0.02, "step": {10: KILL}}})
    first["worker 0"].fails("kps.PeerLostError")
    second = start(site, 2, None, options)
    second.ends_alike()
    assert "Resuming at epoch 1" in second["worker 0"].output
    assert used("async", second["worker 0"]).tolist() == [1] * ROWS


@pytest.mark.parametrize("mode", ["async", "local"])
@pytest.mark.parametrize(("kind", "size"), [("arrays", 1), ("whole", 3)])
def test_kill_at_own_pace_skips_no_row_and_repeats_only_the_latest(site, mode, kind, size):
    options = {"mode": mode, "epochs": 2, "pause": 0.02, "kind": kind, "fit": {"batch_size": size}}
    job = start(site, 3, 2, options, {"worker 1": {"step": {12: KILL}}}, KPS_TRANSPORT="tcp")
    job.ends_alike("worker 1")
    counts = used(mode, *job.tasks.values())
    assert counts.min() == 1 and counts.max() <= 2 and counts.sum() < ROWS + 12, counts
