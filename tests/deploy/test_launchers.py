"""Real launchers: Slurm, the MPIs, Ray, bpslaunch, and `kps run` as one task of a cluster."""

import importlib.util
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from harness.hosts import REPORT, named
from harness.tasks import KPS, PATIENCE, ROOT, script, until

from kps.runtime.surroundings import _core_of

BPSLAUNCH = Path(sys.executable).with_name("bpslaunch")


def ranks_in(output):
    return sorted(re.findall(r"RANK (\S+) LOCAL (\S+)", output))


def test_kps_run_as_one_task(site):
    cluster = site.cluster(chief=1, worker=1, ps=1, evaluator=1)
    tasks = site.job(cluster, [*KPS, "run", "--per-host", 2, *REPORT])
    assert "[chief 0.1] RANK 1/4" in tasks["chief 0"].succeeds()
    assert "[worker 0.0] RANK 2/4" in tasks["worker 0"].succeeds()
    assert ranks_in(tasks["evaluator 0"].succeeds()) == [("0/1", "0/1")]
    assert tasks["ps 0"].succeeds().count("is done") == 1
    site.task(cluster, "worker", 0, [*KPS, "run", "-n", 2, "true"]).fails("--per-host")


def test_kps_run_starts_one_process_for_each_gpu(site, fake_driver):
    env = fake_driver(12040, [(8, 0)] * 3)
    tasks = site.job(site.cluster(worker=2), [*KPS, "run", *REPORT], **env)
    assert [rank for rank, _ in ranks_in(tasks["worker 1"].succeeds())] == ["3/6", "4/6", "5/6"]
    assert len(ranks_in(site.start([*KPS, "run", *REPORT], **env).succeeds())) == 3


@pytest.mark.parametrize("servers", [1, 2])
def test_bpslaunch(hosts, site, servers):
    bed = hosts(2)
    common = {
        "DMLC_NUM_WORKER": 2,
        "DMLC_NUM_SERVER": servers,
        "DMLC_PS_ROOT_URI": bed.ip(0),
        "DMLC_PS_ROOT_PORT": 1234,
        "DMLC_INTERFACE": "eth0",
    }
    report = [
        "sh",
        "-c",
        'echo "SLOT $BYTEPS_LOCAL_RANK/$BYTEPS_LOCAL_SIZE"; exec "$@"',
        "-",
        *REPORT,
    ]
    tasks = [
        site.start(
            [*bed.on(i), BPSLAUNCH, *report],
            DMLC_ROLE="worker",
            DMLC_WORKER_ID=i,
            NVIDIA_VISIBLE_DEVICES=gpus,
            **common,
        )
        for i, gpus in enumerate(["0,1", "3"])
    ]
    tasks += [
        site.start([*bed.on(1), BPSLAUNCH], DMLC_ROLE="server", **common) for _ in range(servers)
    ]
    tasks.append(site.start([*bed.on(0), BPSLAUNCH], DMLC_ROLE="scheduler", **common))
    output = "".join(task.succeeds() for task in tasks)
    assert ranks_in(output) == [("0/3", "0/2"), ("1/3", "1/2"), ("2/3", "0/1")]
    assert "SLOT 1/2" in output and f"ps {servers - 1} is done" in output


def test_bpslaunch_on_one_machine_needs_no_scheduler(site):
    env = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1, "NVIDIA_VISIBLE_DEVICES": "0,1"}
    assert len(ranks_in(site.start([BPSLAUNCH, *REPORT], **env).succeeds())) == 2
    site.start([BPSLAUNCH, "true"]).fails("DMLC_ROLE")


@pytest.mark.parametrize("spread", [False, True], ids=["one host", "two hosts"])
def test_mpirun(hosts, site, need, tmp_path, spread):
    need(shutil.which("mpirun"), "openmpi-bin")
    bed, agent = hosts(2), tmp_path / "agent"
    enter = " ".join(bed.on(1))  # In place of ssh.
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} unshare --uts sh -c "hostname other; $*"\n')
    agent.chmod(0o700)
    shutil.copy(REPORT[-1], tmp_path / "report.py")
    where = ["-H", f"{bed.ip(0)}:2,{bed.ip(1)}:2", "--mca", "plm_rsh_agent", agent] * spread
    mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "-np",
        4,
        *where,
        "-x",
        "KPS_SERVERS=1",
    ]
    output = site.start([*bed.on(0), *mpirun, sys.executable, tmp_path / "report.py"]).succeeds()
    local = ["0/2", "1/2", "0/1"] if spread else ["0/3", "1/3", "2/3"]
    assert ranks_in(output) == [(f"{rank}/3", local[rank]) for rank in range(3)]
    assert "ps 0 is done" in output


