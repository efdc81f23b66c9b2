"""Mirrors csrc/kps_tables.h, and sends its orders. A ps task uses it too, so it has no NumPy."""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_double, c_float, c_int32, c_int64, c_uint32, c_uint64
from enum import IntEnum, IntFlag
from typing import Any

from kps.engine import library
from kps.engine.engine import SIGNAL_SECONDS, to_exception
from kps.engine.library import CError, Outcome, fields
from kps.errors import KpsError

BUCKETS, LOOKUPS, HERE = 256, 128, -1
MUST_EXIST, VALUES_ONLY = 1, 2
FIRST_KEY, ALWAYS = -(2**63), -1  # For an order's `start` and `since`.
COUNTER = 1 << 31  # In an entry's place.

# Those that this process has defined, and not forgotten.
handles: set[int] = set()


class Order(IntEnum):
    PULL, PUSH, COMMIT, WRITE, OPEN, RELEASE, DROP, LIST, GET, FILL, OVERLAY, SEAL = range(12)
    CHORE, FETCH = 12, 13


class Distribution(IntEnum):
    UNIFORM, NORMAL, TRUNCATED_NORMAL = range(3)


class Optimizer(IntEnum):
    NONE, SGD, ADAGRAD, ADAM, FTRL = range(5)


class BlockFlag(IntFlag):
    FIRST, LAST, WHOLE = 1, 2, 4


class CTable(ctypes.Structure):
    _fields_ = fields(
        id=c_uint64,
        seed=c_uint64,
        input_dim=c_int64,
        max_rows=c_int64,
        width=c_int32,
        min_count=c_int32,
        replicas=c_int32,
        distribution=c_int32,
        offset=c_float,
        scale=c_float,
        name=ctypes.c_char * 64,
    )

    @property
    def label(self) -> str:
        return repr(self.name.decode())

    @property
    def form(self) -> dict[str, int | None]:
        """The layer's arguments that saved rows depend on."""
        return {
            "input_dim": self.input_dim or None,
            "output_dim": self.width,
            "min_count": self.min_count,
            "max_rows": self.max_rows or None,
        }


class CCommit(ctypes.Structure):
    _fields_ = fields(
        **dict.fromkeys(("generation", "round", "number"), c_uint32),
        optimizer=c_int32,
        iteration=c_int64,
        numbers=c_float * 10,
    )


class COrder(ctypes.Structure):
    _fields_ = fields(
        kind=c_int32,
        bucket=c_int32,
        start=c_int64,
        since=c_int64,
        flags=c_uint64,
        bytes=c_uint64,
        table=CTable,
    )


class CHolding(ctypes.Structure):
    _fields_ = fields(
        table=CTable, last=CCommit, step=c_uint32, changed=c_uint32, rows=c_int64 * BUCKETS
    )


class CBlock(ctypes.Structure):
    _fields_ = fields(
        magic=c_uint32,
        flags=c_uint32,
        **dict.fromkeys(("bucket", "buckets", "width", "slots", "optimizer"), c_int32),
        **dict.fromkeys(("step", "whole_since", "entries", "rows", "unused"), c_uint32),
        seed=c_uint64,
        next=c_int64,
    )

    @property
    def nbytes(self) -> int:
        """With all that follows it."""
        values = self.rows * self.width * (1 + self.slots)
        return int(ctypes.sizeof(self) + 16 * self.entries + 4 * (values + values % 2))


class CBuffer(ctypes.Structure):
    _fields_ = fields(data=ctypes.c_void_p, bytes=c_uint64)


_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "kps_table_run": (
        c_int32,
        c_char_p,
        POINTER(CBuffer),
        c_int32,
        CBuffer,
        c_int32,
        POINTER(CError),
    ),
    "kps_table_define": (c_int32, c_int64, POINTER(CTable), c_int32, c_int32, POINTER(CError)),
    "kps_table_forget": (None, c_int64),
    "kps_table_state": (c_int32, c_int64, POINTER(CTable), POINTER(CCommit)),
    "kps_table_homes": (c_int32, POINTER(CTable), POINTER(c_int32)),
    "kps_table_ask": (ctypes.c_void_p, c_int32, c_char_p, c_uint64),
    "kps_tables_settle": (c_int32,),
    "kps_next_chore": (ctypes.c_void_p, c_double),
    "kps_chore_text": (c_char_p, ctypes.c_void_p),
    "kps_answer_chore": (None, ctypes.c_void_p, c_char_p),
}


@functools.cache
def load() -> ctypes.CDLL:
    return library.declared(_FUNCTIONS)


def state_of(handle: int) -> tuple[CTable, CCommit, int]:
    """Its table, the last update that this worker has made of it, and whether it has changed."""
    table, last = CTable(), CCommit()
    return table, last, load().kps_table_state(handle, table, last)


def homes_of(table: CTable) -> list[list[int]]:
    """For each bucket, the tasks that hold it."""
    copies, tasks = table.replicas, (c_int32 * (BUCKETS * table.replicas))()
    if not (count := load().kps_table_homes(table, tasks)):
        raise KpsError("This process cannot reach the job's tables; only its parent can.")
    return [[t for t in tasks[i * copies : (i + 1) * copies] if t >= HERE] for i in range(count)]


def buckets_by_task(table: CTable, first_copy_only: bool = False) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for bucket, tasks in enumerate(homes_of(table)):
        for task in tasks[:1] if first_copy_only else tasks:
            found.setdefault(task, []).append(bucket)
    return found


class Asked:
    """One order, which is on its way once this is made. The options are its other fields."""

    def __init__(
        self, task: int, kind: Order, table: CTable, payload: Any = b"", **options: int
    ) -> None:
        data = bytes(payload)
        request = bytes(COrder(kind=kind, table=table, bytes=len(data), **options)) + data
        self._library, self._handle = load(), load().kps_table_ask(task, request, len(request))
        if not self._handle:
            raise MemoryError

    def __del__(self) -> None:
        self._library.kps_release(self._handle)

    def answer(self) -> bytes:
        """The engine keeps the deadline."""
        while (outcome := self._library.kps_wait(self._handle, SIGNAL_SECONDS)) == Outcome.PENDING:
            pass
        if outcome == Outcome.FAILED:
            self._library.kps_exchange_error(self._handle, error := CError())
            raise to_exception(error)
        data = self._library.kps_gathered(self._handle, size := c_uint64())
        return ctypes.string_at(data, size.value) if data else b""


def ask(task: int, kind: Order, table: CTable, payload: Any = b"", **options: int) -> bytes:
    return Asked(task, kind, table, payload, **options).answer()


def holdings_of(task: int) -> list[CHolding]:
    data = ask(task, Order.LIST, CTable())
    return list((CHolding * (len(data) // ctypes.sizeof(CHolding))).from_buffer_copy(data))


def rows_here() -> int | None:
    """None if this process holds no table."""
    holdings = holdings_of(HERE)
    return sum(max(rows, 0) for each in holdings for rows in each.rows) if holdings else None


def blocks_of(task: int, table: CTable, bucket: int, since: int = ALWAYS) -> Iterator[bytes]:
    """Of a table that has changed."""
    start: int | None = FIRST_KEY
    while start is not None:
        options = {"bucket": bucket, "start": start, "since": since, "flags": MUST_EXIST}
        yield (block := ask(task, Order.GET, table, **options))
        start = next_start(block)


def next_start(block: bytes) -> int | None:
    head = CBlock.from_buffer_copy(block)
    return None if head.flags & BlockFlag.LAST else int(head.next)
