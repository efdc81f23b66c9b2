"""`kps.collectives.backend.Autodiff` for torch."""

import dataclasses
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kps.collectives.request import Request, Tensor
from kps.engine.library import Op
from kps.ops.torch import exchange
from kps.runtime import session


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Any, backward: Any, *inputs: Tensor) -> Any:
        context.collective = backward
        return tuple(forward(list(inputs)))

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Any:
        job = session.current_if_any()
        if not (step := job and job.own_step):
            return None, None, *context.collective(list(upstream))
        factor = step.crossing_factor()
        came = context.collective([g * factor if g.is_floating_point() else g for g in upstream])
        return None, None, *(g if g is None else g / factor for g in came)


def with_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], inputs: Sequence[Tensor]
) -> list[Tensor]:
    if not any(each.requires_grad for each in inputs):
        return list(forward(list(inputs)))
    return list(_Collective.apply(forward, backward, *inputs))


def zeros_unless(condition: Tensor, tensor: Tensor) -> Tensor:
    return tensor if condition else torch.zeros_like(tensor)


def reduce_scatter(request: Request, like: Tensor) -> Tensor:
    def run(op: Op, own: Tensor) -> Tensor:
        return exchange.run([dataclasses.replace(request, op=op, tensors=[own])]).tensors[0][0]

    # By a mark, since workers that have ended their epoch are not among the parts.
    mark = secrets.randbits(63)
    marks, lengths = run(Op.GATHER, torch.tensor([[mark, len(like)]], device="cpu")).T.tolist()
    first = sum(lengths[: marks.index(mark)]) if mark in marks else 0
    return run(request.op, *request.tensors)[first : first + len(like)]


def rows_of(gradient: Tensor) -> tuple[Tensor, Tensor] | None:
    if gradient is None or not gradient.is_sparse or gradient.sparse_dim() != 1:
        return None
    merged = gradient.coalesce()
    return merged.indices()[0], merged.values()


def from_rows(indices: Tensor, rows: Tensor, variable: Any) -> Tensor:
    return torch.sparse_coo_tensor(indices[None], rows, variable.shape, check_invariants=False)
