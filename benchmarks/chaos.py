"""The cases that kill and freeze tasks."""

import bisect
import contextlib
import itertools
import json
import os
import random
import re
import resource
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.crew import PATIENCE, ROOT
from benchmarks.report import Table
from benchmarks.training import FASHION_MNIST

KILLS, EPOCHS = 20, 10
SIZES = (8, 16, 32, 64, 128)

_UNTIL_LOST = """
import json, os, sys, time, kps
say = lambda *words: sys.stdout.write(f"@{json.dumps(words)}\\n")
say("pid", os.getpid())
try:
    kps.init()
    while True:
        kps.allgather_object(bytes(200_000))
        say("step", time.monotonic())
except kps.PeerLostError:
    say("end", time.monotonic())
"""


class Run:
    """One `kps run`, and what its tasks have said."""

    def __init__(self, *arguments: object, env: dict[str, Any] | None = None) -> None:
        command = [sys.executable, "-m", "kps", "run", *map(str, arguments)]
        own = os.environ | {name: str(value) for name, value in (env or {}).items()}
        self.launcher = subprocess.Popen(
            command, env=own, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.pids: dict[str, int] = {}
        self.training: set[str] = set()
        self.steps: list[float] = []
        self.sizes: dict[int, list[float]] = {}  # When steps of so many workers were done.
        self.updates: dict[int, float] = {}  # When each was first made.
        self.begun: dict[
            int, list[Any]
        ] = {}  # By step: when it last began, and what else was said.
        self.ends: dict[str, list[Any]] = {}
        self.log: list[str] = []
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self) -> None:
        for line in self.launcher.stdout or ():
            if not (found := re.match(r"\[(.*?) *\] +@(\[.*\])$", line)):
                self.log.append(line)
                if re.match(r"\[ps 0 *\] +kps.PeerLostError", line):
                    self.ends["ps 0"] = [time.monotonic()]
                continue
            task, (kind, *values) = found[1], json.loads(found[2])
            if kind == "pid":
                self.pids[task] = values[0]
                self.training.discard(task)
            elif kind == "step":
                self.training.add(task)
                self.steps.append(values[0])
                for size in values[1:]:
                    self.sizes.setdefault(size, []).append(values[0])
            elif kind == "update":
                self.training.add(task)
                self.updates.setdefault(*values)
            elif kind == "begin":
                self.training.add(task)
                self.begun[values[0]] = values[1:]
            else:
                self.ends[task] = values

    def until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{''.join(self.log)}Gave up waiting for {what}.")
            time.sleep(0.01)

    def _server_pid(self) -> int | None:
        """A ps task runs no script that could say it."""
        own = self.launcher.pid
        for pid in Path(f"/proc/{own}/task/{own}/children").read_text().split():
            if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"\0server\0"):
                return int(pid)
        return None

    def hit(self, task: str, number: int) -> float:
        pid = self._server_pid() if task == "ps 0" else self.pids.pop(task)
        if pid is None:
            raise SystemExit(f"{''.join(self.log)}The ps task is not running.")
        os.kill(pid, number)
        return time.monotonic()

    def finish(self) -> None:
        if self.launcher.wait(5 * PATIENCE):
            raise SystemExit(f"{''.join(self.log)}The job failed.")
        self._reader.join()

    def close(self) -> None:
        self.launcher.kill()  # Its tasks end with it.
        self.launcher.wait()


def _spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f}-{max(seconds):.2f})"


def _time_to_notice(victim: str, number: int) -> float:
    arguments = ("-n", 3, "--servers", 1, sys.executable, "-c", _UNTIL_LOST)
    with contextlib.closing(Run(*arguments)) as job:
        job.until(lambda: len(job.training) == 3, "the start")
        began = job.hit(victim, number)
        job.until(lambda: len(job.ends) == 3, "the errors")
    return float(max(end[0] for end in job.ends.values())) - began


def detection(names: Sequence[str]) -> list[Table]:
    """3 workers and a ps task, of which each in turn is lost."""
    table = Table("Seconds until all other tasks have raised `PeerLostError`", ["task", "seconds"])
    for label, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        times = [_time_to_notice(victim, number) for victim in ("worker 0", "worker 2", "ps 0")]
        table.add(label, _spread(times))
    return [table]


def _cpu_seconds(pids: Iterable[int]) -> float:
    """By Linux's clock for each process, which also counts its threads that have ended."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _regroup(job: Run, victim: str) -> tuple[float, float]:
    """The time until all the others have made a step, and the CPU time that they took for it."""
    left = len(job.pids) - 1
    others = [pid for task, pid in job.pids.items() if task != victim]
    before = _cpu_seconds(others)
    began = job.hit(victim, signal.SIGKILL)
    job.until(lambda: len(job.sizes.get(left, ())) >= left, "the next step")
    return max(job.sizes[left][:left]) - began, _cpu_seconds(others) - before


def regroupings(size: int, env: dict[str, Any], pause: float = 2) -> list[tuple[float, float]]:
    """Returns the seconds and the CPU seconds after each of five kills, the oldest's among them."""
    script, costs = ROOT / "benchmarks" / "regrouping_worker.py", []
    with contextlib.closing(Run("-n", size, "--min-workers", 2, script, 0.1, env=env)) as job:
        job.until(lambda: len(job.training) == size, "the start")
        for index in (size - 1, 0, 3, 1, size - 2):
            time.sleep(pause)
            costs.append(_regroup(job, f"worker {index}"))
    return costs


