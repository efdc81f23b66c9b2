"""The callback that makes the replicas equal, and keeps them so."""

from typing import Any

from kps.collectives.tensors import broadcast_variables
from kps.frontends.keras import spreading
from kps.frontends.keras.replica import replica_of
from kps.frontends.keras.run import LoopCallback, Run
from kps.replica.state import Kind, state_of
from kps.runtime.groups import EVERYONE


class BroadcastGlobalVariablesCallback(LoopCallback):
    """Gives every worker the root's model and optimizer state before the first forward pass.

    It then keeps the workers together: through uneven data, early stopping and changes of the
    learning rate on any one of them. Pass it on every worker, anywhere in the list.

    Args:
        root_rank: The worker whose state the others take.
    """

    def __init__(self, root_rank: int = 0) -> None:
        super().__init__()
        self.root_rank = root_rank

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        EVERYONE.place_of(self.root_rank)

    def configure(self, run: Run) -> None:
        run.root = EVERYONE.place_of(self.root_rank)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.run:  # A custom loop is calling the hooks.
            state = state_of(replica_of(self.model)).only(Kind.TRAINED)
            broadcast_variables(state.variables(), self.root_rank)
            spreading.spread_layer_state(self.model, self.root_rank)
