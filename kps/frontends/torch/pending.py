"""Parameters whose update is still on its way, for `overlap="forward"`.

Each belongs to a subclass for that time, which torch tells of every use. So a layer waits for just
its own bucket, wherever and however the script reads it.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kps.collectives.request import Tensor
from kps.frontends.torch import internals
from kps.ops.torch import backend

# The properties that tell nothing of the values.
_HARMLESS = ("requires_grad", "is_leaf", "shape", "ndim", "dtype", "device", "is_cuda")
_arrivals: dict[int, Callable[[], None]] = {}


class _Pending:
    __slots__ = ()

    @classmethod
    @internals.not_compiled
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(function, "__self__", None)
        if attribute is torch.Tensor.grad or getattr(attribute, "__name__", "") in _HARMLESS:
            with internals.as_plain_tensors():
                return function(*args)
        for given in backend.flatten([args, kwargs or {}])[0]:
            if isinstance(given, _Pending):
                _arrivals[id(given)]()
        return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _arrivals[id(self)]()
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _arrivals[id(self)]()
        return self.__reduce_ex__(protocol)


_KINDS = {
    plain: type(plain)(plain.__name__, (_Pending, plain), {"plain": plain})
    for plain in (torch.Tensor, torch.nn.Parameter)
}


def can_hold(tensor: Tensor) -> bool:
    return type(tensor) in _KINDS and tensor.layout == torch.strided


def hold(tensor: Tensor, arrive: Callable[[], None]) -> None:
    """`arrive` runs before its next use, and must `release` it."""
    _arrivals[id(tensor)] = arrive
    tensor.__class__ = _KINDS[type(tensor)]


def release(tensor: Tensor) -> None:
    if _arrivals.pop(id(tensor), None):
        tensor.__class__ = type(tensor).plain


def wait_for_all() -> None:
    while _arrivals:
        next(iter(_arrivals.values()))()


@contextlib.contextmanager
def as_between_steps() -> Iterator[None]:
    """For an arrival, which may be in the middle of any forward pass."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
