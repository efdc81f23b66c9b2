"""A part of the model: the shared values of its variables, and one round of their exchange."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kps.collectives import averaging, buckets
from kps.collectives.backend import Backend, for_arrays
from kps.collectives.gradients import Options, Phases
from kps.collectives.request import Request
from kps.collectives.tensors import label_of
from kps.engine.arrays import Array
from kps.engine.library import Op
from kps.local.outer import Recipe
from kps.replica.interface import Variable
from kps.runtime import encoding

_NEXT_TO_NOTHING = 1e-9  # The count of a worker that has made no step. All may have none.


class News(NamedTuple):
    """What travels beside the changes. A round gives the greatest of each over all workers.

    Attributes:
        trains: Whether it has steps left to make.
        stops: Whether it wants training to end.
        steps: How many it has made since its last round.
        haste: How soon it expects to have its next round due: minus the seconds from the arrival of
            the last one, which is a moment that all workers share.
        rate: Its steps in a second.
    """

    trains: float
    stops: float
    steps: float
    haste: float = -np.inf
    rate: float = 0


class _Shared:
    """One variable's value in the shared model, and what compressors know it by."""

    def __init__(self, name: str, value: Array) -> None:
        self.name, self.shape, self.dtype, self.value = name, value.shape, value.dtype, value

    def assign(self, value: Array) -> None:
        self.value = np.asarray(value, self.dtype)


class _Flight:
    """Nothing runs it but the engine, and calls of `has_arrived`."""

    def __init__(
        self, phases: Phases, news: News, carried: list[int], sent: list[Array], name: str
    ) -> None:
        self.own, self.sent, self._phases = news, sent, phases
        self._requests = [
            Request(Op.MAX, [np.array([*news, *carried], "float32")], "the news of a round", name),
            *next(phases),
        ]
        self._handles = for_arrays().start(self._requests)
        self.news: News | None = None
        self.carried: list[int] = []
        self.means: list[Array] | None = None

    def has_arrived(self, seconds: float) -> bool:
        while self._handles and all(handle.is_over(seconds) for handle in self._handles):
            handles, self._handles = self._handles, []
            results = for_arrays().wait(self._requests, handles)
            if not self.news:
                news, carried = np.split(results.tensors.pop(0)[0], [len(News._fields)])
                self.news, self.carried = News(*news.tolist()), list(map(int, carried))
            try:
                self._requests = self._phases.send(results)
            except StopIteration as end:
                self.means = end.value[0]
            else:
                self._handles = for_arrays().start(self._requests)
        return self.means is not None


class Fragment:
    """
    Attributes:
        rounds: How many it has merged since `restart`.
        steps: This worker's, since it last sent its change.
        carried: As `Mode.carried`.
    """

    def __init__(
        self, backend: Backend, variables: Sequence[Variable], options: Options, recipe: Recipe
    ) -> None:
        self._backend, self.variables = backend, variables
        self._options = dataclasses.replace(options, op=Op.MEAN, scale=1.0)
        self._shared = list(map(_Shared, map(label_of, variables), self._own_values()))
        self.outer = recipe.make(self.shared)
        self.rounds = self.steps = 0
        self.carried: list[int] = []
        self._flight: _Flight | None = None

    @property
    def shared(self) -> list[Array]:
        return [each.value for each in self._shared]

    @property
    def is_in_flight(self) -> bool:
        return self._flight is not None

    def restart(self) -> None:
        """From weights that are the same on all workers."""
        self._set_shared(self._own_values())
        self.rounds, self.steps, self.carried, self._flight = 0, 0, [], None

    def send(self, news: News, carried: list[int]) -> None:
        own, count = self._own_values(), max(self.steps, _NEXT_TO_NOTHING)
        changes = [np.asarray(old - new) for old, new in zip(self.shared, own, strict=True)]
        phases = averaging.phases(for_arrays(), changes, self._shared, self._options, count)
        self._flight, self.steps = _Flight(phases, news, carried, own, self._options.name), 0

    def has_arrived(self, seconds: float = 0) -> bool:
        return bool(self._flight and self._flight.has_arrived(seconds))

    def merge(self) -> News:
        """Once it has arrived."""
        flight = self._flight
        assert flight and flight.news and flight.means is not None
        if flight.news.steps:
            values = self.outer.step(self.shared, flight.means)
        else:  # Momentum is not to move it, but a compressor may have caught up on something.
            values = [old - mean for old, mean in zip(self.shared, flight.means, strict=True)]
        self.move_on(self.rounds + 1, values)
        self.carried = flight.carried
        return flight.news

    def move_on(self, rounds: int, values: Sequence[Array]) -> None:
        """To the result of the round in flight. The steps made since it was sent stay on top."""
        assert self._flight
        self._set_shared(values)
        rows = zip(self.shared, self._own_values(), self._flight.sent, strict=True)
        self._set_own([shared + (own - sent) for shared, own, sent in rows])
        self.rounds, self._flight = rounds, None

    def take_back(self) -> None:
        """A round that no worker has completed."""
        if self._flight:
            self.steps, self._flight = self.steps + int(self._flight.own.steps), None

    def join(self, rounds: int, values: Sequence[Array]) -> None:
        self._set_shared(values)
        self.show_shared()
        self.rounds, self.steps, self._flight = rounds, 0, None

    def show_shared(self) -> None:
        self._set_own([value.copy() for value in self.shared])

    def _own_values(self) -> list[Array]:
        backend = self._backend
        dtypes = (buckets.travelling_dtype(backend, variable) for variable in self.variables)
        wide = (dtype if dtype == "float64" else "float32" for dtype in dtypes)
        return [np.array(encoding.to_array(x)) for x in map(backend.cast, self.variables, wide)]

    def _set_own(self, values: Sequence[Array]) -> None:
        for variable, value in zip(self.variables, map(np.asarray, values), strict=True):
            variable.assign(self._backend.cast(value, self._backend.spec(variable).dtype))

    def _set_shared(self, values: Sequence[Array]) -> None:
        for shared, value in zip(self._shared, values, strict=True):
            shared.assign(value)
