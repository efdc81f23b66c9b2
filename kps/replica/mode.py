"""What a way of training does between the steps of `fit`.

The loop, checkpoints and recovery call these methods, and never ask which way it is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kps.engine.arrays import Array
from kps.errors import MismatchError
from kps.runtime import session

OuterState = list[list[Array]]  # The outer optimizer's arrays, for each part of the model.


class Mode:
    """Synchronous training, which needs nothing between its steps. Other modes override it.

    Attributes:
        description: Equal on workers that can train together.
        in_step: Whether all workers make each update together.
        servers_hold_weights: Whether the weights must be pulled at the end of an epoch.
        has_own_pace: Whether each host makes its steps without waiting for the others.
        is_running: Whether the hosts have begun such steps, and have not yet merged their models.
    """

    description = "another mode"
    in_step = True
    servers_hold_weights = has_own_pace = is_running = False

    def per_host(self, optimizer_state: Sequence[Any]) -> list[Any]:
        """Returns those of the optimizers' variables that each host keeps for itself."""
        return []

    def outer_state(self) -> OuterState:
        return []

    def load_outer_state(self, state: OuterState) -> None:
        """Raises ValueError if the state is of another outer optimizer."""

    def start(self) -> None:
        """Called on all workers before an epoch's steps, when they hold the same state."""

    def before_step(self) -> bool:
        """Returns whether another worker has asked to end training."""
        return False

    def after_step(self) -> None:
        pass

    def carry(self, counts: Sequence[int]) -> None:
        """Has these numbers travel with this worker's next changes of the weights."""

    def carried(self) -> list[int]:
        """Returns the greatest of each that has come with changes that the shared model holds."""
        return []

    def show_shared(self) -> None:
        """Puts the whole job's weights in the model until its next step, for saving."""

    def settle(self, stops: bool, per_host: Sequence[Any], updates: int) -> None:
        """Called after this worker's last step. With `stops`, the others are to end theirs too."""

    def catch_up(self) -> None:
        """Takes the servers' weights in mid-epoch. All workers that still train call it."""

    def pull(self) -> None:
        """Takes the weights that the servers hold."""

    def end_epoch(self) -> int:
        """Called once all workers have settled. Returns in how many steps an exchange was late."""
        return 0

    def regroup(self, leader: int, optimizer_state: Sequence[Any], updates: int) -> None:
        """Called on all workers after a change of membership. The leader has got furthest."""


def require_same(descriptions: Mapping[int, str]) -> None:
    """Ends the job unless the modes of all ranks have one description."""
    if len(set(descriptions.values())) > 1:
        found = "".join(f"\n  rank {rank}: {theirs}" for rank, theirs in descriptions.items())
        raise session.current().fail(MismatchError(f"The workers train in different ways.{found}"))
