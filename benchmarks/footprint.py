"""The cases that measure memory, idle cost, start-up and scale."""

import contextlib
import gc
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import workloads
from benchmarks.contestant import Contestant
from benchmarks.crew import PATIENCE, Crew
from benchmarks.report import Table
from benchmarks.testbed import Testbed

_ENGINE_ONLY = """
import sys, time, numpy as np, kps, kps.collectives.arrays as arrays
from kps.engine.library import Op
began = time.monotonic()
kps.init()
joined = time.monotonic()
total = arrays.exchange(Op.SUM, [np.full(1 << 20, kps.rank(), "float32")], title="sum")[0]
print(began, joined, (total == sum(range(kps.size()))).all())
"""


def megabytes(pid: int, field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024e-6
    )


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def added_megabytes(me: Contestant, workload: str) -> float:
    """In a worker: its peak over a few exchanges, less what it held with the gradients alone."""
    assert me.system
    me.exchanges.clear()
    exchange = me.exchanges[""] = me.system.prepare(workloads.arrays(workload, 1), "")
    before = megabytes(os.getpid(), "VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    for _ in range(3):
        exchange()
    return megabytes(os.getpid(), "VmHWM") - before


def collect(me: Contestant) -> None:
    """In a worker: frees the earlier workloads, which their traces' cycles hold."""
    gc.collect()


def memory(names: Sequence[str]) -> list[Table]:
    """2 workers, over shared memory and over TCP."""
    table = Table("Memory and idle cost", ["", "shared memory", "TCP"])
    columns = []
    for hosts in ([0, 0], [0, 1]):
        with Testbed(2) as bed, Crew(bed, hosts) as crew:
            crew.start().join("Kps").call("prepare", "4 KiB", "")
            column, pid = {}, crew.pids[0]
            for workload in ("100 MB", "1 GB"):
                added = max(crew.call("call", __name__, "added_megabytes", workload))
                seconds = statistics.median(crew.time() for _ in range(5))
                column[f"{workload} of gradients: MB added"] = f"{added:.0f}"
                column[f"{workload} of gradients: ms"] = f"{seconds * 1e3:.0f}"
            crew.call("prepare", "1 MiB", "")
            crew.time(loops=1000)
            crew.call("call", __name__, "collect")
            before = megabytes(pid, "VmRSS")
            crew.time(loops=10_000)
            column["MB of growth over 10,000 steps"] = f"{megabytes(pid, 'VmRSS') - before:.1f}"
            before = cpu_seconds(pid)
            time.sleep(5)
            column["idle worker, % of a core"] = f"{(cpu_seconds(pid) - before) * 20:.2f}"
            columns.append(column)
    for label in columns[0]:
        table.add(label, *(column[label] for column in columns))
    return [table]


def _start(
    stack: contextlib.ExitStack, cluster: dict[str, list[str]], kind: str, index: int, *code: str
) -> "subprocess.Popen[str]":
    config = json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})
    process = stack.enter_context(
        subprocess.Popen(
            [sys.executable, *(code or ["-m", "kps", "server"])],
            env=os.environ
            | {"TF_CONFIG": config, "KPS_TRANSPORT": "tcp", "KPS_LOG_LEVEL": "error"},
            stdout=subprocess.PIPE,
            text=True,
        )
    )
    stack.callback(process.kill)
    return process


def _cluster(stack: contextlib.ExitStack, **counts: int) -> dict[str, list[str]]:
    def address() -> str:
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    return {kind: [address() for _ in range(count)] for kind, count in counts.items()}


def startup(names: Sequence[str]) -> list[Table]:
    """A ps task's start and idle cost, and a job of 80 tasks on loopback."""
    table = Table("Start-up", ["", "measured"])
    with contextlib.ExitStack() as stack:
        cluster = _cluster(stack, worker=1, ps=1)
        waits = "import time, kps; print(flush=True); kps.init(); print(flush=True); time.sleep(60)"
        lines = _start(stack, cluster, "worker", 0, "-c", waits).stdout
        assert lines
        lines.readline()
        began = time.monotonic()
        pid = _start(stack, cluster, "ps", 0).pid
        lines.readline()
        table.add(
            "`kps server`, from its start until the job runs", f"{time.monotonic() - began:.2f} s"
        )
        time.sleep(1)
        before = cpu_seconds(pid)
        time.sleep(5)
        idle = (
            f"{megabytes(pid, 'VmRSS'):.0f} MB, {(cpu_seconds(pid) - before) * 20:.2f}% of a core"
        )
        table.add("`kps server`, idle", idle)
    with contextlib.ExitStack() as stack:
        cluster = _cluster(stack, worker=64, ps=16)
        for index in range(16):
            _start(stack, cluster, "ps", index)
        workers = [_start(stack, cluster, "worker", i, "-c", _ENGINE_ONLY) for i in range(64)]
        reports = [worker.communicate(timeout=PATIENCE)[0].split() for worker in workers]
        began, joined = (max(float(report[i]) for report in reports) for i in (0, 1))
        if {report[2] for report in reports} != {"True"}:
            raise AssertionError("64 workers got a sum wrong.")
        table.add(
            "64 workers and 16 ps tasks, from the last `init` until all run",
            f"{joined - began:.1f} s",
        )
    return [table]
