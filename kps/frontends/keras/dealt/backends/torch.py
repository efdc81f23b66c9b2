"""`Native` for torch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import torch

from kps.collectives.request import Tensor
from kps.dealing import chance
from kps.frontends import hooks
from kps.frontends.keras.backends.torch import generators
from kps.frontends.keras.dealt.backends.eager import assigner, copier  # noqa: F401
from kps.ops.torch import autodiff
from kps.runtime import encoding

concretely, concatenated = torch.no_grad, torch.cat


def converted(leaf: Any) -> Tensor:
    if not torch.is_tensor(leaf):
        leaf = leaf.toarray() if hasattr(leaf, "tocoo") else encoding.to_array(leaf)
        leaf = leaf if leaf.flags.writeable else leaf.copy()
    return keras.ops.convert_to_tensor(leaf)


def zeros(shape: tuple[int, ...], dtype: str) -> Tensor:
    return keras.ops.zeros(shape, dtype)


def apply(optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> None:
    with torch.no_grad():
        optimizer.apply(gradients, weights)


def spec_of(part: Any) -> Any:
    return part


@contextlib.contextmanager
def drawing_apart(salt: Tensor) -> Iterator[None]:
    before = [(generator, generator.get_state()) for generator in generators()]
    for generator, _ in before:
        generator.manual_seed(chance.derived(generator.initial_seed(), int(salt)))
    try:
        yield
    finally:
        for generator, state in before:
            generator.set_state(state)


@contextlib.contextmanager
def averaging_in_step(variables: list[Any], average: Any) -> Iterator[None]:
    """The mean of a gradient that is averaged already is that gradient, so passes may add up."""
    known = {id(variable.value): variable for variable in variables}
    plain_backward, plain_grad = torch.autograd.backward, torch.autograd.grad

    def backward(*args: Any, **kwargs: Any) -> None:
        reached: set[int] = set()
        leaves = [variable.value for variable in variables if variable.value.requires_grad]
        with contextlib.ExitStack() as stack:
            for leaf in leaves:
                hook = leaf.register_post_accumulate_grad_hook(lambda x: reached.add(id(x)))
                stack.callback(hook.remove)
            plain_backward(*args, **kwargs)
        if own := [leaf for leaf in leaves if id(leaf) in reached and leaf.grad is not None]:
            means = average([leaf.grad for leaf in own], [known[id(leaf)] for leaf in own])
            for leaf, mean in zip(own, means, strict=True):
                leaf.grad = mean

    def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        inputs = [inputs] if torch.is_tensor(inputs) else list(inputs)
        found = list(plain_grad(outputs, inputs, *args, **kwargs))
        own = [i for i, leaf in enumerate(inputs) if id(leaf) in known and found[i] is not None]
        if own:
            sources = [known[id(inputs[i])] for i in own]
            given = [found[i] for i in own]
            means = autodiff.with_gradient(lambda x: average(x, sources), list, given)
            for i, mean in zip(own, means, strict=True):
                found[i] = mean
        return tuple(found)

    with (
        hooks.set_for_a_while(torch.autograd, "backward", backward),
        hooks.set_for_a_while(torch.autograd, "grad", grad),
    ):
        yield


def averaging_in_call(*_: Any) -> Any:
    return contextlib.nullcontext()