@pytest.mark.parametrize("spread", [False, True], ids=["one host", "two hosts"])
def test_mpich(hosts, site, need, tmp_path, spread):
    need(shutil.which("mpiexec.mpich"), "mpich")
    bed, agent = hosts(2), tmp_path / "agent"
    names = {"node-a": bed.ip(0), "node-b": bed.ip(1)}
    first, second = (named(bed, host, tmp_path, names, own) for host, own in enumerate(names))
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(second)} sh -c "$*"\n')
    agent.chmod(0o700)
    where = ["-hosts", "node-a:2,node-b:2", "-launcher", "rsh", "-launcher-exec", agent] * spread
    # Through a shell, as a user's wrapper is, and two jobs at once.
    command = ["mpiexec.mpich", *where, "-n", 4, "sh", "-c", '"$@"; exit $?', "-", *REPORT]
    local = ["0/2", "1/2", "0/1"] if spread else ["0/3", "1/3", "2/3"]
    for job in [site.start([*first, *command], KPS_SERVERS=1) for _ in range(2)]:
        assert ranks_in(job.succeeds()) == [(f"{rank}/3", local[rank]) for rank in range(3)]


@pytest.mark.parametrize("binding", ["core", "none"])
def test_worker_that_is_bound_to_one_core_is_warned(site, need, binding):
    need(shutil.which("mpiexec.mpich"), "mpich")
    cores = {*map(_core_of, os.sched_getaffinity(0))}
    output = site.start(["mpiexec.mpich", "-bind-to", binding, "-n", 2, *REPORT]).succeeds()
    assert output.count("may use only one core") == (binding == "core" and len(cores) > 1)


def test_kubeflow_trainer_with_kps_run_as_the_command(hosts, site, tmp_path):
    bed = hosts(2)
    names = {"mnist-node-0-0.mnist": bed.ip(0)}
    env = {"PET_NNODES": 2, "PET_MASTER_ADDR": next(iter(names)), "PET_MASTER_PORT": 29500}
    command = [*KPS, "run", "--per-host", 2, *REPORT]
    pods = [
        site.start([*named(bed, i, tmp_path, names), *command], PET_NODE_RANK=i, **env)
        for i in bed.hosts
    ]
    assert ranks_in(pods[1].succeeds()) == [("2/4", "0/2"), ("3/4", "1/2")]


SLURM_CONF = """
ClusterName=test
SlurmctldHost=gpu08
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/control.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=gpu[08-09] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def test_slurm(hosts, site, need):
    need(shutil.which("slurmctld") and shutil.which("slurmd"), "slurmctld, slurmd and munge")
    bed = hosts(2)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o400)
        files = [f"--{what}-file={folder}/{what}" for what in ("key", "pid", "seed", "log")]
        site.start(["munged", "--foreground", "--force", f"--socket={folder}/munge", *files])
        until((folder / "munge").exists, "munged", 30)
        names = {"gpu08": bed.ip(0), "gpu09": bed.ip(1)}
        on = [named(bed, host, folder, names, own) for host, own in enumerate(names)]
        env = {"SLURM_CONF": folder / "slurm.conf"}
        daemons = [site.start([*on[0], "slurmctld", "-D"], **env)]
        daemons += [site.start([*words, "slurmd", "-D"], **env) for words in on]

        def srun(*options, **more):
            task = site.start([*on[0], "srun", *options, *REPORT], **env, **more)
            until(lambda: any(p.popen.poll() is not None for p in [task, *daemons]), "srun", 90)
            assert task.popen.poll() == 0, "".join(p.output for p in [task, *daemons])
            return task.output

        assert ranks_in(srun("-N2", "-n3")) == [("0/3", "0/2"), ("1/3", "1/2"), ("2/3", "0/1")]
        output = srun("-N2", "-n4", "--distribution=cyclic", KPS_SERVERS=1)
        assert ranks_in(output) == [("0/3", "0/2"), ("1/3", "0/1"), ("2/3", "1/2")]
        assert "ps 0 is done" in output
        assert len(ranks_in(srun("-wgpu09", "-n2"))) == 2
        site.close()


def test_ray_train(hosts, site, need, tmp_path):
    need(importlib.util.find_spec("ray"), "ray[train]")
    bed = hosts(1)
    # Ray counts a core for each worker, and this machine may have few.
    run = script("ray_example", bed.ip(0), ROOT / "examples" / "ray_train.py")
    with tempfile.TemporaryDirectory() as short:
        env = {
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_TMPDIR": short,
            "RAY_worker_niceness": 0,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        cache = os.environ.get("KPS_CACHE_DIR", Path("~/.cache/kps").expanduser())
        task = site.start([*bed.on(0), *run], HOME=tmp_path, KPS_CACHE_DIR=cache, **env)
        output = task.succeeds(3 * PATIENCE)  # Its many processes share the cores with other tests.
        assert float(re.findall(r"Accuracy with 2 workers: ([\d.]+)", output)[0]) > 0.93


def test_bpslaunch_trains_asynchronously_on_request(site):
    train = script("byteps_async")
    env = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1, "NVIDIA_VISIBLE_DEVICES": "0,1"}
    output = site.start([BPSLAUNCH, *train], BYTEPS_ENABLE_ASYNC=1, **env).succeeds()
    assert sorted(re.findall(r"WEIGHT (\S+)", output)) == ["1.0", "3.0"]
