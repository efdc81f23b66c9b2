"""Warnings about how a process was started. Each is empty where all is well."""

import os
from pathlib import Path

from kps import config
from kps.cluster.tasks import Cluster
from kps.cluster.variables import Variables
from kps.runtime.job import Job

# Variables that count processes or machines.
_COUNTS = (
    "SLURM_NTASKS SLURM_JOB_NUM_NODES WORLD_SIZE PET_NNODES JAX_NUM_PROCESSES OMPI_COMM_WORLD_SIZE "
    "PMI_SIZE MV2_COMM_WORLD_SIZE HOROVOD_SIZE DMLC_NUM_WORKER FLUX_JOB_SIZE JSM_NAMESPACE_SIZE "
    "PBS_NUM_NODES SM_HOST_COUNT AWS_BATCH_JOB_NUM_NODES AZUREML_NODE_COUNT SKYPILOT_NUM_NODES"
)


def of_job_of_one(cluster: Cluster) -> str:
    if not cluster.alone or cluster.me.type == "evaluator":
        return ""
    env = Variables(config.environment())
    for name in _COUNTS.split():
        if (count := env.text(name)).isdecimal() and int(count) > 1:
            return (
                f"{name} is {count}, but kps has found a job of one, so this process trains "
                f"alone. {_advice(cluster, name)}"
            )
    return ""


def _advice(cluster: Cluster, name: str) -> str:
    if cluster.tasks:
        return "kps follows TF_CONFIG, which lists one task."
    if name.startswith("SLURM_"):
        return "In a batch script, start the program with srun."
    return "Set TF_CONFIG, or RANK, WORLD_SIZE and MASTER_ADDR, on every process."


def of_cores(job: Job) -> str:
    allowed = os.sched_getaffinity(0)
    if job.alone or job.local_rank or len(allowed) == os.cpu_count():
        return ""
    if len(set(map(_core_of, allowed))) > 1:
        return ""
    return (
        f"{job.name} may use only one core of this machine, for its steps, its data and its "
        "exchanges. Pass `--bind-to none` to mpirun or mpiexec, or `--cpus-per-task` to srun."
    )


def _core_of(cpu: int) -> str:
    """The same for the hardware threads of one core."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)
