"""One exchange, as a back end is asked for it."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kps.engine.codecs import UNCOMPRESSED, Codec
from kps.engine.library import OWNERS, Op
from kps.runtime import encoding
from kps.runtime.groups import EVERYONE, Group

Tensor = Any
IN_FULL = math.inf


class Owned(NamedTuple):
    """Who holds which values of a request's tensors.

    Attributes:
        spans: The numbers of each kps_span, in a row.
        shapes: Those of the whole tensors.
        own: For each tensor, how many of its values this worker holds.
    """

    spans: tuple[int, ...]
    shapes: list[tuple[int, ...]]
    own: list[int]


@dataclass(frozen=True)
class Request:
    """Mirrors kps_request in the engine's header, which explains the fields."""

    op: Op
    tensors: Sequence[Tensor]
    title: str
    name: str = ""
    argument: int = 0
    priority: int = 0
    labels: Sequence[str] = ()
    notes: Sequence[str] = ()
    stream: int = 0
    codec: Codec = UNCOMPRESSED
    count: Tensor = None  # As in kps_start_weighted: a float32 scalar, or `IN_FULL`.
    in_place: bool = False  # Whether the results may overwrite `tensors`.
    on_gpu: bool = False
    rehearsal: bool = False  # As in kps_gpu_start.
    room: Tensor = None  # Its buffer there, if it is to outlast the computation that starts it.
    group: Group = EVERYONE
    timeout: float = 0
    owned: Owned | None = None
    outputs: Sequence[Tensor] = ()  # On torch: host memory for the results.

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `kps.engine.exchange.Exchange`."""
        names = ("title", "name", "argument", "priority", "labels", "notes", "stream", "codec")
        return {name: getattr(self, name) for name in (*names, "timeout")} | {
            "count": None if self.count is None else float(self.count),
            "group": self.group.native,
            "spans": self.owned.spans if self.owned else (),
        }

    def result_shapes(self) -> list[Any]:
        """Only where those do not depend on the other workers."""
        if not self.owned:
            return [tensor.shape for tensor in self.tensors]
        return self.owned.shapes if self.op == Op.BROADCAST else [(n,) for n in self.owned.own]

    @property
    def needs_host(self) -> bool:
        """Whether the GPU's pipeline cannot make it."""
        return self.op in (Op.UPDATE, Op.PULL) or self.name.startswith(OWNERS)

    @property
    def root(self) -> int | None:
        """The rank that it cannot do without."""
        has_root = self.op == Op.BROADCAST and self.argument >= 0
        return self.argument if has_root and self.group is EVERYONE else None


@encoding.message
class Results(NamedTuple):
    """What some requests gave.

    Attributes:
        tensors: For each request, a list like its input. `Op.ROWS` gives indices and rows or, in
            XLA, the whole table.
        done: A boolean tensor, false if any of them was cancelled.
    """

    tensors: list[list[Tensor]]
    done: Tensor

    @staticmethod
    def joined(parts: Sequence["Results"]) -> "Results":
        done = functools.reduce(operator.and_, (part.done for part in parts))
        return Results([own for part in parts for own in part.tensors], done)
