"""One worker's side of local training, between its steps.

Each fragment has its own run of rounds. A worker sends its change when that is due, trains on, and
merges the result after whichever step it has come. Nobody waits until `settle`.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kps.collectives import buckets, objects
from kps.collectives.backend import Backend
from kps.collectives.gradients import Options
from kps.engine.arrays import Array
from kps.errors import ConfigError, MismatchError
from kps.local import host
from kps.local.fragment import Fragment, News
from kps.local.outer import Recipe
from kps.local.pace import Pace
from kps.replica import sync
from kps.replica.interface import Replica, Variable
from kps.runtime import encoding, session

OuterState = list[list[Array]]  # For each fragment.
_MOST_FRAGMENTS = 8
_POLL_SECONDS = 0.005
_ONE_HOST = (
    'mode="local" saves nothing here: all workers are on one host, and so make each step together. '
    "The outer optimizer still changes the result. To try it on one machine, set KPS_TRANSPORT=tcp."
)
_MIXED = (
    'Some of this model\'s optimizers have mode="local", but not all, or with other settings.\n  '
    "Wrap all with the same mode, sync_every, outer_optimizer and compression."
)


class Method(NamedTuple):
    every: int
    recipe: Recipe
    options: Options

    def __str__(self) -> str:
        return f'mode="local", sync_every={self.every}, with {self.recipe.description}'


@encoding.message
class Outset(NamedTuple):
    """What the workers compare before they start. `age` counts the outer state's changes."""

    age: int
    digest: bytes


@encoding.message
class _Standing(NamedTuple):
    is_running: bool
    rounds: list[int]


def check_methods(methods: Mapping[int, str]) -> None:
    if len(set(methods.values())) > 1:
        found = "".join(f"\n  rank {rank}: {method}" for rank, method in methods.items())
        raise session.current().fail(MismatchError(f"The workers train in different ways.{found}"))


def rounds_of(replica: Replica) -> "Rounds | None":
    strategies = replica.strategies() if session.has_peers() else ()
    if not any(each.method for each in strategies):
        return None
    if (
        len({each.method and (str(each.method), each.method.options.codec) for each in strategies})
        > 1
    ):
        raise session.current().fail(ConfigError(_MIXED))
    return strategies[0].rounds(replica.trainable_weights())  # type: ignore[no-any-return]


