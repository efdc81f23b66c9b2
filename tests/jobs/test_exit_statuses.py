"""Status 0 means that the work is done, and a success is never reported as a failure."""

import re
import signal

import pytest
from harness.tasks import KPS, PYTHON, script, until, warm_script

ELASTIC = [*KPS, "run", "-n", 3, "--min-workers", 1]
APART = "worker 0, worker 1 have each trained the model alone"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([0, "before a barrier", "raise"], 1),
        ([0, "before a barrier", 7], 7),
        ([0, "before a barrier", 7, "lingers"], 7),
        ([1, "before a barrier", -1], 255),
        ([2, "at the end", "raise"], 1),
        ([2, "before init", "raise"], 1),
        ([2, "before a barrier", "raise", "after a loss"], 1),
        ([1, "at the end", "break"], 1),
    ],
    ids=str,
)
def test_error_in_a_script_is_no_lost_machine(site, arguments, status):
    launcher = site.start([*ELASTIC, *script("end_badly", *arguments)])
    assert launcher.wait() == status, launcher.output
    last = f"worker {arguments[0]} failed first: it exited with status {status}.\n"
    assert launcher.output.endswith(last), launcher.output
    assert "PASSED" not in launcher.output or "at the end" in arguments


@pytest.mark.parametrize(
    ("how", "mention"), [("raise", "failed with OSError: disk full"), (7, "worker 0 has ended")]
)
def test_error_in_a_script_fails_the_other_workers_with_no_launcher(site, how, mention):
    command = script("end_badly", 0, "before a barrier", how)
    tasks = site.job(site.cluster(worker=3, ps=1), command, KPS_MIN_WORKERS=1)
    tasks.pop("worker 0").fails()
    for task in tasks.values():
        task.fails("kps.PeerLostError", mention if task is not tasks["ps 0"] else "")


def test_error_restarts_the_whole_job_and_not_one_worker(site):
    command = script("end_badly", 0, "before a barrier", "raise")
    output = site.start([*ELASTIC, "--max-restarts", 1, *command]).fails()
    assert output.count("starting the job again") == 1 and "is started again" not in output


def test_worker_that_its_own_handler_of_sigterm_ends_is_lost(site):
    command = script("end_badly", 1, "before a barrier", "preempt")
    assert site.start([*ELASTIC, *command]).succeeds().count("PASSED") == 2


@pytest.mark.parametrize("least", ["", 1])
@pytest.mark.parametrize(("how", "mention"), [("drift", "have drifted"), ("break", "disk full")])
def test_error_in_work_that_lands_at_exit_fails_rank_zero_too(site, least, how, mention):
    command = script("end_badly", 1, "at the end", how)
    for task in site.job(site.cluster(worker=2), command, KPS_MIN_WORKERS=least).values():
        assert "Exception ignored" not in task.fails(mention)


@pytest.mark.parametrize(("more", "finishers"), [([], 3), (["lose one more"], 2)])
def test_job_that_succeeds_after_all_workers_were_lost(site, tmp_path, more, finishers):
    command = script("lose_all_after_regrouping", tmp_path / "mark", *more)
    output = site.start([*ELASTIC, "--max-restarts", 1, *command]).succeeds()
    assert output.count("is started again") == 3 and output.count("DONE") == finishers, output


@pytest.mark.parametrize(
    ("how", "last"), [("hang", "did not call kps.init() in time"), (0, "ended without calling")]
)
def test_worker_that_never_comes_is_named_and_not_the_one_that_waits(site, how, last):
    command = [*KPS, "run", "-n", 2, *script("end_badly", 1, "before init", how)]
    output = site.start(command, KPS_START_TIMEOUT=2 if how else 200).fails()
    assert f"worker 1 failed first: it {last}" in output.splitlines()[-1], output


@pytest.mark.parametrize("arguments", [["mismatch"], ["end_badly", 0, "at the end", "drift"]])
def test_no_worker_is_blamed_for_a_disagreement(site, arguments):
    output = site.start([*KPS, "run", "-n", 2, *script(*arguments)]).fails("MismatchError")
    assert output.endswith("its workers disagree.\n") and "failed first" not in output


@pytest.mark.parametrize("status", [143, 3])
def test_launcher_tells_whether_all_went_well_after_a_sigterm(site, status):
    launcher = site.start([*KPS, "run", "-n", 2, *script("save_on_sigterm", status)])
    until(lambda: launcher.output.count("ready") == 2, "both workers")
    launcher.signal(signal.SIGTERM)
    assert launcher.wait() == status, launcher.output
    assert ("may not have saved" in launcher.output) == (status != 143)


def test_python_script_that_several_workers_run_must_join(site, tmp_path):
    (path := tmp_path / "plain.py").write_text("print('trained')")
    for command in ([path], [*PYTHON, path]):
        site.start([*KPS, "run", "-n", 2, *command]).fails("no worker has joined", "kps.init()")
    site.task(site.cluster(worker=2), "worker", 1, [*KPS, "run", path]).fails("no worker has")
    site.start([*KPS, "run", "-n", 1, path]).succeeds()
    site.start([*KPS, "run", "-n", 2, "true"]).succeeds()
    site.start([*KPS, "run", "-n", 2, *script("only_init")]).succeeds()


@pytest.mark.parametrize(("gil_holders", "reporter"), [("", 0), ("01", 2)])
def test_workers_that_all_hang_are_reported_with_their_stacks(site, gil_holders, reporter):
    command = script("hang_together", gil_holders)
    tasks = list(site.job(site.cluster(worker=3), command, KPS_STALL_TIMEOUT=9).values())
    tasks[reporter].says("in take_the_lock")
    report = tasks[reporter].output.partition("Report on the job, which may hang")[2]
    assert re.search(r"worker 0, worker 1\. Process .*\n.*<module>\n.* in read_the_data", report)
    for rank in gil_holders:  # If all held it, this would be the only word.
        tasks[int(rank)].says("in read_the_data")
    assert sum("Report" in task.output for task in tasks) == 1


def test_keras_model_that_is_trained_apart_fails_the_job(site):
    launcher = site.start([*KPS, "run", "-n", 2, *script("train_unwrapped", "fit")])
    launcher.fails(APART, "kps.DistributedOptimizer")


def test_training_apart_is_noticed_outside_fit_and_in_an_elastic_job(site):
    command = warm_script("train_unwrapped", "batches")
    site.job(site.cluster(worker=2), command, KPS_MIN_WORKERS=1)["worker 0"].says(APART)


@pytest.mark.parametrize("way", ["predict", "rank 0 alone", "average", "leave first"])
def test_plain_keras_optimizer_is_no_mistake_by_itself(site, way):
    for task in site.job(site.cluster(worker=2), warm_script("train_unwrapped", way)).values():
        assert "Error" not in task.succeeds()


def test_rank_zero_that_is_lost_while_the_others_wait_for_its_save(site, tmp_path):
    command = warm_script("train_unwrapped", "lose the saver", tmp_path)
    tasks = site.job(site.cluster(worker=3), command, KPS_MIN_WORKERS=1)
    for name in ("worker 1", "worker 2"):
        tasks[name].fails("worker 0 was rank 0, and was lost between fit and kps.barrier()")
