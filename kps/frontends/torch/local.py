"""`mode="local"` in a plain PyTorch loop, where `step` and `synchronize` are the only hooks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kps.collectives import objects
from kps.errors import ConfigError
from kps.local.rounds import Rounds
from kps.replica.mode import OuterState, require_same
from kps.runtime import encoding, session
from kps.training.strategies import Local

_KEY = "kps_outer_state"
_CHANGED = (
    'The parameters that are trained have changed under mode="local".\n  Call '
    "optimizer.synchronize() on all workers before you add, freeze or unfreeze any."
)
# The other workers need their rounds, even if the script drops the optimizer.
_unsettled: set["LocalLoop"] = set()


class LocalLoop:
    """Runs the rounds of one optimizer.

    Args:
        compare: Fails the job unless all workers hold the same weights.
    """

    def __init__(
        self, strategy: Local, weights: Callable[[], Sequence[Any]], compare: Callable[[], None]
    ) -> None:
        self._strategy, self._weights, self._compare = strategy, weights, compare
        self._running: Rounds | None = None
        self._loaded: OuterState = []
        strategy.attend()

    def begin(self) -> Rounds:
        """Starts the rounds unless they are running. Called before any backward pass or step."""
        if not self._running:
            rounds, name = (
                self._strategy.rounds(self._weights()),
                self._strategy.method.options.name,
            )
            loaded, self._loaded = self._loaded, []
            rounds.load_outer_state(loaded)
            own = rounds.description, bool(loaded), encoding.digest(rounds.outer_state())
            reports = objects.survey("the start of local mode", own, name)
            require_same({rank: theirs[0] for rank, theirs in reports.items()})
            self._compare()
            if len({theirs[2] for theirs in reports.values()}) > 1:  # One worker may have loaded.
                source = max(reports, key=lambda rank: (reports[rank][1], -rank))
                state = objects.broadcast_object(rounds.outer_state(), source, name=name)
                rounds.load_outer_state(state)
            rounds.start()
            self._running = rounds
            session.current().unfinished.add(self)
            _unsettled.add(self)
        return self._running

    def after_step(self) -> None:
        rounds = self.begin()
        if list(map(id, self._weights())) != list(map(id, rounds.variables)):
            raise session.current().fail(ConfigError(_CHANGED))
        rounds.after_step()
        rounds.before_step()

    def land(self) -> None:
        rounds, self._running = self._running, None
        _unsettled.discard(self)
        if rounds:
            rounds.settle(False, [], 0)
            rounds.end_epoch()

    def add_state(self, state: dict[str, Any]) -> None:
        own = self._loaded or self._strategy.rounds(self._weights()).outer_state()
        state[_KEY] = [list(map(torch.tensor, arrays)) for arrays in own]

    def take_state(self, state: dict[str, Any]) -> None:
        self._loaded = [[each.cpu().numpy() for each in own] for own in state.get(_KEY, ())]
