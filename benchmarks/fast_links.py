"""The cases in which the processor limits an exchange, and not the link."""

import collections
import contextlib
import functools
import os
import secrets
import statistics
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.crew import Crew
from benchmarks.race import Entry, race, summary
from benchmarks.report import Table
from benchmarks.testbed import Testbed

_WORKLOAD, _LOOPS = "16 MiB", 120
_IPERF_PORT = "15201"


def busy_seconds() -> float:
    """Of the whole machine, since the kernel does some of a socket's work outside any process."""
    user, nice, system, _, _, irq, softirq = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, (user, nice, system, irq, softirq))) / os.sysconf("SC_CLK_TCK")


def _for_each_gb(bed: Testbed, action: Callable[[], object]) -> float:
    sent = sum(map(bed.bytes_sent, bed.hosts))
    before = busy_seconds()
    action()
    return (busy_seconds() - before) / (sum(map(bed.bytes_sent, bed.hosts)) - sent) * 1e9


def _iperf(bed: Testbed, size: int) -> None:
    listen = [*bed.on(0), "iperf3", "--server", "--one-off", "--forceflush", "-p", _IPERF_PORT]
    with subprocess.Popen(listen, stdout=subprocess.PIPE) as server:
        assert server.stdout
        server.stdout.readline()
        try:
            bed.run(1, f"iperf3 -c {bed.ip(0)} -p {_IPERF_PORT} --bidir -n {size} -l 1M")
        finally:
            server.terminate()


def _cipher_seconds() -> float:
    """To encrypt and decrypt a GB that lies in the cache, by OpenSSL's own benchmark."""
    command = ["openssl", "speed", "-mr", "-seconds", "1", "-bytes", "32768", "-evp", "aes-128-gcm"]
    runs = (subprocess.run(command + way, capture_output=True) for way in ([], ["-decrypt"]))
    return sum(1e9 / float(run.stdout.split(b":")[-1]) for run in runs)


def cpu_cost(names: Sequence[str]) -> list[Table]:
    """2 hosts with no limit on the link. Both ends count, and both directions carry data."""
    ways: dict[str, dict[str, Any]] = {"kps": {"KPS_ENCRYPT": 0}, "kps, encrypted": {}}
    costs: dict[str, list[float]] = collections.defaultdict(list)
    with Testbed(2) as bed, contextlib.ExitStack() as stack:
        crews = {name: stack.enter_context(Crew(bed, [0, 1])) for name in ways}
        for name, crew in crews.items():
            crew.start(**ways[name]).join("KpsOnArrays").call("prepare", _WORKLOAD, "")
            crew.time(loops=20)
        for _ in range(7):
            costs["iperf3"].append(_for_each_gb(bed, lambda: _iperf(bed, 2 << 30)))
            for name, crew in crews.items():
                costs[name].append(_for_each_gb(bed, functools.partial(crew.time, "", _LOOPS)))
            costs["the cipher alone"].append(_cipher_seconds())
    table = Table("CPU seconds for each GB over TCP", ["", "seconds"])
    for name, seconds in costs.items():
        table.add(name, summary(seconds, 1))
    added = np.subtract(costs["kps, encrypted"], costs["kps"]) / costs["the cipher alone"]
    table.add("what encryption adds, over the cipher's own", summary(list(added), 1))
    return [table]


def _data_threads(pid: int) -> list[Path]:
    """The engine's comes first."""
    tasks = {task: (task / "comm").read_text() for task in Path(f"/proc/{pid}/task").iterdir()}
    return [
        task for name in ("kps-engine\n", "kps-data\n") for task in tasks if tasks[task] == name
    ]


def _thread_seconds(pid: int) -> Any:
    return np.array([int((t / "schedstat").read_text().split()[0]) for t in _data_threads(pid)])


def _give_each_pair_a_core(crew: Crew) -> None:
    cores = sorted(os.sched_getaffinity(0))
    for pid in crew.pids:
        os.sched_setaffinity(pid, cores[:1])
        for task, core in zip(_data_threads(pid), cores, strict=False):
            os.sched_setaffinity(int(task.name), [core])


def threads(names: Sequence[str]) -> list[Table]:
    """2 hosts with no limit on the link. The two ends of a thread's connections share one core."""
    rates = Table("Gbit/s each way", ["", "1 thread, 1 core", "2 threads, 2 cores", "ratio"])
    shares = Table("Each of 4 threads' share of their CPU time, %", ["", "shares"])
    for label, encrypts in (("plain", 0), ("encrypted", 1)):
        with Testbed(2) as bed, contextlib.ExitStack() as stack:
            crews = {count: stack.enter_context(Crew(bed, [0, 1])) for count in (1, 2, 4)}
            for count, crew in crews.items():
                crew.start(KPS_THREADS=count, KPS_ENCRYPT=encrypts).join("KpsOnArrays")
            for count in (1, 2):
                _give_each_pair_a_core(crews[count])
            times = race([Entry(str(n), crews[n]) for n in (1, 2)], "64 MiB", 9, loops=5)
            one, two = (workloads.size_of("64 MiB") * 8e-9 / np.array(t) for t in times.values())
            rates.add(label, *(summary(list(each), 1) for each in (one, two, two / one)))
            crews[4].call("prepare", "64 MiB", "")
            before = _thread_seconds(crews[4].pids[0])
            crews[4].time(loops=40)
            spent = _thread_seconds(crews[4].pids[0]) - before
            shares.add(label, ", ".join(f"{100 * each:.0f}" for each in spent / spent.sum()))
    return [rates, shares]


def encryption(names: Sequence[str]) -> list[Table]:
    """ResNet-50's gradients on links of 2 Gbit/s."""
    table = Table("Encryption at 2 Gbit/s: time over M/B", ["hosts", "plain", "encrypted", "ratio"])
    for hosts in (2, 4):
        with Testbed(hosts) as bed, contextlib.ExitStack() as stack:
            unit, secret = workloads.size_of("ResNet-50") / bed.shape(2000), secrets.token_hex(16)
            entries = []
            for on in "01":
                crew = stack.enter_context(Crew(bed, range(hosts)))
                crew.start(KPS_SECRET=secret, KPS_ENCRYPT=on).join("KpsOnArrays")
                entries.append(Entry(on, crew))
            plain, hidden = race(entries, "ResNet-50", 7).values()
        ratio = statistics.median(hidden) / statistics.median(plain)
        table.add(str(hosts), summary(plain, unit), summary(hidden, unit), f"{ratio:.3f}")
    return [table]
