"""Reads from a loss's graph what each of its terms is a mean over."""

from collections.abc import Iterator
from typing import Any

from kps.collectives.request import Tensor
from kps.errors import ConfigError
from kps.frontends.torch.internals import saved
from kps.runtime.own_step import OwnStep

_MEAN, _SUM = 1, 2  # A loss function's reduction.
_LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze"}
_OF_WEIGHTS = _LINEAR | {
    "Pow",
    "Abs",
    "Sum",
    "Mean",
    "Norm",
    "LinalgVectorNorm",
    "Sqrt",
    "Stack",
    "Cat",
}
_IS_A_SUM = (
    "The loss is a sum over this worker's rows, but kps.Loop takes the mean of the workers' "
    "gradients.\n  Divide the sum by len() of this worker's inputs. If it is a mean all the same, "
    "say over how many with loop.weigh(count)."
)


def counts_of(loss: Tensor, step: OwnStep) -> list[float]:
    """Returns a count for each term. Those that the graph does not tell come last, as the rows."""
    found = list(_counts(loss.grad_fn, step)) if loss.numel() == 1 else [None]
    return [*(count for count in found if count is not None), *[float(step.rows)] * (None in found)]


def _counts(root: Any, step: OwnStep) -> Iterator[float | None]:
    nodes: list[tuple[Any, float | None]] = [(root, None)]
    while nodes:
        node, divisor = nodes.pop()
        kind, inputs = _kind(node), _inputs(node)
        is_scaled = kind in ("Mul", "Div") and len(inputs) == 1
        if kind == "Div" and is_scaled:
            is_scaled = node.next_functions[0][0] is not None
            divisor = float(saved(node, "other")) if is_scaled else None
        is_of_one = kind in ("Mean", "Sum") and saved(node, "self_sym_sizes") == ()
        if kind in _LINEAR or is_scaled or is_of_one:
            nodes += [(each, divisor) for each in reversed(inputs)]
        elif node is None or _is_of_weights(node):
            continue
        elif kind == "Sum" or saved(node, "reduction") == _SUM:
            if divisor is None:
                raise ConfigError(_IS_A_SUM)
            step.divides_by_all_rows |= divisor == step.all_rows != step.rows
            yield abs(divisor)
        elif kind.startswith("NllLoss") and saved(node, "reduction") == _MEAN:
            yield float(saved(node, "total_weight"))
        elif kind == "Mean" and inputs and _kind(inputs[0]) in ("Index", "MaskedSelect"):
            yield float(saved(node, "self_sym_numel"))
        elif saved(node, "reduction") == _MEAN and _kind(inputs[0]) in ("Index", "MaskedSelect"):
            yield float(saved(node, "self").numel())
        else:
            yield None


def _is_of_weights(root: Any) -> bool:
    """Whether it is a penalty on the weights, which is the same on all workers."""
    nodes = [root]
    while nodes:
        node = nodes.pop()
        if _kind(node) not in (*_OF_WEIGHTS, "AccumulateGrad"):
            return False
        nodes += _inputs(node)
    return True


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in getattr(node, "next_functions", ()) if each is not None]


def _kind(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]
