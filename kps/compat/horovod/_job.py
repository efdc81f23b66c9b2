"""Horovod's names that are the same for every framework."""

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

from kps.collectives import backend, groups, objects
from kps.compat import _shared
from kps.engine import nvidia
from kps.engine.library import Absence
from kps.errors import ConfigError, KpsError
from kps.runtime import session
from kps.runtime.asking import size
from kps.runtime.groups import EVERYONE, Chosen, Group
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
    "allgather_object",
    "barrier",
    "broadcast_object",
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

_NO_MPI = "kps has no MPI communicators. Pass a list of ranks in a ProcessSet."
_exchanges_before: "weakref.WeakKeyDictionary[Job, int]" = weakref.WeakKeyDictionary()


class ProcessSet:
    """Some ranks. It can be used once `init` or `add_process_set` has been given it."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        if not isinstance(ranks_or_comm, Iterable):
            raise _shared.refuse("process_set", ranks_or_comm, _NO_MPI)
        self._ranks = sorted(ranks_or_comm)
        self.process_set_id: int | None = None
        self.group: Group | None = None

    @property
    def ranks(self) -> list[int]:
        return list(self.group.ranks) if self.group and is_initialized() else self._ranks

    def size(self) -> int | None:
        return len(self.group) if self.group else None

    def rank(self) -> int | None:
        if not self.group:
            return None
        return self.group.rank() if self.included() else -1

    def included(self) -> bool | None:
        return rank() in self.group if self.group else None

    def __str__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
global_process_set.process_set_id, global_process_set.group = 0, EVERYONE
_sets: "weakref.WeakKeyDictionary[Job, dict[int, ProcessSet]]" = weakref.WeakKeyDictionary()


def process_sets() -> dict[int, ProcessSet]:
    """The job's, by their ids."""
    return _sets.setdefault(session.current(), {0: global_process_set})


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    known = process_sets()
    if any(other.ranks == added.ranks for other in known.values()):
        raise ValueError(f"There is a process set of the ranks {added.ranks} already.")
    added.group = groups.group(added.ranks)
    added.process_set_id = next(i for i in range(len(known) + 1) if i not in known)
    known[added.process_set_id] = added
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    if not process_set.process_set_id:
        return False
    process_sets().pop(process_set.process_set_id, None)
    process_set.process_set_id = process_set.group = None
    return True


def group_of(process_set: object) -> Group:
    if not (isinstance(process_set, ProcessSet) and process_set.group):
        advice = "Pass a ProcessSet that init or add_process_set has been given."
        raise _shared.refuse("process_set", str(process_set), advice)
    return process_set.group


def group_for_gradients(process_set: object) -> Group:
    """A worker outside the set trains alone, as in Horovod."""
    if (group := group_of(process_set)) is EVERYONE:
        return group
    if session.current().replay:
        advice = "A set cannot take a lost worker's place. Unset KPS_MIN_WORKERS."
        raise _shared.refuse("process_set", str(process_set), advice)
    return group if rank() in group else Chosen([rank()])


def init(comm: Any = None, process_sets: Any = None) -> None:
    if comm:
        raise _shared.refuse("comm", comm, _NO_MPI)
    if is_initialized() and len(_sets.get(session.current(), ())) > 1:
        return
    session.init()
    for each in () if process_sets == "dynamic" else process_sets or ():
        add_process_set(each)


def barrier(process_set: object = global_process_set) -> None:
    objects.barrier(group=group_of(process_set))


def broadcast_object(
    obj: Any, root_rank: int = 0, *, process_set: object = global_process_set, **options: Any
) -> Any:
    return objects.broadcast_object(obj, root_rank, group=group_of(process_set), **options)


def allgather_object(obj: Any, *, process_set: object = global_process_set, **options: Any) -> Any:
    return objects.allgather_object(obj, group=group_of(process_set), **options)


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
