"""Stops training that could only go wrong."""

from collections.abc import Callable, Sequence
from typing import Any

from kps.collectives.backend import Backend
from kps.collectives.gradients import Options
from kps.collectives.request import Request, Tensor
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.runtime import session

_SAMPLED_VARIABLES = 8
_SAMPLED_VALUES = 16


def require_worker() -> None:
    if session.role() == "evaluator":
        raise ConfigError(
            "This task is an evaluator, which takes no part in training. Check "
            '`kps.role() == "evaluator"` and have it evaluate saved checkpoints instead.'
        )


def comparison(
    backend: Backend,
    variables: Sequence[Any],
    sample: Callable[[list[Any], list[int]], Tensor],
    options: Options,
    fix: str,
) -> Request:
    """It fails the job if the workers have started from different weights.

    Args:
        sample: Joins every so many values of some variables into one float32 vector.
    """
    # Kernels start at random, while biases and scales start alike under any seed.
    kernels = [variable for variable in variables if len(variable.shape) > 1] or list(variables)
    chosen = kernels[:: -(-len(kernels) // _SAMPLED_VARIABLES)]
    strides = [max(1, (backend.spec(each).size or 0) // _SAMPLED_VALUES) for each in chosen]
    values = sample(chosen, strides)
    title = "the comparison of weights"
    return Request(Op.ALIKE, [values], title, options.name, labels=[fix], group=options.group)
