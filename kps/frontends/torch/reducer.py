"""Averages gradients during the backward pass, so that they hold the mean when it returns.

A bucket starts once all of its gradients are there. Averaging a second time changes nothing, so
gradients may add up over any number of passes, and a bucket that gets more is just sent again.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch

from kps.collectives.gradients import Bucket, Options
from kps.collectives.identity import ByIdentity
from kps.collectives.request import Tensor
from kps.errors import ConfigError
from kps.frontends.torch import internals
from kps.frontends.torch.census import Census
from kps.frontends.torch.flight import Flight, average_at_once, planned
from kps.frontends.torch.variables import Variable
from kps.ops.torch.gpu_check import check
from kps.runtime import session

_UNSEEN = (
    "The model has used {} where Python cannot see it, as TorchScript does, before "
    'overlap="forward" had updated it.'
    "\n  Leave that argument out."
)
_weights: ByIdentity["weakref.ref[Weight]"] = ByIdentity()


class Weight(Variable):
    """A parameter, and the one reducer that looks after it: that which asked last."""

    def __init__(self, parameter: Tensor, name: str, reducer: "Reducer") -> None:
        super().__init__(parameter, name)
        self.reducer, self.is_stale = reducer, False
        trains = parameter.requires_grad
        parameter.requires_grad_(True)  # One that is frozen now may be trained later.
        parameter.register_hook(lambda _: self.reducer.before_gradient(self))
        parameter.register_post_accumulate_grad_hook(lambda _: self.reducer.after_gradient(self))
        parameter.requires_grad_(trains)


class Reducer:
    """
    Attributes:
        options: None while gradients are to stay the worker's own.
        passes: How many backward passes make one exchange.
        leaves: Whether a pass may return while buckets are in flight.
        rounds: How many exchanges of all buckets it has made.
        number: Its place among the job's optimizers.
        before_pass: Called before a pass may exchange anything.
    """

    def __init__(self, options: Options | None) -> None:
        self.options, self.passes, self.leaves, self.rounds = options, 1, False, 0
        self.number = next(session.current().optimizer_numbers)
        self.before_pass: Callable[[], object] = lambda: None
        self._weights: list[Weight] = []
        self._flights: dict[int, Flight] = {}
        self._key: object = None
        self._end: weakref.ref[object] | None = None  # Alive during a pass.
        self._passes_made = 0
        self._is_paused = self._sends = self._has_gradients = False
        self._census: Census | None = None

    def adopt(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        for name, parameter in parameters:
            if not parameter.is_floating_point() and not parameter.is_complex():
                continue
            if torch.nn.parameter.is_lazy(parameter):
                raise ConfigError(f"{name} has no shape yet. Call the model on a batch first.")
            if known := _weights.get(parameter):
                weight = known()
                assert weight  # Its parameter's hooks keep it.
                weight.reducer.land()
                weight.reducer = self
            else:
                _weights.setdefault(parameter, weakref.ref(weight := Weight(parameter, name, self)))
            self._weights += [] if weight in self._weights else [weight]

    def weights(self) -> list[Weight]:
        with internals.as_plain_tensors():
            return [w for w in self._weights if w.reducer is self and w.value.requires_grad]

    def in_flight(self) -> list[Flight]:
        return [flight for flight in self._flights.values() if not flight.has_landed]

    @property
    def is_behind(self) -> bool:
        """Whether some pass has not been sent."""
        return bool(self._passes_made)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def before_gradient(self, weight: Weight) -> None:
        if not self._is_active():
            self._sends = False
            return
        if not (self._end and self._end()):
            self._begin_pass()
        if weight.is_stale:
            raise session.current().fail(ConfigError(_UNSEEN.format(weight.name)))
        if self._sends and (flight := self._flights.pop(self._bucket_of.get(weight, -1), None)):
            flight.land()  # The engine is reading what torch is about to add to.

    def after_gradient(self, weight: Weight) -> None:
        self._has_gradients = True
        if not self._sends or weight not in self._bucket_of or session.current().replay:
            return
        self._awaited[self._bucket_of[weight]].discard(weight)
        # In one order, since the workers' graphs may differ.
        while self._next < len(self._plan) and not self._awaited[self._next]:
            self._start(self._next)
            self._next += 1

    def exchange_now(self) -> None:
        """For gradients that no pass has sent."""
        if self._is_active():
            self._prepare()
            self._finish(in_pass=False)

    def land(self) -> None:
        for flight in self.in_flight():
            flight.land()
        if self._census:
            self._census.close()

    def _is_active(self) -> bool:
        return bool(self.options) and session.has_peers()

    def _begin_pass(self) -> None:
        def end() -> None:
            # torch.autograd.grad makes a pass that leaves the parameters alone.
            sends, self._sends, self._end = self._sends, False, None
            self._passes_made += self._has_gradients
            if sends and self._has_gradients:
                self._finish(in_pass=True)

        unused = {id(p) for f in self.in_flight() if f.has_update for p in f.parameters}
        for weight in self._weights:
            weight.is_stale = id(weight.value) in unused
        self._prepare()
        self._sends = not self._is_paused and self._passes_made + 1 >= self.passes
        self._end, self._has_gradients = weakref.ref(end), False
        internals.after_backward(end)

    def _prepare(self) -> None:
        assert self.options
        self.before_pass()
        self.land()
        own, job = self.weights(), session.current()
        key = [job, self.options, *((w, w.value.dtype, w.value.shape) for w in own)]
        if key != self._key:
            # Each optimizer of a model has its own order, since one pass may serve several.
            name = self.options.name or (f"optimizer {self.number}" if self.number > 1 else "")
            self._options = dataclasses.replace(self.options, name=name, in_place=True)
            self._key, self._own = key, own
            self._plan: list[Bucket] = planned(own, self._options)
            self._bucket_of = {own[i]: k for k, b in enumerate(self._plan) for i in b.positions}
            job.unfinished.add(self)
            check.working_ways()  # Before any bucket, which a worker may start later than others.
        self._awaited = [{own[i] for i in bucket.positions} for bucket in self._plan]
        self._flights, self._next = {}, 0

    def _start(self, number: int) -> None:
        self._flights[number] = Flight(self._plan[number], self._own, self._options)

    def _finish(self, in_pass: bool) -> None:
        self._passes_made, self.rounds = 0, self.rounds + 1
        if not self._own:
            return
        self._census = Census([each.value for each in self._own], self._options.name, in_pass)
        if not self._plan:
            average_at_once(self._own, self._options)
        for number in range(len(self._plan)):
            if number not in self._flights:
                self._start(number)
        for flight in self.in_flight():
            flight.leave() if self.leaves and in_pass and flight.can_be_left() else flight.land()
        if not self.in_flight():
            self._census.close()
