"""The cases for `shard_state`: memory beside ZeRO and FSDP2, time, and a GPT-2 under a cap."""

import contextlib
import functools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
from collections.abc import Sequence
from operator import sub
from typing import Any

from benchmarks.chaos import Run
from benchmarks.crew import JAX_AND_TORCH_PYTHON, PATIENCE, ROOT
from benchmarks.report import Table
from benchmarks.sharded_worker import resident
from benchmarks.testbed import Testbed

# Each way's title, and Keras's back end for it.
WAYS = {
    "TensorFlow": ("Keras on TensorFlow", "tensorflow"),
    "XLA": ("Keras on TensorFlow, in XLA", "tensorflow"),
    "JAX": ("Keras on JAX", "jax"),
    "torch": ("Keras on torch", "torch"),
    "plain": ("torch.optim", "torch"),
    "Optax": ("Optax", "jax"),
}
PEERS = {"ZeRO": "ZeroRedundancyOptimizer on Gloo", "FSDP2": "FSDP2 on Gloo"}
WIDTH, NARROW = 1024, 256  # 75 and 4.7 million parameters.
CAP, GPT2_STEPS = 9 << 29, 20


def sharded_memory(names: Sequence[str]) -> list[Table]:
    header = ["", "4 workers", "with shard_state", "8 workers", "step, ms", "with shard_state"]
    table = Table("One host: the fullest worker's peak in bytes a parameter, and a step", header)
    for way, (title, _) in WAYS.items():
        plain, sharded, more = (measure(way, *each) for each in ((4, False), (4, True), (8, True)))
        peaks = (f"{each['peak']:.1f}" for each in (plain, sharded, more))
        table.add(title, *peaks, *(f"{each['seconds'] * 1e3:.0f}" for each in (plain, sharded)))
        print(table.rows[-1], file=sys.stderr)
    for way, title in PEERS.items():
        few, more = (measure(way, workers, True) for workers in (4, 8))
        table.add(
            title,
            "",
            f"{few['peak']:.1f}",
            f"{more['peak']:.1f}",
            "",
            f"{few['seconds'] * 1e3:.0f}",
        )
    return [table]


def sharded_network(names: Sequence[str]) -> list[Table]:
    with Testbed(4) as bed:
        bed.shape(400)
        return [_between_hosts(bed, is_dense) for is_dense in (True, False)]


def _between_hosts(bed: Testbed, is_dense: bool) -> Table:
    header = ["", "step, ms", "with shard_state", "bytes a parameter sent", "with shard_state"]
    table = Table(f"4 hosts, 400 Mbit/s, with {'no large' if is_dense else 'the'} table", header)
    run = functools.partial(measure, workers=4, bed=bed, is_dense=is_dense)
    for way in ("TensorFlow", "JAX", "plain"):
        both = [run(way, shard_state=shard_state) for shard_state in (False, True)]
        times = (f"{each['seconds'] * 1e3:.0f}" for each in both)
        table.add(WAYS[way][0], *times, *(f"{each['sent']:.2f}" for each in both))
    for way, title in PEERS.items():
        table.add(title, "", f"{run(way, shard_state=True)['seconds'] * 1e3:.0f}", "", "")
    return table


def gpt2_under_a_cap(names: Sequence[str]) -> list[Table]:
    """One of the 4 workers is killed after step 5, and the others go on."""
    header = ["", "peak, GiB", "steps", "last loss", "largest difference from one process's loss"]
    table = Table(f"GPT-2's shape under a cap of {CAP / 2**30:.1f} GiB for each worker", header)
    right, _ = _gpt2("alone", "-n", 1)
    table.add("One process", "", str(len(right)), f"{right[-1]:.4f}", "")
    for way, title in (("whole", "4 workers"), ("sharded", "4 workers with shard_state")):
        losses, peak = _gpt2(way, "-n", 4, "--min-workers", 3, "--max-restarts", 0)
        found = (
            [f"{losses[-1]:.4f}", f"{max(map(abs, map(sub, losses, right))):.1e}"]
            if losses
            else ["", ""]
        )
        table.add(
            title, "over the cap" if peak > CAP else f"{peak / 2**30:.2f}", str(len(losses)), *found
        )
    return [table]


