"""Horovod's names that are the same for every framework."""

import weakref
from typing import Any, NoReturn

from kps.collectives import backend, objects
from kps.compat import _shared
from kps.engine import nvidia
from kps.engine.library import Absence
from kps.errors import ConfigError, KpsError
from kps.runtime import session
from kps.runtime.asking import size
from kps.runtime.job import Job
from kps.runtime.session import local_rank, local_size, rank, shutdown

Average, Sum, Min, Max, Adasum, Product = _shared.ReduceOp
HorovodInternalError = KpsError

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]

_WHOLE = "A job is always all of its workers."
_exchanges_before: "weakref.WeakKeyDictionary[Job, int]" = weakref.WeakKeyDictionary()


class _AllWorkers:
    process_set_id = 0
    rank, size = staticmethod(rank), staticmethod(size)

    @property
    def ranks(self) -> list[int]:
        return list(range(size()))

    def included(self) -> bool:
        return True


global_process_set = _AllWorkers()


def ProcessSet(ranks_or_comm: object) -> NoReturn:
    raise _shared.refuse("process_set", ranks_or_comm, _WHOLE)


add_process_set = remove_process_set = ProcessSet


def require_whole_job(process_set: object) -> None:
    if process_set is not global_process_set:
        ProcessSet(process_set)


def init(comm: Any = None, process_sets: Any = None) -> None:
    for argument, value in {"comm": comm, "process_sets": process_sets}.items():
        if value:
            raise _shared.refuse(argument, value, _WHOLE)
    session.init()


def is_initialized() -> bool:
    return session.current_if_any() is not None


def cross_rank() -> int:
    """This worker's number among those that have its local rank."""
    return _local_ranks()[: rank()].count(_local_ranks()[rank()])


def cross_size() -> int:
    return _local_ranks().count(_local_ranks()[rank()])


def is_homogeneous() -> bool:
    return len({count for _, count in session.current().places}) == 1


def _local_ranks() -> list[int]:
    return [number for number, _ in session.current().places]


def join(device: int = -1) -> int:
    """Waits for all workers, and meanwhile counts as zeros in the others' sums and means.

    Returns:
        A rank that went on for longest.
    """
    job = session.current()
    if backend.is_tracing():
        raise TypeError("join cannot be used inside tf.function. Call it after the loop of steps.")
    if job.replay:
        raise ConfigError(
            "join cannot run under KPS_MIN_WORKERS, where all workers make the same calls. Use "
            "fit, which takes uneven data."
        )
    made = job.counters().exchanges - _exchanges_before.get(job, 0)
    reports = objects.end_round("join", made, Absence.AS_ZEROS)
    _exchanges_before[job] = job.counters().exchanges
    return max(reports, key=lambda other: (reports[other], other))


def mpi_built(verbose: bool = False) -> bool:
    return False


mpi_enabled = mpi_threads_supported = gloo_built = gloo_enabled = mpi_built
# Scripts ask for NCCL before they scale a rate for Adasum.
nccl_built = ddl_built = ccl_built = rocm_built = mpi_built


def cuda_built(verbose: bool = False) -> bool:
    """kps loads CUDA when it runs, so this tells whether the machine may have a GPU."""
    return nvidia.may_have_gpu()


def start_timeline(file_path: str, mark_cycles: bool = False) -> NoReturn:
    raise _shared.refuse("start_timeline", file_path, "Set KPS_TIMELINE before the job starts.")


def stop_timeline() -> NoReturn:
    raise ConfigError("kps has no stop_timeline. KPS_TIMELINE traces the job from start to end.")
