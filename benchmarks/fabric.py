"""What the RDMA path costs where libfabric's tcp provider stands in for a card."""

import collections
import contextlib
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks import workloads
from benchmarks.crew import PATIENCE, Crew
from benchmarks.fast_links import busy_seconds
from benchmarks.race import summary
from benchmarks.report import Table
from benchmarks.testbed import Testbed

_LOOPS = {"4 KiB": 10_000, "32 KiB": 5000, "1 MiB": 1000, "16 MiB": 100, "64 MiB": 25}
_WAYS: dict[str, dict[str, Any]] = {
    "kps's TCP": {},
    "kps over libfabric": {"KPS_TRANSPORT": "rdma", "FI_PROVIDER": "tcp"},
}
_PING_PONG, _PORT = "fi_pingpong", "15202"


def _ping_pong(bed: Testbed, size: int, loops: int) -> float:
    """Seconds for a round trip, which moves as many bytes each way as a sum of two does."""
    command = [
        _PING_PONG,
        "-p",
        "tcp",
        "-e",
        "rdm",
        "-d",
        "eth0",
        "-S",
        str(size),
        "-I",
        str(loops),
    ]
    with subprocess.Popen([*bed.on(0), *command, "-B", _PORT], stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while _PORT not in bed.run(0, "ss -Hltn") and time.monotonic() < deadline:
                time.sleep(0.01)
            output = bed.run(1, " ".join([*command, "-P", _PORT, bed.ip(0)]))
        finally:
            server.terminate()
    return 2e-6 * float(output.split()[-2])


def libfabric(names: Sequence[str]) -> list[Table]:
    """2 hosts with no limit on the link, and no encryption. Both ends' CPU time counts."""
    times = Table("A sum or a round trip, ms", ["size", *_WAYS, _PING_PONG])
    costs = Table("CPU seconds for each GB sent", times.header)
    with Testbed(2) as bed, contextlib.ExitStack() as stack:
        bed.use_congestion_control("cubic")  # Under bbr, only kps's own sockets would choose it.
        crews = {name: stack.enter_context(Crew(bed, [0, 1])) for name in _WAYS}
        for name, crew in crews.items():
            crew.start(KPS_ENCRYPT=0, **_WAYS[name]).join("KpsOnArrays")
        for workload, loops in _LOOPS.items():
            size = workloads.size_of(workload)
            for crew in crews.values():
                crew.call("prepare", workload, "")
                crew.time(loops=loops // 5)
            runs = {name: partial(crew.time, "") for name, crew in crews.items()}
            runs[_PING_PONG] = partial(_ping_pong, bed, size)
            took, cost = collections.defaultdict(list), collections.defaultdict(list)
            for _ in range(5):
                for name, run in runs.items():
                    began = busy_seconds()
                    run(1)  # What starting costs, which for the ping-pong is two processes.
                    started = busy_seconds()
                    took[name].append(run(loops + 1))
                    spent = busy_seconds() - started - (started - began)
                    cost[name].append(spent / (2 * size * loops) * 1e9)
            times.add(workload, *(summary(each) for each in took.values()))
            costs.add(workload, *(summary(each, 1) for each in cost.values()))
    return [times, costs]
