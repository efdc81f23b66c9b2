"""When a worker sends a fragment: after so many steps, or when the fastest worker will have."""

import math
import time

from kps.local.fragment import News

# So that workers of about equal speed go by their own steps.
_SLACK = 0.1


class Pace:
    def __init__(self, every: int) -> None:
        self._every, self._fastest = every, 0.0
        self.restart(every)

    def restart(self, first: int) -> None:
        """At a moment that all workers share. The first round is to come after so many steps."""
        self._steps, self._sent_at = first, time.monotonic()
        self._arrived_at = self._sent_at
        self._expect(self._sent_at + first / self._fastest if self._fastest else math.inf)

    def is_due(self, steps: int) -> bool:
        return steps >= self._steps or (steps > 0 and time.monotonic() >= self._deadline)

    def send(self, steps: int) -> News:
        now = time.monotonic()
        rate = max(steps, 1) / max(now - self._sent_at, 1e-9)
        self._steps, self._sent_at, self._deadline = self._every, now, math.inf
        return News(True, False, steps, self._arrived_at - now - self._every / rate, rate)

    def arrive(self, news: News) -> None:
        self._fastest = news.rate or self._fastest
        self._expect(self._arrived_at - news.haste)
        self._arrived_at = time.monotonic()

    def _expect(self, moment: float) -> None:
        self._deadline = moment + (_SLACK * self._every / self._fastest if self._fastest else 0)
