"""Everything that training must keep, as named entries.

The first broadcast, the end of an epoch, recovery, newcomers and checkpoints all work alike: they
choose entries with `only`, and then call `sync_from`, `save` or `load`. To give all of them a new
kind of state, add an entry to `state_of`.
"""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kps.collectives import objects
from kps.owners import moving
from kps.replica import sync
from kps.replica.interface import Callbacks, Order, Replica, Variable
from kps.runtime import encoding, session

# The entries that are each worker's own, except where the batches are dealt.
DEALT = ("metrics", "seeds", "order")
Saved = dict[str, Any]  # Plain data and arrays, by the name of the entry.


class Kind(enum.Flag):
    """How one worker's value of an entry relates to the other workers' values."""

    REPLICATED = enum.auto()  # All workers have the same bits after each update.
    AVERAGED = enum.auto()  # Each gathers it from its own data, and they take the mean.
    PER_HOST = enum.auto()
    PER_WORKER = enum.auto()
    TRAINED = REPLICATED | AVERAGED | PER_HOST


class Variables(NamedTuple):
    """An entry that lies in a framework's variables, and travels as tensors."""

    kind: Kind
    find: Callable[[], list[Variable]]

    def read(self) -> list[Any]:
        return [np.array(variable.numpy()) for variable in self.find()]

    def write(self, values: Sequence[Any]) -> None:
        # A checkpoint may lack a metric that the script has gained since.
        sync.restore(list(zip(self.find(), values, strict=self.kind in Kind.TRAINED)))


class Value(NamedTuple):
    """An entry of plain data and arrays."""

    kind: Kind
    read: Callable[[], Any]
    write: Callable[[Any], None]


def state_of(
    replica: Replica, callbacks: Callbacks | None = None, order: Order | None = None
) -> "State":
    """Lists the entries. They are found anew at each use, since a callback may change the model."""

    def weights() -> list[Variable]:
        return sync.without(replica.weights(), replica.statistics())

    def moments() -> list[Variable]:
        kept = replica.mode().per_host(replica.optimizer_state())
        return sync.without(kept, replica.accumulators())

    def optimizer() -> list[Variable]:
        return sync.without(replica.optimizer_state(), replica.accumulators() + moments())

    entries: dict[str, Variables | Value] = {
        # The layout comes first, since loading it creates the optimizers' variables.
        "layout": Value(
            Kind.PER_WORKER, replica.optimizer_layout, lambda one: replica.build_optimizers([one])
        ),
        "weights": Variables(Kind.REPLICATED, weights),
        "statistics": Variables(Kind.AVERAGED, replica.statistics),
        "optimizer": Variables(Kind.REPLICATED, optimizer),
        "accumulators": Variables(Kind.AVERAGED, replica.accumulators),
        "moments": Variables(Kind.PER_HOST, moments),
        "outer state": Value(
            Kind.REPLICATED,
            lambda: replica.mode().outer_state(),
            lambda arrays: replica.mode().load_outer_state(arrays),
        ),
        "metrics": Variables(Kind.PER_WORKER, replica.metric_state),
        "seeds": Value(
            Kind.PER_WORKER,
            lambda: [seed.numpy().tolist() for seed in replica.seeds()],
            functools.partial(_write_seeds, replica),
        ),
    }
    if callbacks:
        entries |= {
            "callbacks": Value(Kind.PER_WORKER, callbacks.states, callbacks.set_states),
            "best weights": Value(
                Kind.PER_WORKER, callbacks.best_weights, callbacks.set_best_weights
            ),
        }
    if order:
        entries["order"] = Value(Kind.PER_WORKER, order.order, order.take)
    return State(replica, entries)


class State:
    """Some or all entries of one replica."""

    def __init__(self, replica: Replica, entries: Mapping[str, Variables | Value]) -> None:
        self.replica, self._entries = replica, entries

    def only(self, *wanted: str | Kind) -> "State":
        """Returns the entries that have one of these names or kinds."""
        kinds = [each for each in wanted if isinstance(each, Kind)]
        chosen = {
            name: entry
            for name, entry in self._entries.items()
            if name in wanted or any(entry.kind in kind for kind in kinds)
        }
        return State(self.replica, chosen)

    def variables(self) -> list[Variable]:
        held = (entry for entry in self._entries.values() if isinstance(entry, Variables))
        return [variable for entry in held for variable in entry.find()]

    def checksum(self) -> str:
        return encoding.digest((sync.checksum(self.variables()), self._digests()))

    def save(self) -> Saved:
        return {name: entry.read() for name, entry in self._entries.items()}

    def load(self, saved: Saved) -> None:
        """Sets the entries that `saved` has."""
        for name, entry in self._entries.items():
            if name in saved:
                entry.write(saved[name])

    def sync_from(self, source: int, assign: bool = True) -> dict[int, list[Variable]]:
        """Sends the source's value of whatever differs between the workers. All of them call it.

        Args:
            assign: Whether this worker takes what is sent.

        Returns:
            For each worker whose variables differed, those variables.
        """
        layout = self.replica.optimizer_layout() if "optimizer" in self._entries else []
        reports = objects.survey("the comparison of state", (layout, own := self._digests()))
        self.replica.build_optimizers(reports[rank][0] for rank in [source, *reports])
        wanted, values = reports[source][1], {}
        if stale := [n for n in wanted if any(t[n] != wanted[n] for _, t in reports.values())]:
            sent = self.only(*stale).save() if session.rank() == source else None
            values = objects.broadcast_object(sent, source)
        differing = sync.spread(self.variables(), source, assign)
        # Nothing is set before all has arrived, so a lost source cannot leave two states mixed.
        self.load({name: v for name, v in values.items() if assign and own[name] != wanted[name]})
        return differing

    def _digests(self) -> dict[str, str]:
        values = ((name, e) for name, e in self._entries.items() if isinstance(e, Value))
        return {name: encoding.digest(entry.read()) for name, entry in values}


def spread_shards(replica: Replica) -> None:
    """Gives each present worker its part of any sharded state. All of them call it."""
    found = [each for each in replica.sharded().values() if each.is_divided]
    before, lost = [each.division for each in found], None
    try:
        for shards in found:
            try:
                moving.spread(shards)
            except moving.StateLostError as error:
                lost = error
    finally:
        if before != [each.division for each in found]:
            replica.retrace()
    if lost:
        raise lost


def _write_seeds(replica: Replica, saved: Sequence[Sequence[int]]) -> None:
    """Generators that a model has gained or lost shift the rest, which only alters their draws."""
    for seed, values in zip(replica.seeds(), saved, strict=False):
        if len(own := seed.numpy()) == len(values):
            seed.assign(np.array(values).astype(own.dtype))
