"""One table, as a worker's Python reads, writes, saves and loads it outside a step."""

import ctypes
import functools
import hashlib
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple, TypeVar

import numpy as np

from kps.collectives.backend import is_tracing
from kps.engine import tables
from kps.engine.arrays import Array
from kps.engine.engine import to_exception
from kps.engine.library import CError
from kps.engine.tables import CBlock, CTable, Order
from kps.errors import KpsError
from kps.runtime import encoding, job, session
from kps.tables import calls, newcomers
from kps.tables.newcomers import is_outside

T = TypeVar("T")
_BATCH_BYTES = 16 << 20
_ORDINAL_BITS = 24
_ENTRY = np.dtype([("key", "<i8"), ("step", "<u4"), ("place", "<u4")])

_handles, _lock = itertools.count(1), threading.Lock()
_made: Counter[int] = Counter()  # By the upper part of an id.


@encoding.message
class Identity(NamedTuple):
    id: int
    seed: int
    has_changed: bool
    writes: tuple[str, ...] = ()  # A digest of the keys of each write since the last comparison.
    is_loaded: bool = False  # Whether its rows have come from a file since then.


class Table:
    """The n-th table that each worker makes with the same arguments is the same table.

    So is the n-th that each loads from one file. That is read from a copy of the file, and goes to
    the servers only when it is to change.

    Attributes:
        handle: What the ops know it by. It stays the same when the layer takes another's rows.
        key_count: How many different keys it takes.
        absence: What this worker has done with it before being let into a running job.
    """

    def __init__(self, spec: CTable) -> None:
        self.handle, self.label, self._trains = next(_handles), spec.label, False
        self._file: IO[bytes] | None = None
        self.key_count, self.absence = spec.input_dim or 2**64, newcomers.Absence(self.label)
        self._writes: list[str] = []
        self._is_loaded = False
        self._define(spec, _new_id([spec.form, spec.replicas]), spec.seed, False)
        tables.handles.add(self.handle)
        weakref.finalize(self, _forget, self.handle).atexit = False  # type: ignore[misc]

    @property
    def spec(self) -> CTable:
        settle()
        return tables.state_of(self.handle)[0]

    @property
    def identity(self) -> Identity:
        spec, _, changed = tables.state_of(self.handle)
        return Identity(spec.id, spec.seed, changed > 0, tuple(self._writes), self._is_loaded)

    @property
    def is_in_file(self) -> bool:
        return self._file is not None

    def adopt(self, other: Identity) -> None:
        """Becomes another worker's table."""
        spec, own = self.spec, self.identity
        self._writes, self._is_loaded = [], False
        if own.id != other.id:
            self._file = None
        if not self._file:
            has_changed = other.has_changed or (own.has_changed and own.id == other.id)
            self._define(spec, other.id, other.seed, has_changed and not is_outside())

    def before_read(self) -> None:
        """Refuses a read for the script, if this worker would not get the job's rows."""
        self.absence.note_read()

    def read(self, keys: Array) -> Array:
        self.before_read()
        spec, weight = self.spec, np.zeros(tables.LOOKUPS, "float32")
        rows = np.empty((len(keys), spec.width), "float32")

        def pull(some: slice) -> Array:
            own = calls.Keys(self.handle, keys[some], 8)
            calls.run_on_arrays(calls.prefetch([own]), in_step=False)
            return calls.run_on_arrays(calls.lookup(own, rows[some].size, weight), in_step=False)

        for some in _batches(len(keys), spec.width):
            rows[some] = surviving(functools.partial(pull, some)).reshape(-1, spec.width)
        return rows

    def write(self, keys: Array, rows: Array) -> None:
        digests = [hashlib.sha256(keys.tobytes()).hexdigest()[:16]] if len(keys) else []
        if is_outside():  # The rows may have been trained since the first workers wrote them.
            return self.absence.skip_writes(digests)
        self._writes += digests if session.has_peers() else []
        self.serve()
        for some in _batches(len(keys), self.spec.width):
            call = calls.write(calls.Keys(self.handle, keys[some], 8), rows[some].astype("float32"))
            surviving(functools.partial(calls.run_on_arrays, call, in_step=False))

    def make(self) -> None:
        """Has all its homes hold it, though it may have no row."""
        self.write(np.zeros(0, "int64"), np.zeros((0, 0)))

    def stored(self) -> Iterator[tuple[Array, Array]]:
        """The keys that have a row, and those rows, a block at a time."""
        for block in self.blocks(tables.VALUES_ONLY):
            head, start = CBlock.from_buffer_copy(block), ctypes.sizeof(CBlock)
            entries = np.frombuffer(block, _ENTRY, head.entries, start)
            stride = head.width * (1 + head.slots)
            rows = np.frombuffer(block, "<f4", head.rows * stride, start + entries.nbytes)
            keys = entries["key"][entries["place"] < tables.COUNTER]
            yield keys, rows.reshape(-1, stride)[:, : head.width]

    def count(self) -> int:
        def on_servers() -> int:
            shares = tables.buckets_by_task(spec, first_copy_only=True).items()
            held = ((own, each) for task, own in shares for each in tables.holdings_of(task))
            return sum(max(h.rows[b], 0) for own, h in held if h.table.id == spec.id for b in own)

        spec = self._reachable()
        return sum(head.rows for _, head in self._heads()) if self._file else surviving(on_servers)

    def blocks(self, flags: int = 0) -> Iterator[bytes]:
        """All of it, as csrc/kps_tables.h describes."""
        if self._file:
            yield from (self._at(start, head.nbytes) for start, head in self._heads())
            return
        spec, homes = self._reachable(), functools.cache(lambda _: tables.homes_of(spec))
        self.make()

        def get(bucket: int, start: int) -> bytes:
            task = homes(tables.load().kps_default_count())[bucket][0]
            options = {"bucket": bucket, "start": start, "since": tables.ALWAYS}
            return tables.ask(task, Order.GET, spec, flags=flags | tables.MUST_EXIST, **options)

        for bucket in range(len(tables.homes_of(spec))):
            start: int | None = tables.FIRST_KEY
            while start is not None:
                yield (block := surviving(functools.partial(get, bucket, start)))
                start = tables.next_start(block)

    def load(self, file: IO[bytes], token: str, seed: int) -> None:
        """`file` has its blocks, and is this table's from now on. `token` tells it from others."""
        spec = self.spec
        self._define(spec, _new_id([token, spec.replicas]), seed, False, file)
        self._file, self._writes, self._is_loaded = file, [], True
        self.absence.is_behind = False
        if self._trains:
            self.serve()

    def prepare_to_train(self) -> None:
        self._trains = self.absence.is_behind = True
        self.serve()

    def serve(self) -> None:
        """Moves it from its file to the servers, unless another worker has."""
        if self._file:
            spec, self.absence.is_behind = self.spec, True
            if not is_outside():
                surviving(functools.partial(self._fill, spec))
            self._file = None
            self._define(spec, spec.id, spec.seed, not is_outside())

    def _fill(self, spec: CTable) -> None:
        homes = tables.homes_of(spec)
        tasks = {task for own in homes for task in own}
        for task in tasks:
            tables.ask(task, Order.OPEN, spec)
        by_bucket: list[list[tuple[int, int]]] = [[] for _ in homes]
        for start, head in self._heads():
            by_bucket[head.bucket].append((start, head.nbytes))
        found = session.current_if_any()  # Workers that have all loaded it share the work.
        first = len(homes) * found.rank // found.size if found else 0
        for bucket in [*range(first, len(homes)), *range(first)]:
            fill = functools.partial(tables.Asked, kind=Order.FILL, table=spec, bucket=bucket)
            lacking = [task for task in homes[bucket] if not fill(task).answer()]
            for place in by_bucket[bucket] if lacking else ():
                block = self._at(*place)
                for sent in [fill(task, payload=block) for task in lacking]:
                    sent.answer()
        for task in tasks:
            tables.ask(task, Order.SEAL, spec)

    def _heads(self) -> Iterator[tuple[int, CBlock]]:
        start = 0
        while data := self._at(start, ctypes.sizeof(CBlock)):
            yield start, (head := CBlock.from_buffer_copy(data))
            start += head.nbytes

    def _at(self, start: int, size: int) -> bytes:
        assert self._file
        self._file.seek(start)
        return self._file.read(size)

    def _reachable(self) -> CTable:
        if is_outside() and not self._file:
            raise newcomers.cannot_read(self.label)
        self.read(np.zeros(0, "int64"))  # It says if the rows are in a job that has ended.
        return self.spec

    def _define(
        self, spec: CTable, number: int, seed: int, changed: bool, file: IO[bytes] | None = None
    ) -> None:
        spec.id, spec.seed, error = number, seed, CError()
        descriptor = file.fileno() if file else -1
        if tables.load().kps_table_define(self.handle, spec, descriptor, changed, error):
            raise to_exception(error)
        upper, ordinal = divmod(number, 1 << _ORDINAL_BITS)
        _made[upper] = max(_made[upper], ordinal)


