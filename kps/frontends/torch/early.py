"""A Keras step on torch, whose gradients go through the same reducer as a plain loop's."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kps.collectives import objects
from kps.collectives.gradients import Averaged, Options
from kps.collectives.identity import ByIdentity
from kps.collectives.request import Tensor
from kps.errors import PeerLostError
from kps.frontends.torch import internals
from kps.frontends.torch.flight import Flight, gradient_of, put_gradient
from kps.frontends.torch.reducer import Group
from kps.frontends.torch.reports import Point
from kps.frontends.torch.weight import weight_of
from kps.runtime import session

# By a model's first trainable variable. A group's weights keep it alive.
_groups: ByIdentity[list["weakref.ref[Group]"]] = ByIdentity()


class EarlyStart:
    """A `Started` for one backward pass. The results overwrite the gradients.

    The variables belong to its group until `stack` is closed.
    """

    def __init__(
        self, variables: list[Any], options: Options, count: Tensor, stack: contextlib.ExitStack
    ) -> None:
        weights = [weight_of(variable.value) for variable in variables]
        owners = [weight.owner for weight in weights]
        self._group = group = _group_for(variables)
        for weight in weights:
            weight.owner = group
        group.options, group.count = options, count
        group.reducer.has_met = False

        @stack.callback
        def give_back() -> None:
            group.options = None
            for weight, owner in zip(weights, owners, strict=True):
                weight.forget()
                weight.owner = owner if owner and owner.watches else group

    def average(self, given: list[Tensor]) -> Averaged:
        means: dict[int, Tensor] = {}
        all_done = True
        with internals.as_plain_tensors():
            self._group.reducer.conclude()
        for positions, wait in self.start_all(given):
            own, done = wait()
            means |= zip(positions, own, strict=True)
            all_done = all_done and done
        return [means.get(i) for i in range(len(given))], all_done

    def start_all(self, given: list[Tensor]) -> list[tuple[list[int], Callable[[], Averaged]]]:
        group = self._group
        with internals.as_plain_tensors():
            if not group.reducer.has_met:  # No backward pass has come since this was made.
                for weight, gradient in zip(group.weights, given, strict=True):
                    put_gradient(weight.parameter, gradient)
                group.reducer.meet(Point.PASS)
            flights, group.flights = list(group.flights.values()), {}
            sent = [[gradient_of(w.parameter) for w in f.weights.values()] for f in flights]
        return [
            (list(flight.weights), functools.partial(_means, flight, own))
            for flight, own in zip(flights, sent, strict=True)
        ]


def _group_for(variables: list[Any]) -> Group:
    known = _groups.setdefault(variables[0], [])
    group = known[0]() if known else None
    parameters = [id(variable.value) for variable in variables]
    if not group or parameters != [id(weight.parameter) for weight in group.weights]:
        (group := Group(None, watches=False)).adopt(variables)
        known[:] = [weakref.ref(group)]
    return group


def _means(flight: Flight, gradients: list[Tensor]) -> Averaged:
    flight.land()
    return gradients, flight.is_done


def filled(given: Sequence[Tensor], variables: Sequence[Any], options: Options) -> list[Tensor]:
    """As `kps.frontends.tensorflow.missing.filled`."""
    own, job = "".join("-" if each is None else "d" for each in given), session.current()
    if "-" not in own or not job.generation:
        return list(given)
    try:
        title = "the search for missing gradients"
        answers = objects.poll(title, own, options.name, options.group).values()
    except PeerLostError:
        if not job.replay:
            raise
        return list(given)  # The exchange that follows finds the loss, and recovers from it.
    return [
        torch.zeros_like(variable.value)
        if gradient is None and any(theirs[i : i + 1] != "-" for theirs in answers)
        else gradient
        for i, (gradient, variable) in enumerate(zip(given, variables, strict=True))
    ]
