"""Refuses a parameter's hook that would give another result on the mean than on each worker's part.

A hook from `register_hook` runs before the gradient leaves its worker. That is right for a mask or
a factor, and wrong for clipping.
"""

import functools
from typing import Any

import torch

from kps.collectives.request import Tensor
from kps.errors import ConfigError
from kps.runtime import session

_NOT_LINEAR = (
    "A hook on {} clips its gradient, or changes it in another way that is not linear. The hook "
    "sees only this worker's part, so the result would not be that of one process.\n  Change the "
    "gradient after backward instead, as torch.nn.utils.clip_grad_value_ does."
)
_FACTOR = -(2.0**30)


def install(hooks: dict[int, Any], own: int, name: str) -> None:
    """Has each hook but `own` checked when it first returns a gradient."""
    for key, hook in hooks.items():
        if key != own:
            hooks[key] = functools.partial(_checked, hooks, key, hook, name)


def _checked(hooks: dict[int, Any], key: int, hook: Any, name: str, gradient: Tensor) -> Tensor:
    given = gradient.detach().clone()
    result = hook(gradient)
    if result is None or result.is_sparse or not given.any() or not given.isfinite().all():
        return result
    if key in hooks:  # It may have removed itself.
        hooks[key] = hook
    factor = -2.0 if given.dtype == torch.float16 else _FACTOR
    if not torch.allclose(hook(given * factor) / factor, result, rtol=1e-2, atol=1e-7):
        raise session.current().fail(ConfigError(_NOT_LINEAR.format(name)))
    return result
