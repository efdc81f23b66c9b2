"""Finds the job when TF_CONFIG lists several tasks and a launcher has set its variables too.

Either the launcher started one process for each listed task, and a wrapper made TF_CONFIG from the
rank. Or a platform set TF_CONFIG for each machine, and the launcher multiplied the processes.
"""

import dataclasses
import json

from kps import config
from kps.cluster import ranked
from kps.cluster.tasks import WORKER_TYPES, Cluster
from kps.cluster.variables import Variables
from kps.errors import ConfigError

_OUTER_VARIABLE = config.LAUNCHER_PREFIX + "OUTER"
# Each launcher's variables for the job's size, its size on this host, and the rank there.
_TORCHRUN = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK")
_OPEN_MPI = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
_MPICH = ("PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")
_SRUN = ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID")
_LAUNCHERS = (
    ("torchrun", _TORCHRUN, ranked.from_torchrun),
    ("mpirun", _OPEN_MPI, ranked.from_mpirun),
    ("mpiexec", _MPICH, ranked.from_mpich),
    ("srun", _SRUN, ranked.from_slurm),
)


def for_own_job() -> dict[str, str]:
    """The variables with which the tasks that `kps run` lists ignore the launchers around it."""
    return {_OUTER_VARIABLE: _launchers(Variables(config.environment())), "KPS_ALONE": ""}


def is_under_kps_run(env: Variables) -> bool:
    """Whether `kps run` has made TF_CONFIG, and no other launcher has run since."""
    return bool(env.text("TF_CONFIG")) and env.text(_OUTER_VARIABLE) == _launchers(env)


def combine(listed: Cluster, env: Variables) -> Cluster:
    """The job of a process whose TF_CONFIG describes `listed`."""
    for launcher, (size_name, local_size_name, local_rank_name), own_job in _LAUNCHERS:
        if not env.text(local_size_name) or (size := env.number(size_name, default=1)) == 1:
            continue
        if launcher != "srun":
            here = env.number(local_size_name, least=1)
        elif env.text(local_size_name) == str(size):
            here = size
        else:  # Only a wrapper can have made TF_CONFIG for a step on several machines.
            return listed
        if _has_a_task_for_each(listed, size, here):
            return listed
        if here < size and launcher != "torchrun":  # Remote ranks may lack this TF_CONFIG.
            return own_job(env) or listed
        if here > 1 and listed.me.type not in WORKER_TYPES:
            raise ConfigError(
                f"{launcher} has started {here} processes for {listed.me.name} of TF_CONFIG, which "
                "can have only one. Start that task with `kps server`."
            )
        return dataclasses.replace(listed, slot=env.number(local_rank_name, below=here), slots=here)
    return listed


def _has_a_task_for_each(listed: Cluster, size: int, here: int) -> bool:
    host = listed.me.address and listed.me.address.host
    shares_host = sum(bool(t.address and t.address.host == host) for t in listed.tasks) > 1
    return size == len(listed.tasks) + listed.evaluators and (here < size or shares_host)


def _launchers(env: Variables) -> str:
    return json.dumps([env.text(name) for _, names, _ in _LAUNCHERS for name in names])
