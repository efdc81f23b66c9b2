"""One bucket's gradients, from the start of their exchange until they hold the mean."""

from collections.abc import Callable, Sequence
from typing import Any

from kps.collectives import averaging, buckets
from kps.collectives.gradients import Bucket, Options, Packing, plan
from kps.collectives.request import Tensor
from kps.frontends.torch import pending
from kps.ops.torch import backend
from kps.runtime import session


def planned(variables: Sequence[Any], options: Options) -> list[Bucket]:
    """Each bucket costs Python's time in every step, and on one host there is no wire to hide."""
    if options.codec.is_low_rank:  # Then `average_at_once` takes their place.
        return []
    job = session.current()
    stays_on_one_host = job.local_size == job.size and not job.replay
    return plan(backend, variables, options, 4 if stays_on_one_host else buckets.MOST)


def average_at_once(weights: Sequence[Any], options: Options) -> None:
    parameters = [weight.value for weight in weights]
    with pending.as_between_steps():
        phases = averaging.phases(backend, [p.grad for p in parameters], weights, options, None)
        for parameter, mean in zip(parameters, averaging.run(backend, phases)[0], strict=True):
            if mean is not None:
                _store(parameter, parameter.grad, mean)


def _store(parameter: Tensor, own: Tensor, mean: Tensor) -> None:
    if own.is_sparse:
        parameter.grad = mean if mean.is_sparse else mean.to_sparse(own.sparse_dim())
    elif own.data_ptr() != mean.data_ptr():
        own.copy_(mean)


class Flight:
    """
    Attributes:
        parameters: Those of its bucket that have a gradient.
    """

    def __init__(self, bucket: Bucket, weights: Sequence[Any], options: Options) -> None:
        found = {i: weights[i].value for i in bucket.positions}
        self._gradients = {i: p.grad for i, p in found.items() if p.grad is not None}
        self.parameters = [found[i] for i in self._gradients]
        gradients = [None] * len(weights)
        for i, gradient in self._gradients.items():
            gradients[i] = gradient
        self._packing = Packing(backend, gradients, weights, options, None, [bucket])
        self._update: Callable[[list[Tensor]], None] | None = None
        self.has_landed = False
        # Where workers may be lost, the exchange must be one call that can be made again.
        self._handles = None if session.current().replay else backend.start(self._packing.requests)

    def can_be_left(self) -> bool:
        return all(map(pending.can_hold, [*self.parameters, *self._gradients.values()]))

    def leave(self) -> None:
        """It lands when one of its gradients is next used."""
        for gradient in self._gradients.values():
            pending.hold(gradient, self.land)

    def then(self, update: Callable[[list[Tensor]], None]) -> None:
        """It also lands when one of its parameters is next used, and `update` is made on them."""
        self._update = update
        for parameter in self.parameters:
            pending.hold(parameter, self.land)

    @property
    def has_update(self) -> bool:
        return bool(self._update) and not self.has_landed

    def land(self) -> None:
        if self.has_landed:
            return
        self.has_landed, requests = True, self._packing.requests
        for tensor in (*self.parameters, *self._gradients.values()):
            pending.release(tensor)
        with pending.as_between_steps():
            results = (
                backend.wait(requests, self._handles) if self._handles else backend.run(requests)
            )
            means = self._packing.unpack(results)
            for parameter, (i, own) in zip(self.parameters, self._gradients.items(), strict=True):
                _store(parameter, own, means[i])
            if self._update:
                self._apply(self._update)
        self._gradients, self._handles = {}, None
        del self._packing

    def _apply(self, update: Callable[[list[Tensor]], None]) -> None:
        since = [parameter.grad for parameter in self.parameters]  # The script may have cleared it.
        for parameter, mean in zip(self.parameters, self._gradients.values(), strict=True):
            parameter.grad = mean
        update(self.parameters)
        for parameter, gradient in zip(self.parameters, since, strict=True):
            parameter.grad = gradient
