"""The one small exchange in which workers join their metrics, compare data and tell their speed."""

import math
import statistics
import time
from typing import Any

import numpy as np

from kps.collectives import arrays
from kps.dealing import sketches
from kps.dealing.speeds import Speeds
from kps.dealing.walk import Batch
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.frontends.keras.dealt.metric_sums import MetricSums
from kps.frontends.keras.dealt.sources import leaves_of
from kps.runtime import session

# Unless each step needs one, meetings take at most this part of the time.
_SHARE_OF_TIME, _MOST_STEPS_BETWEEN = 0.005, 100
_BUSY, _STEP, _MEETING = range(3)
DIFFERENT = (
    "Under kps.distribute() every worker must have the same data in the same order, but %s.\n  "
    "Sort what comes from a set or a directory listing, give a seed to any random generator that "
    "the script makes itself, and copy the same files to every machine."
)


class Meetings:
    """The meetings of one `fit` or `evaluate`.

    Args:
        each_step: Whether a callback reads each step's logs, or a worker may be lost.
        speeds: Is told how long the workers take, if given.
    """

    def __init__(self, noisy: list[bool], each_step: bool, speeds: Speeds | None) -> None:
        self._job, self._each_step, self._speeds = session.current(), each_step, speeds
        self._comparison, self._arrays = sketches.Comparison(noisy), len(noisy)
        self._period, self._took = 1, 0.0
        self.restart()

    @property
    def is_due(self) -> bool:
        return self._each_step or self._is_first or len(self._times) >= self._period

    def restart(self) -> None:
        self._is_first = True
        self._forget()

    def _forget(self) -> None:
        self._times: list[tuple[float, float, int]] = []  # Busy, in all, and the step's units.
        self._rows, self._seen = 0, np.zeros((self._arrays, 3))
        self._clock = self._read_clock()

    def count_step(self, batch: Batch, number: int, units: int) -> None:
        if self._arrays:
            found = sketches.of(leaves_of(batch.evidence))
            if len(found) != self._arrays:
                raise ValueError(
                    f"Batch {number} has {len(found)} arrays, and the first had more or fewer."
                )
            self._seen += found * (2 + math.sin(number))
        (then, waited_then), self._clock = self._clock, self._read_clock()
        took = self._clock[0] - then
        self._times.append((max(took - self._clock[1] + waited_then, 1e-6), took, units))
        self._rows += batch.rows

    def hold(self, sums: MetricSums | None, is_final: bool = False) -> bool:
        """Returns False if it was cancelled, because another worker has stopped."""
        job, began = self._job, time.perf_counter()
        units = max((each for _, _, each in self._times), default=0)
        times = np.zeros((job.size, 3))
        if full := [each[:2] for each in self._times if each[2] == units]:
            times[job.rank] = *map(statistics.median, zip(*full, strict=True)), self._took
        own: list[Any] = [
            [1, self._rows],
            self._seen[:, sketches.VALUE],
            times,
            sums.own() if sums else [],
        ]
        cancelled, joined = job.counters().cancelled, np.concatenate(own, axis=None)
        total = arrays.exchange(Op.SUM, [joined], title="the logs of the latest batches")[0]
        if job.counters().cancelled > cancelled:
            return False
        (workers, rows), seen, rest = (
            total[:2],
            total[2:][: self._arrays],
            total[2 + self._arrays :],
        )
        times, rest = rest[: times.size], rest[times.size :]
        if (workers, rows) != (job.size, job.size * self._rows):
            raise job.fail(ConfigError(DIFFERENT % "their batches differ in number or size"))
        if self._arrays:
            self._comparison.note(self._seen, seen[:, None] / job.size)
            if self._comparison.finds_fault(is_final):
                raise job.fail(ConfigError(DIFFERENT % "their batches differ"))
        if sums:
            sums.take(rest)
        if full:
            self._learn(times.reshape(-1, 3), units, len(full))
        self._took = time.perf_counter() - began
        self._is_first = False
        self._forget()
        return True

    def _learn(self, times: np.ndarray, units: int, steps: int) -> None:
        if self._speeds:
            self._speeds.observe(times[:, _BUSY], units, steps)
        # The worker that came last has not waited for any other.
        period = times[:, _MEETING].min() / (_SHARE_OF_TIME * max(times[:, _STEP].max(), 1e-6))
        self._period = min(math.ceil(period), 2 * self._period, _MOST_STEPS_BETWEEN) or 1

    def _read_clock(self) -> tuple[float, float]:
        return time.perf_counter(), self._job.counters().wait_ns / 1e9