def _gpt2(way: str, *options: object) -> tuple[list[float], int]:
    """Returns each step's loss and the greatest peak. The job is ended once that passes the cap."""
    command, peaks = (JAX_AND_TORCH_PYTHON, "-m", "benchmarks.gpt2_worker", way, GPT2_STEPS), [0]
    with contextlib.closing(Run(*options, *command, env={"KERAS_BACKEND": "torch"})) as job:

        def is_over(steps: int) -> bool:
            for pid in list(job.pids.values()):
                with contextlib.suppress(OSError, AssertionError):  # It has just ended.
                    peaks.append(max(peaks.pop(), resident("VmHWM", pid)))
            return len(job.begun) >= steps or (peaks[0] > CAP and way != "alone")

        for steps in range(1, GPT2_STEPS + 1):
            job.until(functools.partial(is_over, steps), f"step {steps}")
            if steps == 5 and len(job.pids) > 1 and peaks[0] <= CAP:
                job.hit("worker 1", signal.SIGKILL)
    means = [job.begun[step][1] for step in sorted(job.begun)]  # Keras logs the epoch's mean.
    sums = [0, *(count * mean for count, mean in enumerate(means, 1))]
    return list(map(sub, sums[1:], sums)), peaks[0]


def measure(
    way: str, workers: int, shard_state: bool, bed: Testbed | None = None, is_dense: bool = False
) -> dict[str, float]:
    backend = WAYS.get(way, ("", "torch"))[1]
    command = [
        "benchmarks.sharded_worker",
        json.dumps([way, NARROW if bed else WIDTH, shard_state, 1 if is_dense else 24]),
    ]
    with contextlib.ExitStack() as stack:
        tasks = start(stack, backend, command, workers, bed)
        results = [json.loads(said(task)[-1]) for task in tasks]
    by_name = {name: [each[name] for each in results] for name in results[0]}
    return {"peak": max(by_name.pop("peak"))} | {n: statistics.mean(v) for n, v in by_name.items()}


def start(
    stack: contextlib.ExitStack,
    backend: str,
    command: list[str],
    workers: int,
    bed: Testbed | None = None,
    **more: str,
) -> list[Any]:
    python = sys.executable if backend == "tensorflow" else JAX_AND_TORCH_PYTHON
    with contextlib.ExitStack() as held:
        sockets = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)
        ]
        places = [
            (bed.ip(i) if bed else "127.0.0.1", s.getsockname()[1]) for i, s in enumerate(sockets)
        ]
    cluster, tasks = {"worker": [f"{ip}:{port}" for ip, port in places]}, []
    for rank in range(workers):
        env = {"KERAS_BACKEND": backend, "PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, **more}
        if any(peer in command[1] for peer in PEERS):
            env |= {
                "RANK": rank,
                "WORLD_SIZE": workers,
                "GLOO_SOCKET_IFNAME": "eth0" if bed else "lo",
            }
            env |= {"MASTER_ADDR": places[0][0], "MASTER_PORT": places[0][1]}
        else:
            task = {"type": "worker", "index": rank}
            env |= {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}
        process = subprocess.Popen(
            [*(bed.on(rank) if bed else ()), python, "-m", *command],
            env=os.environ | {name: str(value) for name, value in env.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        tasks.append(process)
    return tasks


def said(task: Any) -> list[str]:
    output = task.communicate(timeout=2 * PATIENCE)[0]
    if task.returncode:
        raise RuntimeError(f"A worker has ended with status {task.returncode}:\n{output[-3000:]}")
    return [line[1:] for line in output.splitlines() if line.startswith("@")]
