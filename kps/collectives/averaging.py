"""The mean of gradients, in as many exchanges as their compression takes."""

from collections.abc import Sequence
from typing import Any

from kps.collectives import low_rank
from kps.collectives.backend import Backend
from kps.collectives.gradients import Averaged, Options, Packing, Phases
from kps.collectives.request import Tensor


def phases(
    backend: Backend,
    gradients: Sequence[Tensor],
    variables: Sequence[Any],
    options: Options,
    count: Tensor,
) -> Phases:
    """`count` is as in `Request`."""
    if options.codec.is_low_rank:
        return (yield from low_rank.phases(backend, gradients, variables, options, count))
    packing = Packing(backend, gradients, variables, options, count)
    results = yield packing.requests
    return packing.unpack(results), results.done


def run(backend: Backend, steps: Phases) -> Averaged:
    requests = next(steps)
    while True:
        results = backend.run(requests)
        try:
            requests = steps.send(results)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
