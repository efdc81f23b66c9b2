"""Two jobs that are started on the same addresses do not blend."""

import signal
from pathlib import Path

import pytest
from harness.hosts import REPORT
from harness.tasks import PYTHON, script, until

from kps.cluster.tasks import Address
from kps.control import network


def await_port(address):
    found = Address.parse(address, "The test")
    until(lambda: network.diagnose(found) == network.RUNNING, "the control port")


@pytest.mark.parametrize(
    ("command", "ours", "theirs", "why"),
    [
        (script("only_init"), {}, {}, "its script differs"),
        (REPORT, {"SLURM_JOB_ID": 7}, {"SLURM_JOB_ID": 8}, "its SLURM_JOB_ID is 8"),
        (REPORT, {"KPS_JOB_ID": "a"}, {}, "its KPS_JOB_ID is not set"),
    ],
)
def test_task_of_another_job_is_refused(site, command, ours, theirs, why):
    cluster = site.cluster(worker=2)
    first = site.task(cluster, "worker", 0, REPORT, **ours)
    site.task(cluster, "worker", 1, command, **theirs).fails("belongs to another job", why)
    site.task(cluster, "worker", 1, REPORT, **ours).succeeds()
    first.succeeds()


def test_job_id_joins_different_scripts(site, tmp_path):
    cluster, copy = site.cluster(worker=2), tmp_path / "copy.py"
    copy.write_text(f"{Path(REPORT[-1]).read_text()}print('one more line')\n")
    for task in [
        site.task(cluster, "worker", i, command, KPS_JOB_ID="a", SLURM_JOB_ID=i)
        for i, command in enumerate([REPORT, [*PYTHON, copy]])
    ]:
        task.succeeds()


def test_newcomer_of_another_job_is_refused(site, tmp_path):
    cluster = site.cluster(worker=3)
    tasks = site.job(cluster, script("sum_until", tmp_path / "end", 10), KPS_MIN_WORKERS=2)
    tasks["worker 1"].says("sum over 3.")
    tasks["worker 0"].signal(signal.SIGKILL)
    tasks["worker 0"].wait()
    newcomer = site.task(cluster, "worker", 0, REPORT, KPS_MIN_WORKERS=2)
    newcomer.fails("cannot join the running job", "its script differs")


@pytest.mark.parametrize("place", [0, 1])
def test_place_that_is_claimed_twice_goes_to_neither(site, place):
    cluster = site.cluster(worker=2)
    holder = site.task(cluster, "worker", place, REPORT)
    await_port(cluster["worker"][place])
    site.task(cluster, "worker", place, script("only_init")).fails("It is held by process")
    assert holder.popen.poll() is None  # Its script tells that one from this job's.
    site.task(cluster, "worker", place, REPORT).fails("It is held by process")
    holder.fails("kps.ConfigError", f"two processes claim to be worker {place}")


def test_rank_that_is_claimed_twice_stops_the_start(site):
    env = {"WORLD_SIZE": 3, "KPS_COORDINATOR": f"127.0.0.1:{site.port()}"}
    for task in [site.start(REPORT, RANK=rank, **env) for rank in (0, 1, 1)]:
        task.fails("kps.ConfigError", "two processes claim to be worker 1")
