"""The cases that time kps on PyTorch and JAX, beside what each has of its own."""

import contextlib
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from benchmarks import workloads
from benchmarks.crew import JAX_AND_TORCH_PYTHON, Crew
from benchmarks.race import Entry, race, summary
from benchmarks.report import Table
from benchmarks.testbed import Testbed

WORKLOADS = ("ResNet-50", "transformer")
Columns = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Pair:
    """kps and its peer on one framework, by their classes in `steps`."""

    title: str
    backend: str
    ours: str
    peer: str
    variants: dict[str, tuple[str, ...]]  # The peer's, for each of kps's.

    def crew(self, stack: contextlib.ExitStack, bed: Testbed, hosts: Sequence[int]) -> Crew:
        crew = stack.enter_context(Crew(bed, hosts))
        return crew.start(
            JAX_AND_TORCH_PYTHON, KERAS_BACKEND=self.backend, GLOO_SOCKET_IFNAME="eth0"
        )

    def entries(self, crew: Crew, variant: str) -> list[Entry]:
        return [Entry(self.peer, crew, each) for each in self.variants[variant]]


PAIRS = (
    Pair(
        "PyTorch",
        "torch",
        "KpsOnTorch",
        "DistributedDataParallel",
        {"exchange": ("1", "4"), "push_pull": ("1", "4"), "step": ("step 25", "step 4")},
    ),
    Pair(
        "Keras on JAX",
        "jax",
        "KpsOnJax",
        "DataParallel",
        {"exchange": ("apart", "flat"), "step": ("step",)},
    ),
)


def frameworks_network(names: Sequence[str]) -> list[Table]:
    """4 worker hosts with no ps host and with 4, on links of 400 Mbit/s."""
    tables = []
    for pair in PAIRS:
        columns: Columns = {}
        with Testbed(8) as bed, contextlib.ExitStack() as stack:
            rate = bed.shape(400)
            ours, theirs = (pair.crew(stack, bed, range(4)) for _ in range(2))
            theirs.join(pair.peer)
            jobs = {k: functools.partial(ours.begin_job, pair.ours, k) for k in (0, 4)}
            for workload in WORKLOADS:
                unit = workloads.size_of(workload) / rate
                for variant in ("exchange", "step"):
                    entries = [Entry(f"kps, {k} ps", ours, variant, job) for k, job in jobs.items()]
                    times = race(entries + pair.entries(theirs, variant), workload, 3)
                    columns[f"{workload}, {variant}"] = {
                        name: [seconds / unit for seconds in each] for name, each in times.items()
                    }
        tables.append(_table(f"{pair.title}, 4 worker hosts: time over M/B", columns, 1))
    return tables


def frameworks_one_host(names: Sequence[str]) -> list[Table]:
    """2 workers."""
    tables = []
    for pair in PAIRS:
        columns: Columns = {}
        with Testbed(1) as bed, contextlib.ExitStack() as stack:
            ours, theirs = (pair.crew(stack, bed, [0, 0]).join(s) for s in (pair.ours, pair.peer))
            for workload in WORKLOADS:
                for variant in pair.variants:
                    entries = [Entry("kps", ours, variant), *pair.entries(theirs, variant)]
                    columns[f"{workload}, {variant}"] = race(entries, workload, 9, loops=3)
        tables.append(_table(f"{pair.title}, one host: milliseconds", columns, 1e-3))
    return tables


def drift(names: Sequence[str]) -> list[Table]:
    """What the comparison of weights costs a plain PyTorch loop, on 2 workers of one host."""
    table = Table("PyTorch, one host: comparing the weights", ["", "one, ms", "share of the time"])
    with Testbed(1) as bed, contextlib.ExitStack() as stack:
        crew = PAIRS[0].crew(stack, bed, [0, 0]).join(PAIRS[0].ours)
        for workload in WORKLOADS:
            crew.call("prepare", workload, "step")
            comparisons, total = crew.call("call", __name__, "time_comparisons", 500)[0]
            table.add(workload, summary(comparisons), f"{sum(comparisons) / total:.2%}")
    return [table]


def time_comparisons(contestant: Any, steps: int) -> tuple[list[float], float]:
    """Returns the seconds of each comparison within so many steps, and those of all the steps."""
    from kps.frontends.torch import drift

    compare, comparisons = drift.compare, []

    def timed(*arguments: Any) -> None:
        began = time.monotonic()
        compare(*arguments)
        comparisons.append(time.monotonic() - began)

    with mock.patch.object(drift, "compare", timed):
        began, ended = contestant.time("step", steps)
    return comparisons, ended - began


def _table(title: str, columns: Columns, unit: float) -> Table:
    table = Table(title, ["", *columns])
    for name in next(iter(columns.values())):
        table.add(name, *(summary(column[name], unit) for column in columns.values()))
    return table
