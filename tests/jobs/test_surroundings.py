"""Processes that were started as one job never train as jobs of one, and typos get a message."""

import os
import shutil

import pytest
from harness.tasks import KPS, script, tf_config

import kps
from kps.cli.main import main
from kps.cluster.resolver import resolve

REPORT = script("report_ranks")
ONE = tf_config({"chief": ["a:1"]}, "chief", 0)
TWO = tf_config({"worker": ["a:1", "b:1"]}, "worker", 1)
BESIDE = tf_config({"worker": ["a:1", "a:2"]}, "worker", 1)
WITH_EVALUATOR = tf_config({"worker": ["a:1", "b:1"], "evaluator": ["c:1"]}, "worker", 1)


def torchrun(rank, size, here):
    counts = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % here, "LOCAL_WORLD_SIZE": here}
    return counts | {"MASTER_ADDR": "a", "MASTER_PORT": 29500, "TORCHELASTIC_RUN_ID": "none"}


def mpirun(rank, size, here):
    counts = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % here, "LOCAL_SIZE": here}
    return {f"OMPI_COMM_WORLD_{name}": n for name, n in counts.items()} | {"KPS_COORDINATOR": "a:7"}


def srun(rank, size):
    counts = {"STEP_NUM_TASKS": size, "STEP_TASKS_PER_NODE": size, "PROCID": rank, "LOCALID": rank}
    return {f"SLURM_{name}": n for name, n in counts.items()} | {"SLURM_STEP_NODELIST": "a"}


@pytest.fixture
def environment(monkeypatch):
    def use(env):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in env.items()})

    return use


@pytest.mark.parametrize(
    ("config", "launcher", "place"),
    [
        (ONE, torchrun(5, 8, 8), (5, 8, 0, 1)),
        (ONE, mpirun(3, 4, 2), (3, 4, 0, 1)),
        (ONE, srun(1, 2), (1, 2, 0, 1)),
        ("", torchrun(1, 2, 2), (1, 2, 0, 1)),
        (TWO, torchrun(5, 8, 4), (1, 2, 1, 4)),
        (TWO, torchrun(0, 2, 2), (1, 2, 0, 2)),
        (TWO, mpirun(2, 4, 4), (1, 2, 2, 4)),
        (TWO, srun(2, 4), (1, 2, 2, 4)),
        (TWO, mpirun(3, 8, 4), (3, 8, 0, 1)),
        (TWO, torchrun(1, 2, 1), (1, 2, 0, 1)),
        (BESIDE, torchrun(1, 2, 2), (1, 2, 0, 1)),
        (WITH_EVALUATOR, mpirun(2, 3, 1), (1, 2, 0, 1)),
        (TWO, torchrun(1, 2, 2) | {"KPS_ALONE": " True"}, (0, 0, 0, 1)),
    ],
)
def test_launcher_and_tf_config_together(environment, config, launcher, place):
    environment(launcher | {"TF_CONFIG": config})
    cluster = resolve()
    assert (cluster.me.index, len(cluster.tasks), cluster.slot, cluster.slots) == place


def test_processes_of_torchrun_on_each_listed_machine_form_one_job(site):
    cluster = site.cluster(worker=2)
    tasks = [site.task(cluster, "worker", r // 2, REPORT, **torchrun(r, 4, 2)) for r in range(4)]
    for rank, task in enumerate(tasks):
        assert f"RANK {rank}/4" in task.succeeds()


def test_real_launcher_inside_and_around_kps_run(site, need):
    need(shutil.which("mpiexec.mpich"), "mpich")
    mpiexec = ["mpiexec.mpich", "-n", 2]
    inside = site.start([*KPS, "run", "-n", 1, *mpiexec, *REPORT]).succeeds()
    assert "RANK 0/2" in inside and "RANK 1/2" in inside
    around = site.start([*mpiexec, "env", "KPS_ALONE=1", *KPS, "run", "-n", 3, *REPORT]).succeeds()
    assert around.count("RANK 2/3") == 2


@pytest.mark.parametrize(
    ("env", "mention"),
    [
        ({"SLURM_NTASKS": 4}, "with srun"),
        ({"WORLD_SIZE": 4}, "MASTER_ADDR"),
        ({"SM_HOST_COUNT": 2, "TF_CONFIG": ONE}, "SM_HOST_COUNT is 2"),
        (srun(1, 4) | torchrun(0, 1, 1), "SLURM_STEP_NUM_TASKS is 4"),
        ({"TF_CONFIG": ""}, "set and empty"),
        ({"TF_CONFIG": "''\r"}, "set and empty"),
        ({"tf_config": TWO}, "Name it TF_CONFIG"),
    ],
)
def test_job_of_one_is_refused_where_others_were_meant(environment, env, mention):
    environment(env)
    with pytest.raises(kps.ConfigError, match=f"(?s){mention}.*KPS_ALONE=1"):
        kps.init()
    environment(env | {"KPS_ALONE": 1})
    kps.init()
    assert kps.size() == 1
    kps.shutdown()


def test_kps_run_makes_a_job_of_one_only_when_it_is_told_to(site):
    site.start([*KPS, "run", *REPORT], SM_HOST_COUNT=2).fails("SM_HOST_COUNT is 2")
    assert "RANK 0/1" in site.start([*KPS, "run", "-n", 1, *REPORT], SLURM_NTASKS=4).succeeds()
    assert "RANK 0/1" in site.start(REPORT, SLURM_JOB_NUM_NODES=2, **srun(0, 1)).succeeds()


MANY = ",".join(f"h{i}:512" for i in range(20))
HUGE = "9" * 5000


@pytest.mark.parametrize(
    ("arguments", "env", "mention"),
    [
        (["-H", MANY], {}, "10240 slots"),
        (["-H", "a:10240"], {}, "1 to 512 slots"),
        (["-H", "a:512,a:512"], {}, "1024 slots in all"),
        (["-H", f"a:{HUGE}"], {}, "1 to 512 slots"),
        (["-H", ""], {}, "names no host"),
        (["--hostfile", ""], {}, "Cannot read"),
        (["-n", "10240"], {}, "at most 512"),
        (["-n", "2", "--min-workers", "3"], {}, "has 2 workers"),
        (["--servers", "10240"], {}, "at most 512"),
        (["--per-host", "10240"], {"TF_CONFIG": TWO}, "at most 512"),
        (["-H", "a", "--ssh", "ssh -i 'my key"], {}, "No closing quotation"),
        (["-H", "a", "--ssh", ""], {}, "whole command"),
        (["-H", "a", "--ssh=-p 2222"], {}, "whole command"),
        (["-x", "=1"], {}, "NAME=VALUE"),
        (["-x", "A = 1"], {}, "no spaces"),
        ([], {"KPS_ALONE": "yse"}, "1 or 0"),
        ([], torchrun(0, 10**12, 1), "WORLD_SIZE"),
        ([], torchrun(0, 2, 1) | {"RANK": HUGE}, "RANK"),
        ([], {"TF_CONFIG": TWO.replace("1}}", f"{HUGE}}}}}")}, "TF_CONFIG"),
        ([], {"TF_CONFIG": "[" * 5000}, "TF_CONFIG"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistyped_command_gets_a_message(environment, capsys, arguments, env, mention):
    environment(env | {"PATH": os.environ["PATH"]})
    assert main(["run", *arguments, "true"]) == 1
    assert mention in capsys.readouterr().err
