"""What the collectives need from a framework. `kps.ops.NAME.backend` provides it for each."""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from kps.collectives.request import Request, Results, Tensor

F = TypeVar("F")
Rebuild = Callable[[list[Any]], Any]

_FRAMEWORKS = ("tensorflow", "jax", "torch")


class Spec(NamedTuple):
    """Of a tensor or a variable. Whatever a trace does not know yet is None."""

    dtype: str
    itemsize: int
    shape: tuple[Any, ...] | None

    @property
    def size(self) -> int | None:
        return None if self.shape is None or None in self.shape else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size or 0) * self.itemsize

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


class Autodiff(Protocol):
    """What only a framework has: derivatives, and gradients that are some rows of a table."""

    def with_gradient(
        self, forward: Callable[..., Any], backward: Callable[..., Any], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Runs `forward`. Both functions take and give a list of dense tensors."""

    def zeros_unless(self, condition: Tensor, tensor: Tensor) -> Tensor: ...

    def reduce_scatter(self, request: Request, like: Tensor) -> Tensor:
        """Of its reduced tensor, the rows that an allgather took from this worker's `like`."""

    def rows_of(self, gradient: Tensor) -> tuple[Tensor, Tensor] | None:
        """Its indices and rows, or None if it had better travel dense."""

    def from_rows(self, indices: Tensor, rows: Tensor, variable: Any) -> Tensor: ...


class Cell(Protocol):
    """A tensor that lasts from step to step, also in a trace, and is no part of any model."""

    def read(self) -> Tensor: ...

    def write(self, value: Tensor) -> None: ...


class Algebra(Protocol):
    """Arithmetic on the framework's device, beyond its operators. The first six are NumPy's."""

    reshape: Callable[..., Tensor]
    where: Callable[..., Tensor]
    amax: Callable[..., Tensor]
    sum: Callable[..., Tensor]
    prod: Callable[..., Tensor]
    concatenate: Callable[..., Tensor]

    def transposed(self, matrix: Tensor) -> Tensor: ...

    def orthonormal(self, matrix: Tensor) -> Tensor:
        """The Q of its reduced QR decomposition."""

    def constant(self, array: Any, like: Tensor) -> Tensor:
        """On the device of `like`, as is a `cell`."""

    def cell(self, first: Any, like: Tensor) -> Cell: ...


class Backend(Protocol):
    @property
    def algebra(self) -> Algebra: ...

    @property
    def autodiff(self) -> Autodiff | None: ...

    def is_tracing(self) -> bool: ...

    def has_fixed_shapes(self) -> bool:
        """Whether the shape of every result must be known now, as in XLA."""

    def length(self, tensor: Tensor, /) -> Any:
        """Its first dimension: a number or, if a trace does not know it yet, a tensor."""

    def claims(self, values: Sequence[Any]) -> bool: ...

    def flatten(self, nest: Any) -> tuple[list[Any], Rebuild]:
        """Dicts go in the order of their keys."""

    def convert(self, value: Any) -> Tensor | None:
        """A tensor that later assignments leave alone. None for anything but dense numbers."""

    def spec(self, value: Any) -> Spec: ...

    def cast(self, value: Any, dtype: str, like: Any = None) -> Tensor:
        """Dense, and with the shape of the variable `like` if there is one."""

    def times(self, gradient: Tensor, factor: Tensor) -> Tensor: ...

    def fingerprint(self, variable: Any) -> bytes: ...

    def start(self, requests: Sequence[Request]) -> list[Any]:
        """Returns a handle for each."""

    def wait(self, requests: Sequence[Request], handles: Sequence[Any]) -> Results: ...

    def run(self, requests: Sequence[Request]) -> Results:
        """Starts all, and only then waits. It also works alone, and through a lost worker."""

    def run_if(
        self, condition: Tensor, action: Callable[[], object], otherwise: Callable[[], object] = ...
    ) -> None: ...


def loaded() -> list[Backend]:
    """Those whose framework the script has imported, and last NumPy's."""
    names = [name for name in _FRAMEWORKS if sys.modules.get(name)]
    return [*map(_backend, names), for_arrays()]


def check_gpus() -> None:
    """Makes each framework's check of its GPU path now. That needs all workers, the first time."""
    for name in filter(sys.modules.get, _FRAMEWORKS):
        importlib.import_module(f"kps.ops.{name}.gpu_check").check.working_ways()


def for_arrays() -> Backend:
    return _backend("numpy")


@functools.cache
def _backend(name: str) -> Backend:
    return importlib.import_module(f"kps.ops.{name}.backend")


def is_tracing() -> bool:
    for name in _FRAMEWORKS:  # noqa: SIM110 - A generator would double its time.
        if sys.modules.get(name) and _backend(name).is_tracing():
            return True
    return False


def backend_for(values: Sequence[Any]) -> Backend:
    return next(backend for backend in loaded() if backend.claims(values))


def flatten(nest: Any) -> tuple[list[Any], Rebuild]:
    """As the framework whose tensors it holds would, since each has containers of its own."""
    backends = loaded()
    for backend in backends[:-1]:
        if backend.claims((found := backend.flatten(nest))[0]):
            return found
    return backends[0].flatten(nest)


def not_rewritten(function: F) -> F:
    """Keeps AutoGraph, which looks for this attribute, from rewriting `function` and its calls."""
    vars(function)["autograph_info__"] = None
    return function
