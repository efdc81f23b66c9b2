"""One bucket's gradients, from the start of their exchange until they hold the mean."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from kps.collectives import averaging
from kps.collectives.gradients import Bucket, Options, Packing, scaled
from kps.collectives.request import Request, Results, Tensor
from kps.collectives.tensors import label_of
from kps.engine.library import Op
from kps.frontends.torch import internals, loss_scale, pending, watching
from kps.frontends.torch.reports import Own
from kps.ops.torch import backend

if TYPE_CHECKING:
    from kps.frontends.torch.weight import Weight

gradient_of, put_gradient = internals.GRAD.__get__, internals.GRAD.__set__


class Flight:
    """Starts when it is made, under `internals.as_plain_tensors`.

    Args:
        weights: Those of the bucket whose gradients travel, by their position in `variables`.
        count: As in `Request`.

    Attributes:
        is_done: After it has landed, False if another worker's stop has cancelled it.
    """

    def __init__(
        self,
        bucket: Bucket,
        weights: Mapping[int, "Weight"],
        variables: Sequence[Any],
        options: Options,
        count: Tensor,
    ) -> None:
        self.weights, self.is_done = dict(weights), True
        self._gradients = {i: gradient_of(weight.parameter) for i, weight in weights.items()}
        self._sparse = [i for i, gradient in self._gradients.items() if gradient.is_sparse]
        self._update: Callable[[list[Tensor]], None] | None = None
        self._watched: list[Tensor] = []
        dense: list[Tensor] = [None] * len(variables)
        for i, weight in weights.items():
            weight.flight = self
            weight.undo_sum()
            if not (gradient := self._gradients[i]).is_sparse:
                # The engine works in place, and what a script assigns may share its memory.
                dense[i] = gradient.clone() if weight.own >= Own.ASSIGNMENT else gradient
        self._scale = options.scale
        if options.codec.has_feedback and (factor := loss_scale.current()) != 1:
            dense = scaled(backend, dense, 1 / factor)
            options = dataclasses.replace(options, scale=options.scale * factor)
        rows = [_rows(self._gradients[i], variables[i], options, count, i) for i in self._sparse]
        if options.codec.is_low_rank:  # Its second exchange needs the result of its first.
            with pending.as_between_steps():
                phases = averaging.phases(backend, dense, variables, options, count)
                means = averaging.run(backend, phases)[0]
            self._requests = rows
            self._unpack: Callable[[Results], list[Tensor]] = lambda _: means
        else:
            packing = Packing(backend, dense, variables, options, count, [bucket])
            self._requests, self._unpack = [*packing.requests, *rows], packing.unpack
        self._handles: list[Any] | None = backend.start(self._requests)

    @property
    def has_landed(self) -> bool:
        return self._handles is None

    @property
    def has_update(self) -> bool:
        return bool(self._update) and not self.has_landed

    def can_be_left(self) -> bool:
        return all(pending.can_hold(weight.parameter) for weight in self.weights.values())

    def then(self, update: Callable[[list[Tensor]], None]) -> None:
        """Has it land when one of its parameters is next used, and `update` be made on them."""
        self._update = update
        for weight in self.weights.values():
            pending.hold(weight.parameter, self.land)

    def watch(self, tensor: Tensor) -> None:
        """Takes on a gradient that its parameter has dropped, since the script may have kept it."""
        if not self.has_landed:
            self._watched.append(tensor)
            watching.watch(tensor, self)

    def before_use(self, use: watching.Use) -> None:
        self.land()

    def after_use(self, use: watching.Use) -> None:
        pass

    def land(self) -> None:
        """Waits for the means, and puts them into the tensors that were sent."""
        handles, self._handles = self._handles, None
        if handles is None:
            return
        with internals.as_plain_tensors(), pending.as_between_steps():
            for weight in self.weights.values():
                weight.flight = None
                if self._update:
                    pending.release(weight.parameter)
            while self._watched:
                watching.release(self._watched.pop())
            results = backend.wait(self._requests, handles)
            dense = len(results.tensors) - len(self._sparse)
            self.is_done = results.done
            means = self._unpack(results._replace(tensors=results.tensors[:dense]))
            for i, found in zip(self._sparse, results.tensors[dense:], strict=True):
                means[i] = scaled(backend, [_sparse(self._gradients[i], *found)], self._scale)[0]
            for i, own in self._gradients.items():
                _overwrite(own, means[i])
            if self._update:
                self._apply(self._update)
            for i, weight in self.weights.items():
                weight.landed(self._gradients[i])
        self._update = None
        del self._gradients, self._requests, self._unpack

    def _apply(self, update: Callable[[list[Tensor]], None]) -> None:
        parameters = [weight.parameter for weight in self.weights.values()]
        since = list(map(gradient_of, parameters))  # The script may have cleared them.
        for parameter, mean in zip(parameters, self._gradients.values(), strict=True):
            put_gradient(parameter, mean)
        update(parameters)
        for parameter, gradient in zip(parameters, since, strict=True):
            put_gradient(parameter, gradient)


def _overwrite(own: Tensor, mean: Tensor) -> None:
    if own.is_sparse or 0 in own.stride():  # The latter is one value, expanded.
        own.data = mean
    elif own.data_ptr() != mean.data_ptr():
        own.copy_(mean)


def _rows(gradient: Tensor, variable: Any, options: Options, count: Tensor, i: int) -> Request:
    """Appends a 1 to each row, which tells a used row of zeros from an unused one.

    SparseAdam moves the first and not the second. The engine may drop rows of zeros, or add them.
    """
    merged, dimensions = gradient.detach().coalesce(), gradient.sparse_dim()
    indices = merged.indices()[0]
    for length, more in zip(gradient.shape[1:dimensions], merged.indices()[1:], strict=True):
        indices = indices * length + more
    values = merged.values().reshape(len(indices), math.prod(gradient.shape[dimensions:]))
    tensors = [indices, torch.cat([values, values.new_ones(len(indices), 1)], 1)]
    request = Request(Op.ROWS, tensors, "sparse gradients", options.name, priority=i, count=count)
    rows = math.prod(gradient.shape[:dimensions])
    return dataclasses.replace(
        request, argument=rows, labels=["", label_of(variable)], group=options.group
    )


def _sparse(like: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    used, dimensions = rows[:, -1] != 0, like.sparse_dim()
    where = torch.stack(torch.unravel_index(indices[used], like.shape[:dimensions]))
    values = rows[used, :-1].reshape(where.shape[1], *like.shape[dimensions:])
    return torch.sparse_coo_tensor(where, values, like.shape, check_invariants=False)
