"""`overlap="forward"`: a step ends once its exchanges have started, and the next one applies them.

Each layer of its forward pass needs only its own bucket. The engine sends the first layers' chunks
first, so those layers run while the rest is in flight (ByteScheduler; Peng et al., SOSP 2019).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kps.collectives.gradients import Packing, plan
from kps.collectives.request import Tensor
from kps.engine.library import GPU_ROOM
from kps.runtime import session
from kps.training.strategies.base import Strategy, Update

TWO_EXCHANGES = "PowerSGD's second exchange needs the result of its first"


class InFlight:
    """An update whose exchanges have started.

    Args:
        rooms: As in `Request`, of the sizes that `room_sizes` gives.
    """

    def __init__(self, strategy: Strategy, update: Update, rooms: Sequence[Tensor] = ()) -> None:
        self._backend, self._apply = strategy.backend, update.apply
        self._packing = Packing(
            strategy.backend, update.gradients, update.variables, strategy.options, update.count
        )
        requests = self._packing.requests
        if rooms:
            requests = [replace(r, room=room) for r, room in zip(requests, rooms, strict=True)]
        self.handles = self._backend.start(requests)

    def apply(self, handles: Sequence[Any]) -> None:
        """In another graph, `handles` are the values that `self.handles` last had."""
        requests = self._packing.requests
        # Waits run in program order, so the most urgent must come first.
        order = sorted(range(len(requests)), key=lambda i: requests[i].priority)
        results = self._backend.wait([requests[i] for i in order], [handles[i] for i in order])
        results = results._replace(tensors=[results.tensors[order.index(i)] for i in sorted(order)])
        # Not conditional on `done`, which would wait for every bucket. A step is cancelled only
        # when another worker has stopped, and then all take that worker's state.
        self._apply(self._packing.unpack(results))


def room_sizes(strategy: Strategy, variables: Sequence[Any]) -> list[int]:
    """In bytes, for each bucket. It may travel as float32, and with a count."""
    specs = list(map(strategy.backend.spec, variables))
    sizes = [(spec.size or 0) * (spec.itemsize if spec.is_float else 4) for spec in specs]
    found = plan(strategy.backend, variables, strategy.options)
    return [sum(sizes[i] for i in bucket.positions) + 8 + GPU_ROOM for bucket in found]


class Overlapped(Strategy):
    """
    Attributes:
        defer: Set during a step that may leave its update to the next.
        finisher: Set by whatever runs such steps.
    """

    def __init__(self, plain: Strategy) -> None:
        super().__init__(plain.backend, plain.options)
        self._plain, self.is_exact, self._has_explained = plain, plain.is_exact, False
        self.defer: Callable[[Update], None] | None = None
        self.finisher: Callable[[], None] | None = None

    def apply(self, update: Update) -> None:
        if self.defer:
            return self.defer(update)
        if not self.finisher:
            self.cannot_overlap("it needs fit with kps.callbacks.BroadcastGlobalVariablesCallback")
        self._plain.apply(update)

    def finish(self) -> None:
        if self.finisher:
            self.finisher()

    def cannot_overlap(self, reason: str) -> None:
        if not self._has_explained:
            self._has_explained = True
            session.warn_once(
                f'overlap="forward" is off: {reason}. The backward pass still overlaps.'
            )
