"""Jobs that start without their late tasks, and large ones."""

import os
import signal

import pytest
from harness.elastic import NUMPY, Job
from harness.hosts import drop
from harness.tasks import KPS, script, until

SOON = {"KPS_START_TIMEOUT": 40}  # Tasks are late after a quarter of it.


@pytest.mark.parametrize("late", [["worker 1", "ps 0"], ["worker 0"]], ids=["two", "the first"])
def test_job_starts_with_the_minimum_and_takes_in_the_rest(site, tmp_path, late):
    options = {"epochs": 100_000, "until": str(tmp_path / "end"), "pause": 0.02}
    job = Job(site, 3, 2, 1, options=options, late=late, **SOON, **NUMPY)
    job.wait_for("worker 2", "epoch", size=2, rank=1)
    warnings = "".join(task.output for task in job.tasks.values())
    assert warnings.count(f"The job starts without {late[0]} at") == 1
    for name in reversed(late):
        job.start(name)
    job.wait_for(late[0], "epoch", size=3, rank=2)
    (tmp_path / "end").touch()
    job.ends_alike(*late[1:])


def test_late_worker_keeps_its_place_on_the_host(site, tmp_path):
    cluster, command = site.cluster(worker=3), script("sum_until", tmp_path / "end", 1)
    tasks = {i: site.task(cluster, "worker", i, command, KPS_MIN_WORKERS=1, **SOON) for i in (0, 2)}
    tasks[0].says("sum over 2.")
    tasks[1] = site.task(cluster, "worker", 1, command, KPS_MIN_WORKERS=1)
    tasks[1].says("sum over 2.")  # With no fit to join, it is handed the others' results.
    (tmp_path / "end").touch()
    for index, task in tasks.items():
        assert f"local {index} of 3" in task.succeeds()


def test_restarted_minority_starts_no_second_job_behind_a_partition(hosts, site, tmp_path):
    bed = hosts(3)
    cluster = {"worker": [f"{bed.ip(host)}:2222" for host in bed.hosts]}

    def start(host, **env):
        command = [*bed.on(host), *script("sum_until", tmp_path / "end", 1)]
        return site.task(cluster, "worker", host, command, KPS_MIN_WORKERS=1, **env)

    first, second, _ = map(start, bed.hosts)
    second.says("sum over 3.")
    first.signal(signal.SIGKILL)
    second.says("sum over 2.")
    drop(bed, 0, "ip protocol tcp")
    output = start(0, KPS_START_TIMEOUT=8).fails("DeadlineError", "Missing: worker 1", "no answer")
    assert "sum over" not in output


def test_job_that_needs_more_files_than_the_soft_limit_starts_and_regroups(site, tmp_path):
    run = [*KPS, "run", "-n", 12, "--min-workers", 2, *script("sum_until", tmp_path / "end", 1)]
    launcher = site.start(["prlimit", "--nofile=32:", *run])
    until(lambda: launcher.output.count("sum over 12.") == 12, "the start")
    with open(f"/proc/{launcher.pid}/task/{launcher.pid}/children") as children:
        os.kill(int(children.read().split()[-1]), signal.SIGKILL)
    launcher.says("sum over 11.")
    (tmp_path / "end").touch()
    launcher.succeeds()


def test_hard_limit_on_files_is_named(site):
    command = ["prlimit", "--nofile=200:200", *KPS, "run", "-n", 2, *script("only_init")]
    assert site.start(command).succeeds().count("raise `ulimit -Hn`") == 1
