"""For a Keras step on torch: each bucket starts once the backward pass has made its gradients."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kps.collectives import gradients, objects
from kps.collectives.gradients import Averaged, Options, Packing
from kps.collectives.request import Tensor
from kps.errors import ConfigError, PeerLostError
from kps.ops.torch import backend
from kps.runtime import session

_TWICE = (
    "The backward pass has added to the gradient of {} after it was sent, as a reentrant "
    "checkpoint does.\n  Pass use_reentrant=False to torch.utils.checkpoint."
)


class EarlyStart:
    """A `Started` for one backward pass. The results overwrite the gradients."""

    def __init__(
        self, variables: list[Any], options: Options, count: Tensor, stack: contextlib.ExitStack
    ) -> None:
        self._variables, self._count = variables, count
        self._options = dataclasses.replace(options, in_place=True)
        self._plan = gradients.plan(backend, variables, options)
        self._gradients: list[Tensor] = [None] * len(variables)
        self._started: list[tuple[Packing, list[Any]]] = []
        for i, parameter in enumerate(variable.value for variable in variables):
            if parameter.requires_grad:
                hook = functools.partial(self._arrived, i)
                stack.callback(parameter.register_post_accumulate_grad_hook(hook).remove)

    def average(self, given: list[Tensor]) -> Averaged:
        means: dict[int, Tensor] = {}
        all_done = True
        for positions, wait in self.start_all(given):
            own, done = wait()
            means |= zip(positions, own, strict=True)
            all_done = all_done and done
        return [means[i] for i in range(len(given))], all_done

    def start_all(self, given: list[Tensor]) -> list[tuple[list[int], Callable[[], Averaged]]]:
        self._gradients = list(given)
        for bucket in self._plan[len(self._started) :]:
            own = [given[i] for i in bucket.positions]
            found = filled(own, [self._variables[i] for i in bucket.positions], self._options.name)
            for i, gradient in zip(bucket.positions, found, strict=True):
                self._gradients[i] = gradient
            self._start_next()
        return [
            (bucket.positions, functools.partial(_means, bucket.positions, *started))
            for bucket, started in zip(self._plan, self._started, strict=True)
        ]

    def _arrived(self, position: int, parameter: Tensor) -> None:
        if self._gradients[position] is not None:
            problem = _TWICE.format(self._variables[position].path)
            raise session.current().fail(ConfigError(problem))
        self._gradients[position] = parameter.grad
        # In one order, since the workers' graphs may differ.
        for bucket in self._plan[len(self._started) :]:
            if any(self._gradients[i] is None for i in bucket.positions):
                break
            self._start_next()

    def _start_next(self) -> None:
        only = [self._plan[len(self._started)]]
        arguments = self._gradients, self._variables, self._options, self._count
        packing = Packing(backend, *arguments, only)
        self._started.append((packing, backend.start(packing.requests)))


def _means(positions: list[int], packing: Packing, handles: list[Any]) -> Averaged:
    results = backend.wait(packing.requests, handles)
    unpacked = packing.unpack(results)
    return [unpacked[i] for i in positions], results.done


def filled(given: Sequence[Tensor], variables: Sequence[Any], name: str) -> list[Tensor]:
    """As `kps.frontends.tensorflow.missing.filled`."""
    own, job = "".join("-" if each is None else "d" for each in given), session.current()
    if "-" not in own or not job.generation:
        return list(given)
    try:
        answers = objects.poll("the search for missing gradients", own, name).values()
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