def regrouping(names: Sequence[str]) -> list[Table]:
    """Workers on one host."""
    table = Table("From a kill until all have made the next step", ["workers", "s", "CPU s"])
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    for size in SIZES:
        table.add(str(size), *map(_spread, zip(*regroupings(size, {}), strict=True)))
    return [table]


def _pace(job: Run, kills: int, period: float) -> tuple[float, float]:
    """Steps a second and the longest step, over periods that each begin with a kill if `kills`."""
    draw, began = random.Random(period), time.monotonic()
    for number in range(max(kills, 1)):
        job.until(lambda: len(job.training & job.pids.keys()) == 4, "a worker to return")
        if kills:
            job.hit(draw.choice(sorted(job.pids)), signal.SIGKILL)
        time.sleep(max(0, began + (number + 1) * period - time.monotonic()))
    ended = time.monotonic()
    steps = sorted(moment for moment in job.updates.copy().values() if began < moment <= ended)
    longest = max(b - a for a, b in itertools.pairwise([began, *steps, ended]))
    return len(steps) / (ended - began), longest


def pace(names: Sequence[str]) -> list[Table]:
    """4 Keras workers whose steps sleep, while `kps run` starts the killed ones again."""
    options = ("-n", 4, "--min-workers", 2, "--max-restarts", 99)
    columns = ["a kill each", "kills", "steps a second", "undisturbed", "ratio", "longest step, s"]
    table = Table("Steps a second", columns)
    with contextlib.closing(Run(*options, sys.executable, "-m", "benchmarks.pace_worker")) as job:
        job.until(lambda: len(job.updates) > 20, "the start")
        calm = [_pace(job, 0, 30)]
        for kills, period in ((3, 60), (8, 15)):
            rate, longest = _pace(job, kills, period)
            _pace(job, 0, 15)  # The data is divided anew in the next epoch.
            calm.append(_pace(job, 0, 30))
            around = (calm[-2][0] + calm[-1][0]) / 2  # The machine's speed drifts.
            row = f"{rate:.2f}", f"{around:.2f}", f"{rate / around:.1%}", f"{longest:.2f}"
            table.add(f"{period} s", str(kills), *row)
    return [table]


def _train(kills: int) -> tuple[float, list[float], list[str]]:
    """The accuracy, the time from each kill until training went on, and the victims."""
    script, draw = ROOT / "benchmarks" / "chaos_worker.py", random.Random(0)
    options = ("-n", 4, "--servers", 1, "--min-workers", 2, "--max-restarts", kills)
    with contextlib.closing(Run(*options, script, FASHION_MNIST, EPOCHS)) as job:
        job.until(lambda: len(job.training) == 4, "the start")
        moments: list[float] = []
        victims = []
        for _ in range(kills):
            # So a second worker may go while the first is still on its way back.
            job.until(lambda: len(job.training & job.pids.keys()) >= 3, "a worker to return")
            time.sleep(draw.uniform(2, 6))
            if job.ends:
                raise SystemExit(f"Training ended after {len(moments)} kills; raise EPOCHS.")
            victims.append(draw.choice(sorted(job.training & job.pids.keys() | {"ps 0"})))
            moments.append(job.hit(victims[-1], signal.SIGKILL))
        job.finish()
    if len(job.ends) != 4 or len({digest for digest, _ in job.ends.values()}) != 1:
        raise SystemExit(f"{''.join(job.log)}The replicas are not 4 identical ones: {job.ends}")
    # The first 4 reports after a kill may be those of the step that was under way.
    steps = sorted(job.steps)
    pauses = [steps[bisect.bisect(steps, moment) + 4] - moment for moment in moments]
    return job.ends["worker 0"][1], pauses, victims


def chaos(names: Sequence[str]) -> list[Table]:
    """The example on Fashion-MNIST, while random tasks are killed and started again."""
    accuracy, pauses, victims = _train(KILLS)
    undisturbed = _train(0)[0]
    table = Table(f"Fashion-MNIST, {EPOCHS} epochs, 4 workers and 1 ps task", ["", "measured"])
    table.add("test accuracy, undisturbed", f"{undisturbed:.4f}")
    table.add(f"with {KILLS} kills, {victims.count('ps 0')} of the ps task", f"{accuracy:.4f}")
    table.add("seconds from a kill until the next step is done", _spread(pauses))
    if abs(accuracy - undisturbed) > 0.01:
        raise SystemExit(f"{table}The accuracies are more than one point apart.")
    return [table]
