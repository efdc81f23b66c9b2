"""One exchange, as a back end is asked for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kps.engine.codecs import UNCOMPRESSED, Codec
from kps.engine.library import Op
from kps.runtime import encoding
from kps.runtime.groups import EVERYONE, Group

Tensor = Any
IN_FULL = math.inf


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
    output: Tensor = None  # For an even gather on torch: a vector in host memory.

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `kps.engine.exchange.Exchange`."""
        names = ("title", "name", "argument", "priority", "labels", "notes", "stream", "codec")
        return {name: getattr(self, name) for name in (*names, "count", "timeout")} | {
            "group": self.group.native
        }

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
