"""Checks on how a process was started."""

import os
import re
from pathlib import Path

from kps import config
from kps.cluster import nesting
from kps.cluster.resolver import asks_to_be_alone
from kps.cluster.tasks import Cluster
from kps.cluster.variables import Variables
from kps.errors import ConfigError
from kps.runtime.job import Job

# Variables that count processes or machines.
_COUNTS = (
    "SLURM_NTASKS SLURM_JOB_NUM_NODES WORLD_SIZE PET_NNODES JAX_NUM_PROCESSES OMPI_COMM_WORLD_SIZE "
    "PMI_SIZE MV2_COMM_WORLD_SIZE HOROVOD_SIZE DMLC_NUM_WORKER FLUX_JOB_SIZE JSM_NAMESPACE_SIZE "
    "PBS_NUM_NODES SM_HOST_COUNT AWS_BATCH_JOB_NUM_NODES AZUREML_NODE_COUNT SKYPILOT_NUM_NODES "
    "LOCAL_WORLD_SIZE SLURM_STEP_NUM_TASKS"
)


def refuse_job_of_one(cluster: Cluster) -> None:
    if problem := of_job_of_one(cluster):
        raise ConfigError(problem)


def of_job_of_one(cluster: Cluster) -> str:
    """The problem, if this process was started as one of several and would train alone."""
    environment = config.environment()
    env = Variables(environment)
    if not cluster.alone or cluster.me.type == "evaluator" or asks_to_be_alone(env):
        return ""
    if cluster.tasks and nesting.is_under_kps_run(env):  # `kps run -n 1` has asked for one.
        return ""
    if not (found := _sign_of_others(environment, cluster)):
        return ""
    return (
        f"{found[0]}, but kps has found a job of one, so this process would train alone.\n"
        f"  {found[1]} To run one process on purpose, set KPS_ALONE=1."
    )


def _sign_of_others(environment: dict[str, str], cluster: Cluster) -> tuple[str, str] | None:
    """What in the environment speaks of other processes, and how to reach them."""
    env = Variables(environment)
    is_step_of_one = env.text("SLURM_STEP_NUM_TASKS") == "1"  # The allocation may be larger.
    for name in _COUNTS.split():
        is_slurms = name.startswith("SLURM_")
        if (count := env.text(name)).isdecimal() and int(count) > 1:
            if not is_slurms:
                advice = "Set TF_CONFIG, or RANK, WORLD_SIZE and MASTER_ADDR, on every process."
                return f"{name} is {count}", advice
            if not is_step_of_one:
                return f"{name} is {count}", "In a batch script, start the program with srun."
    for name in () if cluster.tasks else environment:
        if name == "TF_CONFIG" and not env.text(name):
            return "TF_CONFIG is set and empty", "Check the command that sets it, or unset it."
        if name != "TF_CONFIG" and re.sub("[^A-Z]", "", name.upper()) == "TFCONFIG":
            return f"The variable {name!r} is set", "Name it TF_CONFIG."
    return None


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
