"""What a step does with its tables, as the text and operands of kps_table_run.

The text is the kind of call, the number of tables, their handles, and then words for each table.
Operands are in host memory, and the result is a vector of float32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from kps.collectives.request import Tensor
from kps.engine import tables
from kps.engine.arrays import Array
from kps.engine.engine import to_exception
from kps.engine.library import CError
from kps.engine.tables import LOOKUPS, CBuffer, Optimizer


class Keys(NamedTuple):
    """
    Attributes:
        vector: Of int32 or int64, as `itemsize` says.
        exact_below: If they were floats: from where on those cannot tell integers apart.
    """

    handle: int
    vector: Tensor
    itemsize: int
    exact_below: int = 0


class Rule(NamedTuple):
    """How a server updates rows. The options are those of csrc/tables/optimizers.cc."""

    optimizer: Optimizer
    divisor: float
    clip: float
    first_accumulator: float
    options: Sequence[float]


class Call(NamedTuple):
    text: str
    operands: Sequence[Tensor]
    size: Any  # Of the result. In a trace it may be a tensor.


class Backend(Protocol):
    """What `kps.ops.NAME.tables` provides. Calls run in program order."""

    def run(self, call: Call) -> Tensor: ...

    def rows(self, keys: Keys, width: int, weight: Tensor) -> Tensor:
        """A `lookup`, as a matrix. The gradient of `weight` is the result of a `keep`."""

    def trace(self) -> object:
        """Equal wherever the same tensors can be used."""

    def opaque(self, function: Any) -> Any:
        """Keeps a compiler that reads Python out of it."""


def prefetch(wanted: Sequence[Keys]) -> Call:
    """Pulls these rows in one request to each server, in place of any that were pulled before."""
    return Call(_keyed("prefetch", wanted), [keys.vector for keys in wanted], 1)


def lookup(keys: Keys, size: Any, weight: Tensor) -> Call:
    """It pulls what no prefetch has. `weight` is the layer's, which must still be zero."""
    return Call(_keyed("lookup", [keys]), [keys.vector, weight], size)


def keep(keys: Keys, gradient: Tensor) -> Call:
    """Gives the receipt for that gradient of a lookup: see csrc/tables/gradients.h."""
    return Call(_keyed("keep", [keys]), [keys.vector, gradient], LOOKUPS)


def push(handles: Sequence[int], count: Tensor, receipts: Tensor) -> Call:
    """Leaves the gradients with the servers, and gives a probe in place of each receipt.

    A probe begins with 1, or with NaN if the gradient is not finite. It then goes the way of all
    other gradients, and so comes to show the factor that this one needs.
    """
    return Call(_text("push", handles), [count, receipts], len(handles) * LOOKUPS)


def commit(handles: Sequence[int], rules: Sequence[Rule], *operands: Tensor) -> Call:
    """The operands are the probes, the learning rates, and two int32s: the optimizer's iteration,
    and whether to do anything.
    """
    words = [[int(rule[0]), *rule[1:4], *[*rule.options, 0, 0, 0, 0, 0][:5]] for rule in rules]
    return Call(_text("commit", handles, words), operands, 1)


def write(keys: Keys, rows: Array) -> Call:
    return Call(_keyed("write", [keys]), [keys.vector, rows], 1)


def run_on_arrays(call: Call, in_step: bool = True) -> Array:
    """Within a step, a failure may be left for whoever checks the job after it."""
    library, error = tables.load(), CError()
    arrays = [np.require(operand, requirements=("C", "A")) for operand in call.operands]
    result = np.empty(call.size, "float32")
    output, *inputs = (CBuffer(array.ctypes.data, array.nbytes) for array in [result, *arrays])
    given, lenient = (CBuffer * len(inputs))(*inputs), in_step and library.kps_add_checkers(0) > 0
    if library.kps_table_run(call.text.encode(), given, len(inputs), output, lenient, error):
        raise to_exception(error)
    return result


def _keyed(kind: str, wanted: Sequence[Keys]) -> str:
    return _text(kind, [keys.handle for keys in wanted], [keys[2:] for keys in wanted])


def _text(kind: str, handles: Sequence[int], words: Sequence[Sequence[object]] = ()) -> str:
    each = (word for own in words for word in own)
    return " ".join(map(str, [kind, len(handles), *handles, *each]))
