"""Everything private in torch that kps relies on. No other file names any of it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

DispatchMode: Any = TorchDispatchMode
# The `grad` attribute as torch defines it, whatever a subclass has put in its place.
GRAD: Any = torch._C.TensorBase.grad


def not_compiled(function: F) -> F:
    """Makes `torch.compile` end its graph at a call of `function`, and run it as Python."""
    reason = "kps exchanges tensors with other workers here, so fullgraph=True cannot cover it."
    return torch.compiler.disable(function, reason=reason)  # type: ignore[no-any-return]


def not_compiled_lazily(function: F) -> F:
    """As `not_compiled`, but torch's compiler, which takes a second, loads on the first call."""
    return torch._disable_dynamo(function)  # type: ignore[no-any-return]


def methods_not_compiled(kind: type[T]) -> type[T]:
    """For a class that torch's C++ calls, also from within compiled code."""
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method):
            setattr(kind, name, not_compiled_lazily(method))
    return kind


def is_tracing() -> bool:
    """Whether the compiler is at work. It looks into real tensors, and only on some workers."""
    return torch._guards.CompileContext.try_get() is not None


def outside_modes() -> Any:
    """A context in which tensors are real, even while the compiler is tracing."""
    return torch._C._DisableTorchDispatch()


def after_backward(action: Callable[[], None]) -> None:
    """From a hook, has `action` run just before the script's call of `backward` returns.

    A reentrant checkpoint makes a backward pass of its own, inside a node of the outer one. The end
    of that is not the end. A pass that fails lets go of `action`.
    """

    @not_compiled
    def at_end() -> None:
        if (outer := torch._C._current_autograd_node()) is None:
            return action()
        waiting = [action]  # The node may outlive the pass, and must not keep it then.
        outer.register_hook(lambda *_: after_backward(waiting.pop()) if waiting else None)

    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def as_plain_tensors() -> Any:
    """A context in which subclasses do not see the calls on their tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def is_view(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and bool(tensor._is_view())


def are_aliases(one: Any, other: Any) -> bool:
    return bool(torch._C._is_alias_of(one, other))


def version(tensor: Any) -> int:
    """A number that rises when `tensor` is changed in place, other than through its `data`."""
    return 0 if tensor.is_inference() else int(tensor._version)


def allow_foreach(kind: type) -> None:
    """Lets clipping use one kernel for many tensors of this subclass, as for plain ones."""
    _foreach_utils._foreach_supported_types.append(kind)


def gradient_hooks(parameter: Any) -> dict[int, Any]:
    """The hooks of `register_hook`, in the order in which they run. Torch reads this dict."""
    return parameter._backward_hooks  # type: ignore[no-any-return]


def register_first(parameter: Any, hook: Callable[[Any], None]) -> None:
    """As `register_post_accumulate_grad_hook`, but it runs before the hooks that are there."""
    own = parameter.register_post_accumulate_grad_hook(hook).id
    hooks = parameter._post_accumulate_grad_hooks
    for key in [key for key in hooks if key != own]:
        hooks[key] = hooks.pop(key)


def lasting_buffers(module: Any) -> list[str]:
    """The names of its own buffers that are in its `state_dict`. The others are caches."""
    names = (name for name, _ in module.named_buffers(recurse=False))
    return [name for name in names if name not in module._non_persistent_buffers_set]


def step_without_hooks(optimizer: Any) -> None:
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Has an optimizer's hooks run around `step`, which tells a scheduler that it has been made."""

    def marked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True
        return step(*args, **kwargs)

    return torch.optim.Optimizer.profile_hook_step(marked)  # type: ignore[no-any-return]


def is_in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def saved(node: Any, name: str) -> Any:
    """What a node of the graph has kept under that name, or None."""
    return getattr(node, f"_saved_{name}", None)


def shape_of(node: Any) -> list[int]:
    """That of the first tensor that a node of the graph has made."""
    return list(node._input_metadata[0].shape)


def around_entropies(handler: Callable[..., Any]) -> None:
    """Patches what `cross_entropy` and `nll_loss` call, however the script has imported those."""

    def wrapped(plain: Any) -> Any:
        return functools.wraps(plain)(lambda *args, **kwargs: handler(plain, *args, **kwargs))

    for name in ("cross_entropy_loss", "nll_loss_nd"):
        setattr(torch._C._nn, name, wrapped(getattr(torch._C._nn, name)))
        torch.jit._builtins._register_builtin(getattr(torch._C._nn, name), f"aten::{name}")


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def inner_schedulers(scheduler: Any) -> list[Any]:
    inner = getattr(scheduler, "_schedulers", ())
    return [*inner, *(each for own in inner for each in inner_schedulers(own))]


def has_comm_hook(ddp: Any) -> bool:
    return bool(ddp._comm_hooks)
