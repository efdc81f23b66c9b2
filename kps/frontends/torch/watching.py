"""Tells kps what a script does with a gradient, just before it does it.

A gradient may be this worker's own, or on its way to the others. Adding to it gives the same result
before or after the mean is taken. Reading, clipping or checking it does not, so those must wait for
the mean. A watched tensor therefore belongs to a subclass, which torch tells of every use.
"""

import copy
import weakref
from collections.abc import Iterator
from enum import Enum
from typing import Any, Protocol

import torch

from kps.collectives.request import Tensor
from kps.frontends.torch import internals


class Use(Enum):
    """What an operation does with a gradient. Only the last two need the mean."""

    VIEWS, CLEARS, REPLACES, ADDS, SCALES, READS, CHANGES = range(7)


class Watcher(Protocol):
    def before_use(self, use: Use) -> None: ...

    def after_use(self, use: Use) -> None: ...

    def watch(self, alias: Tensor) -> None:
        """Takes on another tensor that shares the gradient's memory."""


# Attributes and methods that neither tell of the values nor change them.
_HARMLESS = frozenset(
    """shape ndim dtype device layout is_cuda is_cpu is_sparse is_leaf requires_grad grad_fn size
    dim numel nelement stride element_size is_contiguous is_complex is_floating_point get_device
    requires_grad_ detach_ __len__ __hash__""".split()  # noqa: SIM905
)
# What a method does with the tensor that it is called on.
_USES = {
    name: use
    for use, names in {
        Use.VIEWS: "data detach view view_as",
        Use.CLEARS: "zero_",
        Use.REPLACES: "copy_",
        Use.ADDS: "add_ sub_ addcmul_ addcdiv_ addmm_ index_add_ scatter_add_ __setitem__",
        Use.SCALES: "mul_ div_ neg_",
    }.items()
    for name in names.split()
}
_watchers: weakref.WeakValueDictionary[int, Watcher] = weakref.WeakValueDictionary()


class _Watched(torch.Tensor):
    __slots__ = ()

    @classmethod
    @internals.not_compiled
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        sets = name == "__set__"
        if sets or name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        if name in _HARMLESS or internals.is_tracing():
            with internals.as_plain_tensors():
                return function(*args, **kwargs)
        first = Use.REPLACES if sets else _use_of(name)
        uses = [(tensor, first) for tensor in _watched_in(args[:1])]
        uses += [(tensor, Use.READS) for tensor in _watched_in(args[1:])]
        for key, value in kwargs.items():
            use = Use.REPLACES if key == "out" else Use.READS
            uses += [(tensor, use) for tensor in _watched_in([value])]
        return _run(uses, function, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _run([(self, Use.READS)], copy.deepcopy, (self, memo), {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _run([(self, Use.READS)], torch.Tensor.__reduce_ex__, (self, protocol), {})


_Watched.__name__ = "Tensor"  # It prints like any other.
internals.allow_foreach(_Watched)


def watch(tensor: Tensor, watcher: Watcher) -> None:
    """`watcher` must keep `tensor` alive until it calls `release`."""
    if type(tensor) in (torch.Tensor, _Watched):
        _watchers[id(tensor)] = watcher
        tensor.__class__ = _Watched


def release(tensor: Tensor) -> None:
    if _watchers.pop(id(tensor), None):
        tensor.__class__ = torch.Tensor


def announce_read(tensor: Tensor) -> None:
    """For a use that torch does not tell of."""
    if type(tensor) is _Watched:
        _run([(tensor, Use.READS)], lambda: None, (), {})


def _use_of(name: str) -> Use:
    name = name.removeprefix("_foreach_")
    is_in_place = name.endswith("_") and not name.endswith("__")
    return _USES.get(name) or (Use.CHANGES if is_in_place else Use.READS)


def _watched_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _watched_in(value)
        elif type(value) is _Watched:
            yield value


def _run(uses: list[tuple[Tensor, Use]], function: Any, args: Any, kwargs: Any) -> Any:
    told = [(t, use, found) for t, use in uses if (found := _watchers.get(id(t))) is not None]
    # Reads come first, since a mean that they wait for must not include this operation's writes.
    told.sort(key=lambda each: each[1] is not Use.READS)
    with internals.as_plain_tensors():
        for _, use, watcher in told:
            watcher.before_use(use)
    for tensor, _ in uses:
        tensor.__class__ = torch.Tensor
    try:
        result = function(*args, **kwargs)
    finally:
        for tensor, _, _ in told:
            if id(tensor) in _watchers:
                tensor.__class__ = _Watched
    with internals.as_plain_tensors():
        for _, use, watcher in told:
            watcher.after_use(use)
        if type(result) is torch.Tensor and len(told) == 1:
            tensor, _, watcher = told[0]
            if internals.are_aliases(result, tensor):
                watcher.watch(result)
    return result
