"""The cases in which an exchange is brief, so that the cost of each call shows."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.contestant import Contestant
from benchmarks.crew import JAX_AND_TORCH_PYTHON, Crew
from benchmarks.race import Entry, peers, race, summary
from benchmarks.report import Table
from benchmarks.testbed import Testbed

_PLAIN = "TCP in the clear"
_LOOPS = {"4 KiB": 2000, "256 KiB": 500, "4 MiB": 40, "16 MiB": 10, "64 MiB": 3}


def arrays(names: Sequence[str]) -> list[Table]:
    """`push_pull` of a NumPy array between 2 workers, beside Open MPI called from Python."""
    table = Table("One array, 2 workers: microseconds", ["", "kps", "Open MPI", "ratio"])
    over_tcp = [0, 1], ("4 KiB", "256 KiB")
    ways: dict[str, Any] = {"one host": ([0, 0], _LOOPS), "TCP": over_tcp, _PLAIN: over_tcp}
    for way, (hosts, sizes) in ways.items():
        with Testbed(2) as bed, contextlib.ExitStack() as stack:
            ours = stack.enter_context(Crew(bed, hosts))
            ours.start(KPS_ENCRYPT=0 if way == _PLAIN else "").join("KpsOnArrays")
            entries = [Entry("kps", ours), *peers(stack, bed, hosts, ["Open MPI"])]
            for size in sizes:
                kps, mpi = race(entries, size, 9, _LOOPS[size]).values()
                ratio = statistics.median(kps) / statistics.median(mpi)
                table.add(f"{way}, {size}", summary(kps, 1e-6), summary(mpi, 1e-6), f"{ratio:.2f}")
    return [table]


def traced(names: Sequence[str]) -> list[Table]:
    """4 KiB in a compiled function, beside a function that only multiplies it."""
    table = Table("4 KiB in a function, 2 workers: microseconds", ["", "kps", "empty", "added"])
    for label, system, python in (
        ("tf.function", "Kps", ()),
        ("jax.jit", "KpsOnJax", (JAX_AND_TORCH_PYTHON,)),
    ):
        with Testbed(1) as bed, Crew(bed, [0, 0]) as crew:
            crew.start(*python).join(system)
            entries = [Entry("kps", crew), Entry("empty", crew, "empty")]
            kps, empty = race(entries, "4 KiB", 15, 1000).values()
            added = statistics.median(np.subtract(kps, empty))
            table.add(label, summary(kps, 1e-6), summary(empty, 1e-6), f"{added * 1e6:.0f}")
    return [table]


def many_tensors(names: Sequence[str]) -> list[Table]:
    """83 tensors in a `tf.function` on 2 workers of one host, beside the two parts of that work."""
    columns = ["push_pull", "only multiplied", "one array", "over those two"]
    table = Table("83 tensors of 17 MB in all: milliseconds", columns)
    with Testbed(1) as bed, Crew(bed, [0, 0]) as graph, Crew(bed, [0, 0]) as flat:
        graph.start().join("Kps")
        flat.start().join("KpsOnArrays")
        entries = [Entry("kps", graph), Entry("empty", graph, "empty"), Entry("array", flat)]
        times = np.array([*race(entries, "83 tensors", 21, 20).values()])
    table.add(*map(summary, times), summary(list(times[0] / (times[1] + times[2])), 1))
    return [table]


def costs(me: Contestant, loops: int) -> tuple[float, float]:
    """In a worker: the bytes that it moves and the CPU seconds that it takes for some exchanges."""
    import kps

    def totals() -> tuple[float, float]:
        stats = kps.stats()
        return stats["bytes_sent"] + stats["bytes_received"], time.process_time()

    me.exchanges[""]()
    before = totals()
    for _ in range(loops):
        me.exchanges[""]()
    after = totals()
    me.exchanges[""]()
    return after[0] - before[0], after[1] - before[1]
