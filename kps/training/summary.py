"""The line that rank 0 logs at the end of `fit`."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kps.engine.arrays import Array
from kps.log import logger
from kps.runtime import encoding, session
from kps.training import advice
from kps.training.strategies import Strategy

# A worker is called the slowest if the others typically wait this much more of the time.
_NOTICEABLE = 0.1


@encoding.message
class Totals(NamedTuple):
    seconds: float
    waited: float
    moved_bytes: float
    moving_seconds: float
    steps: float
    late_steps: float
    round_trip: float  # The least time of a barrier, which is to rank 0 and back.


class Summary:
    """Adds up an epoch from the end of its first step, which may trace, to the end of its last."""

    def __init__(self) -> None:
        self._totals = np.zeros(4)
        self._since: Array | None = None
        self._steps = self._late_steps = 0
        self._barriers: list[float] = []

    def run(self, steps: int) -> None:
        if self._since is None:
            self._since = _reading()
        else:
            self._steps += steps

    def add_late_steps(self, steps: int) -> None:
        self._late_steps += steps

    @contextlib.contextmanager
    def timing_a_barrier(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._barriers = [min([*self._barriers, time.monotonic() - began])]

    def pause(self) -> None:
        if self._since is not None:
            self._totals += _reading() - self._since
        self._since = None

    def totals(self) -> Totals:
        return Totals(
            *map(float, [*self._totals, self._steps, self._late_steps, sum(self._barriers)])
        )


def log(reports: Mapping[int, Totals], strategies: Sequence[Strategy]) -> None:
    waits = {rank: min(1, r.waited / r.seconds) for rank, r in reports.items() if r.waited}
    if session.rank() != 0 or not waits:
        return
    line = f"Workers spent {statistics.mean(waits.values()):.0%} of their training time waiting"
    joined = Totals(*map(sum, zip(*reports.values(), strict=True)))
    if joined.moving_seconds:
        rate = joined.moved_bytes / joined.moving_seconds / 1e6
        line += f", and exchanged at {rate:{'.0f' if rate >= 10 else '.2g'}} MB/s"
    slowest = min(waits, key=waits.__getitem__)
    others = [share for rank, share in waits.items() if rank != slowest]
    if others and statistics.median(others) - waits[slowest] > _NOTICEABLE:
        line += f". Rank {slowest} is the slowest: it waited only {waits[slowest]:.0%}"
    if strategies and joined.steps and session.current().host_counts()[0] > 1:
        busy = (reports[slowest].seconds - reports[slowest].waited) / max(reports[slowest].steps, 1)
        step = advice.Step(
            compute=busy,
            wait=reports[slowest].waited / max(reports[slowest].steps, 1),
            transfer=joined.moving_seconds / joined.steps,
            round_trip=max(each.round_trip for each in reports.values()),
            late=joined.late_steps / joined.steps,
            size=joined.moved_bytes / joined.steps,
        )
        line += f". Try {setting}" if (setting := advice.setting_for(step, strategies[0])) else ""
    logger.info("%s.", line)


def _reading() -> Array:
    counters = session.current().counters()
    seconds = (counters.wait_ns / 1e9, counters.chunked_bytes, counters.chunked_ns / 1e9)
    return np.array([time.monotonic(), *seconds])
