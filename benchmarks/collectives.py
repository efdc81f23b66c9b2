"""The cases that time every kind of collective: its round trips, and what it costs rank 0."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.contestant import Contestant
from benchmarks.crew import Crew
from benchmarks.long_links import LongLinks
from benchmarks.report import Table
from benchmarks.small import costs
from benchmarks.testbed import Testbed

_VALUES, _REPEATS = 24 << 10, 9
KINDS = ("sum", "FP16 sum", "OneBit sum", "allgather", "broadcast", "reducescatter", "alltoall")


def prepare(me: Contestant, kind: str) -> None:
    """In a worker: sets the call up for 96 KiB, and checks its first result."""
    system: Any = me.system
    own, ranks = np.full(_VALUES, me.rank + 1, "float32"), np.arange(1, me.size + 1)
    right = {
        "allgather": np.repeat(ranks, _VALUES),
        "alltoall": np.repeat(ranks, _VALUES // me.size),
        "broadcast": me.size,
    }.get(kind, ranks.sum())
    call = (_of_kps if hasattr(system, "kps") else _of_mpi)(system, kind, own, me.size)
    if kind != "OneBit sum":  # That is right only over many calls.
        np.testing.assert_array_equal(call(), right)
    me.exchanges[""] = lambda: [call()]


def _of_kps(system: Any, kind: str, own: Any, size: int) -> Callable[[], Any]:
    kps = system.kps
    if kind == "broadcast":
        return lambda: kps.broadcast(own, size - 1)
    if kind == "reducescatter":
        return lambda: kps.reducescatter(own, op="sum")
    if not kind.endswith("sum"):
        return lambda: getattr(kps, kind)(own)
    codec = getattr(kps.compression, kind.split()[0])() if " " in kind else None
    return lambda: kps.push_pull(own, op="sum", compression=codec, name=kind)


def _of_mpi(system: Any, kind: str, own: Any, size: int) -> Callable[[], Any]:
    name, length = {
        "sum": ("Allreduce", _VALUES),
        "allgather": ("Allgather", _VALUES * size),
        "broadcast": ("Bcast", _VALUES),
        "reducescatter": ("Reduce_scatter_block", _VALUES // size),
        "alltoall": ("Alltoall", _VALUES),
    }[kind]
    result = np.resize(own, length)

    def call() -> Any:
        getattr(system.world, name)(*((result, size - 1) if name == "Bcast" else (own, result)))
        return result

    return call


def round_trips_of(crew: Crew, kind: str, round_trip: float) -> float:
    crew.call("call", __name__, "prepare", kind)
    last = np.max(crew.call("repeat", "", 2 * _REPEATS), axis=0)
    return float(last[-1] - last[_REPEATS]) / _REPEATS / round_trip


def round_trips(names: Sequence[str]) -> list[Table]:
    """96 KiB on each of 4 hosts, on links of 500 Mbit/s with a round trip of 80 ms."""
    columns: dict[str, dict[str, float]] = {}
    for control in ("cubic", "bbr"):
        with LongLinks(4, 500, 80) as bed, contextlib.ExitStack() as stack:
            bed.use_congestion_control(control)
            ours, theirs = (stack.enter_context(Crew(bed, range(4))) for _ in range(2))
            crews = {"kps": ours.start().join("KpsOnArrays")}
            if "Open MPI" in names:
                crews["Open MPI"] = theirs.start_with_mpirun().join("OpenMpi")
            for name, crew in crews.items():
                kinds = (kind for kind in KINDS if crew is ours or " " not in kind)
                found = {kind: round_trips_of(crew, kind, bed.round_trip) for kind in kinds}
                columns[f"{name}, {control}"] = found
    table = Table("Round trips of a repeated call", ["", *columns])
    for kind in KINDS:
        table.add(kind, *(f"{c[kind]:.2f}" if kind in c else "" for c in columns.values()))
    return [table]


def rank_zero(names: Sequence[str]) -> list[Table]:
    """96 KiB on each of 64 workers, each of which is a host of its own to kps."""
    table = Table("Rank 0's cost over the other workers' median", ["", "bytes", "CPU"])
    with Testbed(1) as bed, Crew(bed, [0] * 64) as crew:
        crew.start(KPS_TRANSPORT="tcp", OPENBLAS_NUM_THREADS=1).join("KpsOnArrays")
        for kind in KINDS:
            crew.call("call", __name__, "prepare", kind)
            crew.call("repeat", "", 2)
            first, *others = crew.call("call", costs.__module__, "costs", 24)
            table.add(kind, *(f"{ratio:.2f}" for ratio in first / np.median(others, axis=0)))
    return [table]
