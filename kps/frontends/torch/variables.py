"""Gives every worker the root's parameters, buffers and optimizer state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kps.collectives import groups, objects, tensors
from kps.collectives.request import Tensor
from kps.errors import ConfigError
from kps.frontends.torch import layout
from kps.ops.torch import backend
from kps.runtime import encoding, session
from kps.runtime.groups import Group

_LOADED_APART = (
    "With shard_state, the root has only its own part of the optimizer's state, so a broadcast "
    "cannot give the others theirs.\n  Load the same file on every worker."
)


class Variable:
    """A tensor as the collectives and strategies know variables."""

    def __init__(self, value: Tensor, name: str) -> None:
        self.value, self.name = value, name

    @staticmethod
    def unnamed(position: int) -> str:
        return f"parameter {position}"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    def assign(self, value: Tensor) -> None:
        self.value.detach().copy_(value)


@encoding.message
class _Placeholder(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def broadcast_variables(
    given: Any, root: int, name: str | None, group: Group | None = None
) -> None:
    """`given` is an optimizer, a module, a state dict, or tensors with or without names."""
    if isinstance(given, torch.optim.Optimizer):
        return _broadcast_optimizer(given, root, name, group)
    if isinstance(given, torch.nn.Module):
        given = given.state_dict()
    if isinstance(given, Mapping) and "param_groups" in given:
        raise TypeError("That state dict is a copy of an optimizer's state. Pass the optimizer.")
    items = given.items() if isinstance(given, Mapping) else [given] if _is_tensor(given) else given
    named = [
        each if isinstance(each, tuple) else (f"tensor {i}", each) for i, each in enumerate(items)
    ]
    for label, value in named:
        if not _is_tensor(value):
            raise TypeError(f"broadcast_variables takes tensors, but {label} is a {type(value)}.")
    tensors.broadcast_variables(
        [Variable(v, label) for label, v in named], root, name=name, group=group
    )


def _broadcast_optimizer(
    optimizer: Any, root: int, name: str | None, group: Group | None = None
) -> None:
    """The others may have no state yet, as when only the root has loaded a checkpoint."""
    groups.checked(group).place_of(root)
    if session.current().alone:
        return
    if (
        shards := getattr(getattr(optimizer, "_kps", None), "shards", None)
    ) and not shards.is_apart:
        if objects.broadcast_object(shards.origin, root, name=name, group=group) != shards.origin:
            raise session.current().fail(ConfigError(_LOADED_APART))
        with shards.apart():
            return _broadcast_optimizer(optimizer, root, name, group)
    is_root = session.rank() == root
    leaves, rebuild = backend.flatten(optimizer.state_dict() if is_root else None)
    held = [leaf for leaf in leaves if _is_tensor(leaf)]
    outline = rebuild([_outlined(leaf) for leaf in leaves])
    outline = objects.broadcast_object(outline, root, name=name, group=group)

    def filled(node: Any) -> Any:
        if isinstance(node, _Placeholder):
            made.append(torch.empty(node.shape, dtype=getattr(torch, node.dtype), device="cpu"))
            return made[-1]
        if isinstance(node, dict):
            return {key: filled(node[key]) for key in sorted(node)}
        return type(node)(map(filled, node)) if isinstance(node, list | tuple) else node

    made: list[Tensor] = []
    state = None if is_root else filled(outline)
    variables = [Variable(each, "the optimizer's state") for each in (held if is_root else made)]
    tensors.broadcast_variables(variables, root, name=name, group=group)
    if not is_root:
        optimizer.load_state_dict(state)
        layout.lay_out_state(optimizer)


def _outlined(leaf: Any) -> Any:
    if not _is_tensor(leaf):
        return leaf
    return _Placeholder(backend.spec(leaf).dtype, tuple(leaf.shape))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)
