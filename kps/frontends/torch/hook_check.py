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
    """Has each hook but `own` checked when it first changes a gradient."""
    for key, hook in hooks.items():
        if key != own and getattr(hook, "func", None) is not _checked:
            hooks[key] = functools.partial(_checked, hooks, key, hook, name)


def _checked(hooks: dict[int, Any], key: int, hook: Any, name: str, gradient: Tensor) -> Tensor:
    given = gradient.detach().clone()
    result = hook(gradient)
    changed = gradient if result is None else result  # A hook may work in place.
    if given.is_sparse or changed.is_sparse or changed.equal(given):
        return result
    if not given.isfinite().all():  # A mask may drop such values, but nothing else.
        is_dropped = changed.isfinite() & ~given.isfinite()
        is_linear = not (is_dropped.any() and _applied(hook, given.fill_(1))[is_dropped].any())
    else:
        is_linear = _is_linear(hook, given, changed)
        if key in hooks:  # It may have removed itself.
            hooks[key] = hook
    if not is_linear:
        raise session.current().fail(ConfigError(_NOT_LINEAR.format(name)))
    return result


def _is_linear(hook: Any, given: Tensor, result: Tensor) -> bool:
    factor = -2.0 if given.dtype == torch.float16 else _FACTOR
    other = -1.5 * given.roll(1)
    scaled = _applied(hook, given * factor) / factor
    added = _applied(hook, given + other) - (others := _applied(hook, other))
    slack = 0.05 * float((result.abs() + others.abs()).detach().max())
    scales = torch.allclose(scaled, result, 1e-2, 1e-7)
    return bool(scales and torch.allclose(added, result, 0, slack))


def _applied(hook: Any, gradient: Tensor) -> Tensor:
    result = hook(gradient := gradient.clone())
    return gradient if result is None else result
