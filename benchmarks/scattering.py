"""The case that times `alltoall` and `reducescatter`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.contestant import Contestant
from benchmarks.crew import Crew
from benchmarks.race import summary
from benchmarks.report import Table
from benchmarks.testbed import Testbed

_VALUES = 8 << 20
_FUNCTIONS = ("alltoall", "reducescatter")


def prepare(me: Contestant, function: str) -> None:
    """In a worker: sets the call up, and checks its result."""
    system: Any = me.system
    own = np.repeat(np.arange(me.size, dtype="float32") * 10 + me.rank, _VALUES // me.size)
    parts = np.arange(me.size, dtype="float32") + 10 * me.rank
    right = np.repeat(parts if function == "alltoall" else parts.sum(), _VALUES // me.size)
    result = np.empty_like(right)

    def call() -> list[Any]:
        if hasattr(system, "kps"):
            options = {} if function == "alltoall" else {"op": "sum"}
            return [getattr(system.kps, function)(own, **options)]
        name = "Alltoall" if function == "alltoall" else "Reduce_scatter_block"
        getattr(system.world, name)(own, result)
        return [result]

    me.exchanges[function] = call
    for _ in range(2):
        np.testing.assert_array_equal(call()[0], right)


def scattering(names: Sequence[str]) -> list[Table]:
    """32 MiB on each of 4 workers, beside Open MPI called from Python."""
    table = Table("32 MiB on each of 4 workers: milliseconds", ["", "bound", "kps", "Open MPI"])
    for way, hosts in (("400 Mbit/s", range(4)), ("one host", [0] * 4)):
        with Testbed(4) as bed, contextlib.ExitStack() as stack:
            least = 1e3 * 4 * _VALUES * 3 / 4 / bed.shape(400)
            ours, theirs = (stack.enter_context(Crew(bed, hosts)) for _ in range(2))
            crews = ours.start().join("KpsOnArrays"), theirs.start_with_mpirun().join("OpenMpi")
            for function in _FUNCTIONS:
                for crew in crews:
                    crew.call("call", __name__, "prepare", function)
                rounds = [[crew.time(function) for crew in crews] for _ in range(7)]
                cells = map(summary, zip(*rounds, strict=True))
                table.add(f"{function}, {way}", f"{least:.0f}" if hosts[1] else "", *cells)
    return [table]
