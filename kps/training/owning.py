"""What the workers of a `fit` settle at each step, if each owns a part of the optimizer's state.

An update needs every owner. So where a worker may run out of batches, all *meet* before each step.
One that has none then *stands in*: it is absent from the step, except that it updates its part.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

from kps.collectives import objects
from kps.engine.library import Absence
from kps.owners import asking
from kps.replica import sync
from kps.replica.interface import Phase
from kps.replica.state import Kind, State
from kps.runtime import encoding, session
from kps.training import boundaries


class Turn(enum.IntEnum):
    """What has become of one step."""

    NOT_MADE, MADE, STOPPED = range(3)


@encoding.message
class _Wish(NamedTuple):
    has_batch: bool
    stop: bool


class Owners:
    """
    Attributes:
        uneven_from: The first step that some worker may have no batch for, if there is one.
        have_ended: Whether they have agreed that the epoch has no more steps.
    """

    def __init__(self, state: State, deals: bool) -> None:
        self._job, self._replica, self._deals = session.current(), state.replica, deals
        self._replicated = state.only(Kind.REPLICATED)
        self.uneven_from: int | None = None
        self.have_ended = False

    def meet_before(self, number: int) -> bool:
        return self.uneven_from is not None and number >= self.uneven_from and not self.have_ended

    def step(self, number: int, make: Callable[[], bool] | None) -> Turn:
        """Makes a step with `make`, or stands in. A loss undoes it on all workers or on none."""
        job, replica, first = self._job, self._replica, None
        if self.meet_before(number):
            stop = not make and replica.stop and not job.is_junior
            if not (wishes := self._meet(_Wish(bool(make), stop))):
                return Turn.STOPPED
            busy = [rank for rank, wish in wishes.items() if wish.has_batch]
            if not busy or any(wish.stop for wish in wishes.values()):
                return Turn.STOPPED if busy else Turn.NOT_MADE
            if len(busy) < len(wishes):  # Callbacks may have changed the rate or the weights.
                self._replicated.sync_from(first := busy[0])
        shards = [each for each in replica.sharded().values() if job.replay and each.is_divided]
        for each in shards:
            each.begin_step()
        # A dealt step has its own copy of these, and its meeting is what commits it.
        before = sync.snapshot(self._replicated.variables()) if shards and not self._deals else []
        try:
            is_made = make() if make else True
            if first is not None:
                self._meet(_Wish(bool(make), False))
            if before and first is not None:
                self._replicated.sync_from(first)
            if before:
                objects.survey("the end of a step", None)
        except BaseException:
            sync.restore(before)
            raise
        for each in shards:
            each.end_step()
        return Turn(is_made)

    def _meet(self, own: _Wish) -> dict[int, _Wish]:
        """Returns nothing if a worker has left the `fit`."""
        said = asking.Call(stands_in=not own.has_batch)
        call, cancelled = asking.start(said), self._job.counters().cancelled
        if not own.has_batch:

            def stand_in() -> None:
                asking.answer_calls(call, said, stand_in=self._replica.stand_in)

            return boundaries.barrier(Phase.STEP, own, Absence.AS_OWNER, stand_in)
        asking.answer_calls(call, said)
        if self._job.counters().cancelled > cancelled:
            return {}
        return boundaries.barrier(Phase.STEP, own, Absence.GO_ON)
