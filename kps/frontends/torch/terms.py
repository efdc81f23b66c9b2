"""Reads from a loss's graph what each of its terms is a mean over."""

import math
from collections.abc import Iterator
from typing import Any

from kps.collectives.request import Tensor
from kps.errors import ConfigError
from kps.frontends.torch.internals import saved, shape_of
from kps.runtime.own_step import OwnStep

MEAN, _SUM = 1, 2  # A loss function's reduction.
_LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias"}
_OF_WEIGHTS = {
    *_LINEAR,
    *("AccumulateGrad", "Sum", "Mean", "Norm", "LinalgVectorNorm", "Stack", "Cat", "Select"),
    *("Pow", "Abs", "Sqrt", "Exp", "Log", "Log1P", "Sigmoid", "Softplus", "Reciprocal"),
}
_IS_A_SUM = (
    "The loss is a sum over this worker's rows, but kps.Loop takes the mean of the workers' "
    "gradients.\n  Divide the sum by len() of this worker's inputs. If it is a mean all the same, "
    "say over how many with loop.weigh(count)."
)
_UNKNOWN = (
    "kps.Loop cannot tell what the loss is a mean over, since it comes from {}.\n  If it is a "
    "mean, as one from torch.compile may be, first call loop.weigh with this worker's number of "
    "rows or tokens. If it is a root or a ratio of sums, take each sum from "
    'kps.push_pull(own_sum, op="sum"), and call loop.weigh(1).'
)


def counts_of(loss: Any, seed: Any, step: OwnStep) -> list[float]:
    """Returns a count for each term. `seed` is the gradient that the backward pass begins with."""
    if seed is not None:
        raise ConfigError(_UNKNOWN.format("a backward pass with a given gradient"))
    return list(_counts(loss, step))


def _counts(loss: Tensor, step: OwnStep) -> Iterator[float]:
    """Goes down through what is linear in single numbers, to the reductions."""
    nodes: list[tuple[Any, tuple[float, ...]]] = [(loss.grad_fn, ())]
    while nodes:
        node, divisors = nodes.pop()
        if node is None or _is_of_weights(node):
            continue
        kind, reduction = _kind(node), saved(node, "reduction")
        inputs = [each for each in _inputs(node) if not _is_of_weights(each)]
        below = _kind(inputs[0]) if inputs else ""
        if kind == "Div" and inputs == [node.next_functions[0][0]]:
            is_count = node.next_functions[1:] in ((), ((None, 0),))
            own = (abs(float(saved(node, "other"))),) * is_count
            nodes.append((inputs[0], divisors + own))
        elif kind == "Mul" and len(inputs) == 1:
            factors = (saved(node, name) for name in ("self", "other") if len(_inputs(node)) == 1)
            is_rows = any(each is not None and each == step.rows for each in factors)
            step.divisors += [1.0] * is_rows  # A mean times its rows is a sum.
            nodes.append((inputs[0], divisors))
        elif kind in _LINEAR:
            nodes += [(each, divisors) for each in reversed(inputs)]
        elif kind in ("Mean", "Sum") and saved(node, "self_sym_sizes") == ():
            nodes.append((inputs[0], divisors))
        elif below == "Stack" and len(shape_of(inputs[0])) == 1:
            raise ConfigError(_UNKNOWN.format("a stack of numbers, which may be rows' or terms'"))
        elif kind == "Sum" or reduction == _SUM:
            if not divisors:
                raise ConfigError(_IS_A_SUM)
            step.divides_by_all_rows |= step.all_rows in divisors and step.all_rows != step.rows
            is_guarded = divisors[-1] <= 1 and _is_of_nothing(node, loss)
            step.divisors.append(0.0 if is_guarded else math.prod(divisors))
            yield step.divisors[-1]
        elif kind.startswith("NllLoss") and reduction == MEAN:
            yield float(saved(node, "total_weight"))
        elif kind != "Mean" and reduction != MEAN:
            raise ConfigError(_UNKNOWN.format(type(node).__name__))
        elif below in ("Index", "MaskedSelect"):
            yield float(
                saved(node, "self_sym_numel") if kind == "Mean" else saved(node, "self").numel()
            )
        else:  # The divisor may be a mask's mean.
            yield step.rows * math.prod(divisors)


def _is_of_nothing(total: Any, loss: Tensor) -> bool:
    """Whether a divisor such as `max(count, 1)` stands for a count of 0."""
    (below,) = _inputs(total)[:1]
    masks = (saved(below, name) for name in ("self", "other") if _kind(below) == "Mul")
    if (mask := next((each for each in masks if each is not None), None)) is not None:
        return not (mask.any() if hasattr(mask, "any") else mask and loss)
    return not loss or saved(total, "total_weight") == 0 or 0 in shape_of(below)


def _is_of_weights(root: Any) -> bool:
    """Whether it is the same on all workers, as a penalty on the weights is."""
    nodes = [root]
    while nodes:
        node = nodes.pop()
        is_product = _kind(node) in ("Mul", "Div") and math.prod(shape_of(node)) == 1
        if _kind(node) not in _OF_WEIGHTS and not is_product:
            return False
        nodes += _inputs(node)
    return True


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in getattr(node, "next_functions", ()) if each is not None]


def _kind(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]
