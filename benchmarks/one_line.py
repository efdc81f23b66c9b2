"""The cases for `kps.distribute()`: its cost, unequal workers, a late resume, and kills."""

import bisect
import contextlib
import itertools
import random
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.chaos import Run
from benchmarks.report import Table

_WORKER = (sys.executable, "-m", "benchmarks.one_line_worker")
_STEPS, _TIMED_STEPS, _SECONDS_BETWEEN_KILLS = 200, 80, 15


def _ends(options: Sequence[object], *arguments: object) -> list[list[Any]]:
    with contextlib.closing(Run(*options, *_WORKER, *arguments)) as job:
        job.finish()
    return [job.ends[name] for name in sorted(job.ends)]


def one_line_cost(names: Sequence[str]) -> list[Table]:
    """2 workers, and epochs of 60 steps that take turns. The ratio is the median over pairs."""
    table = Table("Milliseconds for a step", ["data", "kps.shard", "kps.distribute", "ratio"])
    for name, elastic in itertools.product(("images", "digits"), (False, True)):
        options = ["-n", 2, *(["--min-workers", 1] if elastic else [])]
        shard, dealt, ratio = _ends(options, "cost", name, 16 if name == "images" else 40)[0]
        label = name + ", with KPS_MIN_WORKERS" * elastic
        table.add(label, f"{1000 * shard:.2f}", f"{1000 * dealt:.2f}", f"{ratio:.3f}")
    return [table]


def unequal_workers(names: Sequence[str]) -> list[Table]:
    """4 workers that sleep 3 ms for each row. One of them may sleep twice as long."""
    table = Table("A step of 128 rows", ["workers", "ms", "over what their speed allows", "rows"])
    for label, slowdown in (("equal", 1), ("one at half speed", 2)):
        seconds, cuts = _ends(["-n", 4], "unequal", slowdown)[0]
        allowed = 0.003 * 128 / (3 + 1 / slowdown)
        table.add(label, f"{1000 * seconds:.1f}", f"{seconds / allowed:.3f}", str(cuts))
    return [table]


def long_resume(names: Sequence[str]) -> list[Table]:
    """10 million shuffled rows in a mapped file. 2 workers stop, and 3 resume at 90%."""
    table = Table("Rows read", ["run", "steps", "rows", "seconds to the first step"])
    with tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).random((10_000_000, 4), "float32").tofile(Path(folder, "rows"))
        for label, workers, stop_at in (("first", 2, 950), ("resumed", 3, -1)):
            rows, steps, seconds = zip(
                *_ends(["-n", workers], "resume", folder, stop_at), strict=True
            )
            table.add(label, str(steps[0]), f"{sum(rows):,}", f"{max(seconds):.1f}")
    return [table]


def _train(name: str, workers: int, slow_steps: int, kills: bool) -> tuple[Run, Any, list[float]]:
    """Returns the job, its final weights, and when a worker was killed."""
    options = ("-n", workers, "--min-workers", 2, "--max-restarts", 99)
    draw, moments = random.Random(0), list[float]()
    with tempfile.TemporaryDirectory() as folder:
        arguments = ("through_kills", name, _STEPS, slow_steps, folder)
        with contextlib.closing(Run(*options, *_WORKER, *arguments)) as job:
            job.until(lambda: len(job.updates) > 20, "the start")
            while kills and len(job.updates) < 0.8 * _STEPS:
                moments.append(job.hit(draw.choice(sorted(job.pids)), signal.SIGKILL))
                time.sleep(_SECONDS_BETWEEN_KILLS)
            job.finish()
        return job, np.load(Path(folder, "weights.npy")), moments


def _share_of_speed(job: Run, start: float, stop: float, step_of_four: float) -> float:
    """A step of three workers may take 4/3 of one of four."""
    steps = (len([x for x in job.sizes[n] if start < x <= stop]) / n / n for n in job.sizes)
    return 4 * step_of_four * sum(steps) / (stop - start)


def same_model(names: Sequence[str]) -> list[Table]:
    """4 workers that sleep for each row, with and without a kill every 15 s.

    An undisturbed run on 2 workers shows how far rounding alone moves the weights.
    """
    columns = [
        "data",
        "kills",
        "largest difference in a loss",
        "in the weights",
        "rounding alone",
        "speed",
    ]
    table = Table(f"{_STEPS} steps", columns)
    for name, title in (("images", "Fashion-MNIST"), ("text", "Text")):
        calm, expected, _ = _train(name, 4, _TIMED_STEPS, kills=False)
        job, weights, moments = _train(name, 4, _STEPS, kills=True)
        on_two = _train(name, 2, 0, kills=False)[1]
        losses = [next(iter(each.ends.values()))[0] for each in (calm, job)]
        step = (calm.updates[_TIMED_STEPS] - calm.updates[20]) / (_TIMED_STEPS - 20)
        stop = min(moments[-1] + _SECONDS_BETWEEN_KILLS, max(job.steps))
        apart = (np.linalg.norm(x - expected) / np.linalg.norm(expected) for x in (weights, on_two))
        table.add(
            title,
            str(len(moments)),
            f"{np.abs(np.subtract(*losses)).max():.1e}",
            *(f"{each:.1e}" for each in apart),
            f"{_share_of_speed(job, moments[0], stop, step):.1%}",
        )
        times = sorted(job.updates.values())
        table.curves[title] = losses[0], losses[1], [bisect.bisect(times, x) / 10 for x in moments]
    return [table]
