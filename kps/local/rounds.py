"""One worker's side of local training, between its steps.

Each fragment has its own run of rounds. A worker sends its change when that is due, trains on, and
merges the result after whichever step it has come. Nobody waits until `settle`.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kps.collectives import buckets, objects
from kps.collectives.backend import Backend
from kps.collectives.gradients import Options
from kps.local import host
from kps.local.fragment import Fragment, News
from kps.local.outer import Recipe
from kps.local.pace import Pace
from kps.replica import sync
from kps.replica.interface import Variable
from kps.replica.mode import Mode, OuterState
from kps.runtime import encoding, session

_MOST_FRAGMENTS = 8
_POLL_SECONDS = 0.005
_ONE_HOST = (
    'mode="local" saves nothing here: all workers are on one host, and so make each step together. '
    "The outer optimizer still changes the result. To try it on one machine, set KPS_TRANSPORT=tcp."
)


class Method(NamedTuple):
    every: int
    recipe: Recipe
    options: Options

    def __str__(self) -> str:
        return f'mode="local", sync_every={self.every}, with {self.recipe.description}'


@encoding.message
class _Standing(NamedTuple):
    is_running: bool
    rounds: list[int]


class Rounds(Mode):
    """Local mode. It keeps the shared model, and the outer optimizer that updates that."""

    in_step, has_own_pace = False, True

    def __init__(self, backend: Backend, variables: Sequence[Variable], method: Method) -> None:
        self.variables, self.method, self._name = list(variables), method, method.options.name
        self.description = str(method)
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
        self._counts: list[int] = []
        self._late_steps = 0  # Those made with a round due, and the last one still in flight.

    def per_host(self, optimizer_state: Sequence[Variable]) -> list[Variable]:
        return [variable for variable in optimizer_state if len(variable.shape)]

    def outer_state(self) -> OuterState:
        return [fragment.outer.state() for fragment in self._fragments]

    def load_outer_state(self, state: OuterState) -> None:
        if not state:  # It was saved in another mode.
            return
        shapes = [
            [[array.shape for array in own] for own in s] for s in (state, self.outer_state())
        ]
        if shapes[0] != shapes[1]:
            raise ValueError("it was trained with another outer optimizer")
        for fragment, arrays in zip(self._fragments, state, strict=True):
            fragment.outer.set_state(arrays)

    def start(self) -> None:
        job = session.current()
        if job.rank == 0 and job.host_counts()[0] == 1 and job.size > 1:
            session.warn_once(_ONE_HOST)
        for fragment in self._fragments:
            fragment.restart()
        self._restart_paces()
        self._hidden, self._counts, self.is_running = [], [], True

    def after_step(self) -> None:
        for fragment in self._fragments:
            fragment.steps += 1

    def carry(self, counts: Sequence[int]) -> None:
        self._counts = list(counts)

    def carried(self) -> list[int]:
        each = (fragment.carried for fragment in self._fragments)
        return [min(counts) for counts in zip(*each, strict=False)]

    def before_step(self) -> bool:
        """Merges the rounds that have arrived, and sends those that are due."""
        session.current().check()
        self._show_own()
        pairs, stops = list(zip(self._fragments, self._paces, strict=True)), False
        own = [[p.is_due(f.steps), f.is_in_flight and not f.has_arrived()] for f, p in pairs]
        flags = host.any_of(np.array(own, "int32").reshape(-1, 2))
        self._late_steps += bool(flags.all(axis=1).any())
        for (fragment, pace), (is_due, is_awaited) in zip(pairs, flags, strict=True):
            if fragment.is_in_flight and not is_awaited:
                pace.arrive(news := fragment.merge())
                stops |= bool(news.stops)
            elif is_due and not fragment.is_in_flight:
                fragment.send(pace.send(fragment.steps), self._counts)
        return stops

    def settle(self, stops: bool, per_host: Sequence[Variable], updates: int) -> None:
        """Takes part in rounds until no worker trains. All then hold the shared model."""
        session.current().check()
        self._show_own()
        unsettled = list(self._fragments)
        with host.absent():
            while unsettled:
                for fragment in (each for each in unsettled if not each.is_in_flight):
                    fragment.send(News(False, stops, fragment.steps), self._counts)
                for fragment in list(unsettled):
                    if fragment.has_arrived(_POLL_SECONDS) and not fragment.merge().trains:
                        unsettled.remove(fragment)
        if per_host:
            host.align(per_host, updates)

    def end_epoch(self) -> int:
        late, self._late_steps, self.is_running = self._late_steps, 0, False
        return late

    def show_shared(self) -> None:
        if self.is_running and not self._hidden:
            self._hidden = sync.snapshot(self.variables)
            for fragment in self._fragments:
                fragment.show_shared()

    def regroup(self, leader: int, optimizer_state: Sequence[Variable], updates: int) -> None:
        """Hands a round that some survivor has completed to the rest, and takes back any other."""
        own = _Standing(self.is_running, [fragment.rounds for fragment in self._fragments])
        reports = objects.survey("the comparison of rounds", own)
        if not reports[leader].is_running:
            self.is_running = False
            return
        self._show_own()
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
        common = [*self.variables, *optimizer_state]
        steps = host.align(common, updates if own.is_running else -1, steps)
        for fragment, count in zip(self._fragments, steps, strict=True):
            fragment.steps = count
        self._restart_paces()

    def _restart_paces(self) -> None:
        """Staggers the fragments' rounds, so that the link is evenly used."""
        for number, pace in enumerate(self._paces, 1):
            pace.restart(-(-self.method.every * number // len(self._paces)))

    def _show_own(self) -> None:
        hidden, self._hidden = self._hidden, []
        sync.restore(hidden)
