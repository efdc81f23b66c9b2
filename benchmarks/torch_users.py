"""The cases for the `torch.distributed` back end beside Gloo, and for `kps.Loop` under kills."""

import contextlib
import functools
import itertools
import random
import signal
import statistics
import time
from collections.abc import Sequence

from benchmarks import workloads
from benchmarks.chaos import Run
from benchmarks.crew import JAX_AND_TORCH_PYTHON, Crew
from benchmarks.race import Entry, race, summary
from benchmarks.report import Table
from benchmarks.testbed import Testbed

_VARIANTS = {
    "DDP step": ("step 25", "step 4"),
    "FSDP2 step": ("sharded",),
    "DDP's exchange": ("4",),
}
_KILLS, _PERIOD = 8, 15


def process_group(names: Sequence[str]) -> list[Table]:
    """The same scripts on "gloo" and on "kps". Each has the better of two sizes of buckets."""
    header = ["", "Gloo", "kps", "times as fast", "kps, 4 ps hosts", "times as fast"]
    tables = [Table("One host, 2 workers: milliseconds", header[:4])]
    tables.append(Table("4 worker hosts, 400 Mbit/s: milliseconds", header))
    for table, hosts in zip(tables, ([0, 0], [0, 1, 2, 3]), strict=True):
        with Testbed(8) as bed, contextlib.ExitStack() as stack:
            bed.shape(400)
            ours, theirs = (
                stack.enter_context(Crew(bed, hosts)).start(
                    JAX_AND_TORCH_PYTHON, GLOO_SOCKET_IFNAME="eth0"
                )
                for _ in range(2)
            )
            theirs.join("DistributedDataParallel")
            is_one_host = len(set(hosts)) == 1
            if is_one_host:
                ours.join("KpsAsGloo")
            for workload in ("ResNet-50", "transformer") if is_one_host else ("transformer",):
                for title, variants in _VARIANTS.items():
                    entries = [Entry("Gloo", theirs, each) for each in variants]
                    for servers, each in itertools.product(
                        (0,) if is_one_host else (0, 4), variants
                    ):
                        enter = functools.partial(_enter, ours, servers, workload, each)
                        entries.append(
                            Entry(
                                f"kps {servers}",
                                ours,
                                each,
                                (lambda: None) if is_one_host else enter,
                            )
                        )
                    times = race(entries, workload, *((9, 3) if is_one_host else (3, 1)))
                    gloo = times.pop("Gloo")
                    cells = (
                        (summary(own), f"{statistics.median(gloo) / statistics.median(own):.2f}")
                        for own in times.values()
                    )
                    size = f"{workload} ({workloads.size_of(workload) / 1e6:.0f} MB)"
                    table.add(f"{size}, {title}", summary(gloo), *itertools.chain(*cells))
    return tables


def _enter(crew: Crew, servers: int, workload: str, variant: str) -> None:
    """A model belongs to its process group, and so each new job needs its own."""
    crew.begin_job("KpsAsGloo", servers)
    crew.call("prepare", workload, variant)
    crew.time(variant)


def loop_pace(names: Sequence[str]) -> list[Table]:
    """A small GPT on 4 workers, of which `kps run` starts the killed ones again."""
    header = ["a row takes", "kills", "steps", "steps that the live workers allow", "ratio"]
    table = Table("kps.Loop with a kill every 15 s", [*header, "largest change of the mean loss"])
    for seconds in (0.03, 0):
        with contextlib.closing(_gpt(4, seconds)) as job:
            draw, began = random.Random(0), time.monotonic()
            for number in range(_KILLS):
                job.until(lambda: len(job.training & job.pids.keys()) == 4, "a worker to return")
                time.sleep(max(0, began + number * _PERIOD + draw.random() - time.monotonic()))
                job.hit(draw.choice(sorted(job.pids)), signal.SIGKILL)
            time.sleep(max(0, began + _KILLS * _PERIOD - time.monotonic()))
            steps = dict(job.begun)
        rates, calm = {}, {}
        for workers in (3, 4):
            with contextlib.closing(_gpt(workers, seconds)) as other:
                time.sleep(30)
                calm = dict(other.begun)
            moments = [calm[step][0] for step in sorted(calm)[10:]]
            rates[workers] = (len(moments) - 1) / (moments[-1] - moments[0])
        within = [steps[step] for step in sorted(steps) if steps[step][0] >= began]
        allowed = sum((b[0] - a[0]) * rates[a[1]] for a, b in itertools.pairwise(within))
        change = max(
            abs(steps[step][2] - calm[step][2]) for step in steps.keys() & calm.keys() - {0}
        )
        made = len(within) - 1
        label = f"{seconds * 1e3:.0f} ms, asleep" if seconds else "what the shared cores give"
        table.add(
            label,
            str(_KILLS),
            str(made),
            f"{allowed:.0f}",
            f"{made / allowed:.1%}",
            f"{change:.0e}",
        )
    return [table]


def _gpt(workers: int, seconds: float) -> Run:
    options = ("-n", workers, "--min-workers", 2, "--max-restarts", 99)
    job = Run(*options, JAX_AND_TORCH_PYTHON, "-m", "benchmarks.gpt_worker", seconds)
    job.until(lambda: len(job.begun) > 10, "the start")
    return job