def settle() -> None:
    """Waits for steps that run in the background."""
    for wait in job.SETTLERS:
        wait()


def flush() -> bool:
    """Returns once other workers can see this one's updates. True if a step's call has failed."""
    settle()
    return bool(tables.handles and tables.load().kps_tables_settle())


def surviving(action: Callable[[], T]) -> T:
    """Does something with the servers, and again after a loss if the job may go on."""
    if not (found := session.current_if_any()):
        return action()

    def once() -> T:
        with found.explaining(KpsError):
            return action()

    return found.replay.run_alone(once) if found.replay and not is_tracing() else once()


def warn_of_too_few_copies(table: Table) -> None:
    spec, speaks = table.spec, session.rank() == 0 and session.current().id
    if speaks and (copies := len(tables.homes_of(spec)[0])) < spec.replicas:
        session.warn_once(
            f"The table {table.label} has {copies} of its {spec.replicas} copies, since the job "
            "has no more servers."
        )


def _new_id(kind: object) -> int:
    found = session.current_if_any()
    digest = hashlib.sha256(repr([found.id if found else "", kind]).encode()).digest()
    upper = int.from_bytes(digest[: (64 - _ORDINAL_BITS) // 8])
    with _lock:
        _made[upper] += 1
        return upper << _ORDINAL_BITS | _made[upper]


def _batches(count: int, width: int) -> Iterator[slice]:
    size = max(_BATCH_BYTES // (8 + 4 * width), 1)
    return (slice(start, start + size) for start in range(0, max(count, 1), size))


def _forget(handle: int) -> None:
    tables.handles.discard(handle)
    tables.load().kps_table_forget(handle)