class Rounds:
    """
    Attributes:
        is_running: Whether this worker's weights may differ from the shared ones.
        late_steps: Those that it has made with a round due, and the last one still in flight.
    """

    def __init__(self, backend: Backend, variables: Sequence[Variable], method: Method) -> None:
        self.variables, self.method, self._name = list(variables), method, method.options.name
        groups = buckets.buckets(backend, variables, lambda _: None, _MOST_FRAGMENTS)
        self._fragments = [
            Fragment(
                backend,
                [variables[i] for i in positions],
                dataclasses.replace(method.options, name=f"{self._name} part {number}".strip()),
                method.recipe,
            )
            for number, (_, positions) in enumerate(groups, 1)
        ]
        self._paces = [Pace(method.every) for _ in groups]
        self._hidden: sync.Snapshot = []
        self.is_running = False
        self._age = self.late_steps = 0

    def outer_state(self) -> OuterState:
        return [fragment.outer.state() for fragment in self._fragments]

    def load_outer_state(self, state: OuterState) -> None:
        """On any one worker. The others get it when they next start."""
        shapes = [
            [[array.shape for array in own] for own in s] for s in (state, self.outer_state())
        ]
        if shapes[0] != shapes[1]:
            raise ValueError("it was trained with another outer optimizer")
        for fragment, arrays in zip(self._fragments, state, strict=True):
            fragment.outer.set_state(arrays)
        self._age += 1

    def outset(self) -> Outset:
        digest = hashlib.sha256()
        for array in (array for own in self.outer_state() for array in own):
            digest.update(array.tobytes())
        return Outset(self._age, digest.digest())

    def start(self, outsets: Mapping[int, Outset]) -> None:
        """On all workers, when they hold the same weights."""
        job = session.current()
        host.link(self._name)
        if job.rank == 0 and job.host_counts()[0] == 1 and job.size > 1:
            session.warn_once(_ONE_HOST)
        source = max(outsets, key=lambda rank: (outsets[rank].age, -rank))
        if len({each.digest for each in outsets.values()}) > 1:
            state = objects.broadcast_object(self.outer_state(), source, name=self._name)
            self.load_outer_state(state)
        for fragment in self._fragments:
            fragment.restart()
        self._restart_paces()
        self._age, self._hidden, self.is_running = outsets[source].age + 1, [], True

    def count_steps(self, steps: int) -> None:
        for fragment in self._fragments:
            fragment.steps += steps

    def advance(self) -> bool:
        """Between two steps. Returns whether some worker wants training to end."""
        session.current().check()
        self._show_own()
        pairs, stops = list(zip(self._fragments, self._paces, strict=True)), False
        own = [[p.is_due(f.steps), f.is_in_flight and not f.has_arrived()] for f, p in pairs]
        flags = host.any_of(np.array(own, "int32").reshape(-1, 2))
        self.late_steps += bool(flags.all(axis=1).any())
        for (fragment, pace), (is_due, is_awaited) in zip(pairs, flags, strict=True):
            if fragment.is_in_flight and not is_awaited:
                pace.arrive(news := fragment.merge())
                stops |= bool(news.stops)
            elif is_due and not fragment.is_in_flight:
                fragment.send(pace.send(fragment.steps))
        return stops

    def settle(self, stops: bool = False) -> None:
        """Takes part in rounds until no worker trains. All then hold the shared model."""
        session.current().check()
        self._show_own()
        unsettled = list(self._fragments)
        with host.absent():
            while unsettled:
                for fragment in (each for each in unsettled if not each.is_in_flight):
                    fragment.send(News(False, stops, fragment.steps))
                for fragment in list(unsettled):
                    if fragment.has_arrived(_POLL_SECONDS) and not fragment.merge().trains:
                        unsettled.remove(fragment)

    def show_shared(self) -> None:
        """Puts the shared model in place of this worker's, until it next trains."""
        if self.is_running and not self._hidden:
            self._hidden = sync.snapshot(self.variables)
            for fragment in self._fragments:
                fragment.show_shared()

    def regroup(self, leader: int, private: Sequence[Variable], updates: int) -> bool:
        """On all workers, after a change of membership. Each keeps the steps that it has made.

        Args:
            leader: Who has got furthest in `fit`, and so knows whether training is under way.
            private: The optimizers' state, which a host's workers have in common.

        Returns:
            Whether training is under way.
        """
        own = _Standing(self.is_running, [fragment.rounds for fragment in self._fragments])
        reports = objects.survey("the comparison of rounds", own)
        if not reports[leader].is_running:
            self.is_running = False
            return False
        self._show_own()
        host.link("")
        rounds = {
            r: each.rounds if each.is_running else [-1] * len(own.rounds)
            for r, each in reports.items()
        }
        for i, fragment in enumerate(self._fragments):
            source = max(rounds, key=lambda rank: (rounds[rank][i], -rank))
            latest = rounds[source][i]
            if any(each[i] != latest for each in rounds.values()):
                parcel = fragment.shared, fragment.outer.state()
                values, state = objects.broadcast_object(parcel, source)
                if not own.is_running or fragment.rounds < latest:
                    fragment.outer.set_state(state)
                    (fragment.move_on if own.is_running else fragment.join)(latest, values)
            fragment.take_back()
        self.is_running, steps = True, [fragment.steps for fragment in self._fragments]
        steps = host.align([*self.variables, *private], updates if own.is_running else -1, steps)
        for fragment, count in zip(self._fragments, steps, strict=True):
            fragment.steps = count
        self._restart_paces()
        return True

    def _restart_paces(self) -> None:
        """The fragments take turns, so that the link is evenly used."""
        for number, pace in enumerate(self._paces, 1):
            pace.restart(-(-self.method.every * number // len(self._paces)))

    def _show_own(self) -> None:
        hidden, self._hidden = self._hidden, []
        sync.restore(hidden)
