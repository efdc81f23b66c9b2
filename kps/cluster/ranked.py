"""Launchers that give each process only a rank: Slurm, the MPIs, torchrun and Kubeflow Trainer."""

import contextlib
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from kps.cluster.tasks import MOST_TASKS, Address, Cluster, Task
from kps.cluster.variables import Variables
from kps.errors import ConfigError

# Below the ports that Linux hands out by itself, and below those of Kubernetes.
PORTS = range(20000, 30000)
_BELOW_TORCHS = PORTS[:9000]  # Its defaults are 29400 and 29500.
_NO_HOST = "{} does not say where rank 0 runs. Add `{}`, with that host's name and a free port."


def from_slurm(env: Variables) -> Cluster | None:
    # A batch script has SLURM_PROCID too, but only srun starts a step.
    if not env.text("SLURM_STEP_NUM_TASKS"):
        return None

    def first_host() -> str:
        nodes = env.required("SLURM_STEP_NODELIST")
        first = first_node(nodes)
        return "127.0.0.1" if first == nodes else first

    job = f"slurm {env.text('SLURM_JOB_ID')}.{env.text('SLURM_STEP_ID')}"
    return _ranked(env, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"), job, first_host)


def from_mpirun(env: Variables) -> Cluster | None:
    if not env.text("OMPI_COMM_WORLD_SIZE"):
        return None
    # Open MPI 4 says where mpirun itself is, and that is usually where rank 0 runs.
    home = env.text("OMPI_MCA_orte_hnp_uri")

    def first_host() -> str:
        if env.text("OMPI_COMM_WORLD_LOCAL_SIZE") == env.text("OMPI_COMM_WORLD_SIZE"):
            return "127.0.0.1"
        if found := re.search(r"tcp://([\d.]+)", home):
            return found[1]
        raise ConfigError(_NO_HOST.format("mpirun", "-x KPS_COORDINATOR=HOST:PORT"))

    job = f"mpirun {env.text('PMIX_NAMESPACE')} {home}"
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK")]
    return _ranked(env, names, job, first_host)


def from_mpich(env: Variables) -> Cluster | None:
    """Also Intel MPI. Under `srun --mpi=pmi2` the same variables are set, and Slurm's say more."""
    here = env.text("MPI_LOCALNRANKS")
    if not env.text("PMI_SIZE") or (env.text("SLURM_STEP_NUM_TASKS") and not here):
        return None
    home = _mpiexec_address()

    def first_host() -> str:
        if here == env.text("PMI_SIZE"):
            return "127.0.0.1"
        if home:
            return home.rpartition(":")[0]
        raise ConfigError(_NO_HOST.format("mpiexec", "-genv KPS_COORDINATOR HOST:PORT"))

    return _ranked(env, ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"), f"mpich {home}", first_host)


def _mpiexec_address() -> str:
    """No variable names it, or the job. But it is an argument of the proxy that started this."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            if found := re.match(rb"[^\0]*hydra_pmi_proxy\0--control-port\0([\w.:-]+)", command):
                return found[1].decode()
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return ""


def from_torchrun(env: Variables) -> Cluster | None:
    """Other launchers set its variables too, and so do scripts that run under Slurm."""
    if not all(map(env.text, ("RANK", "WORLD_SIZE"))):
        return None
    if not (env.text("MASTER_ADDR") or env.text("KPS_COORDINATOR")):
        return None
    on_one_host = env.text("LOCAL_WORLD_SIZE") == env.text("WORLD_SIZE")
    host = "127.0.0.1" if on_one_host else env.text("MASTER_ADDR")
    # MASTER_PORT is the agent's, or is kept for torch.distributed.
    job = f"torchrun {env.text('TORCHELASTIC_RUN_ID')} {env.text('MASTER_PORT')}"
    return _ranked(env, ("RANK", "WORLD_SIZE", "LOCAL_RANK"), job, lambda: host, _BELOW_TORCHS)


def from_trainer(env: Variables) -> Cluster | None:
    """Kubeflow Trainer's runtimes for PyTorch and JAX, where a pod's command is not torchrun."""
    if host := env.text("PET_MASTER_ADDR"):
        names, job = ("PET_NODE_RANK", "PET_NNODES"), env.text("PET_MASTER_PORT")
    elif job := env.text("JAX_COORDINATOR_ADDRESS"):
        names, host = ("JAX_PROCESS_ID", "JAX_NUM_PROCESSES"), job.rpartition(":")[0] or job
    if not host or not all(map(env.text, names)):
        return None
    return _ranked(env, (*names, ""), f"trainer {job}", lambda: host, _BELOW_TORCHS)


def first_node(nodes: str) -> str:
    """The first name in a list such as `rack[1-2]-gpu[08-10,12],big1`."""
    first = re.match(r"(?:[\w.-]|\[\d[\d,-]*\])+(?=,|$)", nodes)
    if not first:
        raise ConfigError(f"SLURM_STEP_NODELIST is {nodes!r}, which is not a list of nodes.")
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", first[0])


def _ranked(
    env: Variables,
    names: Sequence[str],
    job: str,
    first_host: Callable[[], str],
    ports: range = PORTS,
) -> Cluster:
    rank_name, size_name, local_name = names
    size = env.number(size_name, least=1, below=MOST_TASKS + 1)
    rank = env.number(rank_name, below=size)
    servers = env.number("KPS_SERVERS", default=0, below=size)
    if size == 1:
        return Cluster()
    if given := env.text("KPS_COORDINATOR"):
        address = Address.parse(given, "KPS_COORDINATOR")
    else:
        port = ports[zlib.crc32(job.encode()) % len(ports)]
        address = Address.of(first_host(), port, "The launcher's first host")
    workers = [Task("worker", i, None if i else address) for i in range(size - servers)]
    tasks = (*workers, *(Task("ps", i) for i in range(servers)))
    return Cluster(tasks, tasks[rank], job=job, local_index=env.number(local_name, default=0))
