"""Cuts a batch among the workers, in proportion to their measured speeds.

Every worker feeds it the same measurements, and so all cut alike.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from kps.engine.arrays import Array

# A verdict needs so many measurements, and so much time.
_SAMPLES, _SECONDS = 5, 0.5
# By what factor a new cut must shorten a step. Each new shape costs XLA a compilation.
_GAIN_OVER_EVEN, _GAIN = 1.12, 1.03
_MOST_PATIENCE = 16


def cut(units: int, weights: Sequence[float]) -> list[int]:
    """Returns each worker's number of rows or pieces. Only the last ranks can get none."""
    if units <= len(weights):
        return [1] * units + [0] * (len(weights) - units)
    spare, total = units - len(weights), sum(weights)
    counts = [max(1, int(spare * weight / total)) for weight in weights]
    # Each further one goes to the worker that would be done with it first.
    turns = [((count + 1) / weights[rank], rank) for rank, count in enumerate(counts)]
    heapq.heapify(turns)
    for _ in range(units - sum(counts)):
        counts[rank := turns[0][1]] += 1
        heapq.heapreplace(turns, ((counts[rank] + 1) / weights[rank], rank))
    return counts


class Speeds:
    """The workers' relative speeds. They count as equal until two verdicts in a row differ."""

    def __init__(self) -> None:
        self._generation, self._seconds = -1, 0.0
        self._samples: list[Array] = []
        self._verdicts: list[Array] = []
        self.follow(0, 1)

    def follow(self, generation: int, workers: int) -> None:
        """Begins afresh if the workers have changed, since a newcomer knows nothing of the past."""
        if generation != self._generation or workers != len(self._weights):
            self._generation, self._patience = generation, 2
            self._adopt([1.0] * workers)

    def cut(self, units: int) -> list[int]:
        if units not in self._cuts:
            self._cuts[units] = cut(units, self._weights)
        return self._cuts[units]

    def observe(self, seconds: Array, units: int, steps: int) -> None:
        """Takes how long each worker computes in a step of that many units, from `steps` steps."""
        if units <= len(self._weights) or not seconds.all():
            return
        self._samples.append(np.divide(self.cut(units), seconds))
        self._seconds += float(seconds.max()) * steps
        if len(self._samples) < _SAMPLES or self._seconds < _SECONDS:
            return
        speeds, self._samples, self._seconds = np.median(self._samples, axis=0), [], 0.0
        self._verdicts = [*self._verdicts, speeds] if self._gains(speeds, speeds, units) else []
        if len(self._verdicts) < self._patience:
            return
        speeds = np.median(self._verdicts, axis=0)
        verdicts, self._verdicts = self._verdicts, []
        if all(self._gains(speeds, each, units) for each in verdicts):
            is_even = speeds.mean() / speeds.min() < _GAIN_OVER_EVEN**0.5
            if is_even:  # The change was for nothing, so the next one needs more evidence.
                self._patience = min(2 * self._patience, _MOST_PATIENCE)
            self._adopt([1.0] * len(speeds) if is_even else speeds.tolist())

    def _gains(self, weights: Array, speeds: Array, units: int) -> bool:
        now, then = (max(each / speeds) for each in (self.cut(units), cut(units, list(weights))))
        return bool(now / then > (_GAIN if len(set(self._weights)) > 1 else _GAIN_OVER_EVEN))

    def _adopt(self, weights: list[float]) -> None:
        self._weights, self._seconds = weights, 0.0
        self._samples, self._verdicts = [], []
        self._cuts: dict[int, list[int]] = {}
