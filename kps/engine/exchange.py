"""One exchange of memory that Python owns, on the host or on a GPU."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from kps.engine.codecs import UNCOMPRESSED, Codec
from kps.engine.engine import SIGNAL_SECONDS, Engine, to_exception
from kps.engine.library import DTYPES, OPAQUE, THIS_HOST, CError, CRequest, CTensor, Op, Outcome
from kps.errors import PeerLostError

_PENDING, _DONE = Outcome.PENDING, Outcome.DONE  # An enum's members are slow to look up.


class Buffer(NamedTuple):
    """As kps_tensor. `owners` keep its memory alive."""

    owners: object
    input: int
    output: int
    nbytes: int
    dtype: str
    shape: Sequence[int]


class OnGpu(NamedTuple):
    """As the arguments of kps_gpu_start."""

    owner: object
    buffer: int
    stream: int
    rehearsal: bool


def request_for(
    op: Op,
    buffers: Sequence[Buffer],
    *,
    title: str,
    name: str = "",
    argument: int = 0,
    priority: int = 0,
    labels: Sequence[str] = (),
    notes: Sequence[str] = (),
    stream: int = 0,
    codec: Codec = UNCOMPRESSED,
    group: Sequence[int] | None = (),
    timeout: float = 0,
    spans: Sequence[int] = (),
) -> CRequest:
    """The arguments are as in kps_request. A `group` of None is this host's workers."""
    blank = [""] * len(buffers)
    tensors = [
        CTensor(
            each.input,
            each.output,
            each.nbytes,
            each.dtype.encode(),
            _dimensions(*each.shape),
            len(each.shape),
            label.encode(),
            note.encode(),
        )
        for each, label, note in zip(buffers, labels or blank, notes or blank, strict=False)
    ]
    return CRequest(
        name.encode(),
        title.encode(),
        op,
        0 if op in OPAQUE else DTYPES[buffers[-1].dtype],
        priority,
        len(tensors),
        argument,
        (CTensor * len(tensors))(*tensors),
        stream,
        codec.kind,
        codec.parameter,
        (ctypes.c_int32 * len(group))(*group) if group else None,
        THIS_HOST if group is None else len(group),
        timeout,
        _dimensions(*spans) if spans else None,
        len(spans) // 3,
    )


class Exchange:
    """Starts when it is made. Enter it exactly once: that waits, and its results last until exit.

    The options are those of `request_for`, and `count` is as in kps_start_weighted.
    """

    def __init__(
        self,
        engine: Engine,
        op: Op,
        buffers: Sequence[Buffer],
        *,
        count: float | None = None,
        gpu: OnGpu | None = None,
        **options: Any,
    ) -> None:
        request = request_for(op, buffers, **options)
        library = engine.library
        if gpu:
            handle = library.kps_gpu_start(engine.handle, request, *gpu[1:])
        else:
            weight = 1 if count is None else count
            handle = library.kps_start_weighted(engine.handle, request, weight)
        self._hold(engine, handle, (buffers, gpu))

    @classmethod
    def resumed(cls, engine: Engine, handle: int | None, memory: object) -> "Exchange":
        """One that has been started otherwise."""
        (made := cls.__new__(cls))._hold(engine, handle, memory)
        return made

    def _hold(self, engine: Engine, handle: int | None, memory: Any) -> None:
        if not handle:
            raise MemoryError
        self._engine, self._handle, self._held, self.was_cancelled = engine, handle, memory, False
        engine.in_flight[id(self)] = self

    def __enter__(self) -> "Exchange":
        try:
            if (outcome := self._wait()) == _DONE:
                return self
            self.was_cancelled = outcome == Outcome.CANCELLED
            if outcome == Outcome.FAILED:
                error = CError()
                self._engine.library.kps_exchange_error(self._handle, error)
                failure = to_exception(error)
                if not (self._engine.is_lenient and isinstance(failure, PeerLostError)):
                    raise failure
                self._engine.library.kps_keep_input(self._handle)
                self.was_cancelled = True
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.library.kps_release(self._handle)
        self._engine.in_flight.pop(id(self), None)

    def release_with(self, owner: object) -> None:
        """Lets its results last past the exit, for as long as `owner` does."""
        release = weakref.finalize(owner, self._engine.library.kps_release, self._handle)
        release.atexit = False  # type: ignore[misc]  # The stubs do not know it for a property.
        self._handle = 0

    def is_over(self, seconds: float = 0) -> bool:
        """After waiting for at most so long. If so, entering it takes no time."""
        return bool(self._engine.library.kps_wait(self._handle, seconds) != _PENDING)

    def signal_when_over(self, eventfd: int) -> None:
        self._engine.library.kps_signal_when_over(self._handle, eventfd)

    def gathered(self) -> tuple[int, dict[int, int]]:
        """The address of a gather's result, and how many of its rows each rank gave."""
        library = self._engine.library
        size, rank, rows = ctypes.c_uint64(), ctypes.c_int32(), ctypes.c_int64()
        counts = {}
        for i in range(library.kps_contributors(self._handle)):
            library.kps_contribution(self._handle, i, rank, rows)
            counts[rank.value] = rows.value
        return library.kps_gathered(self._handle, size) or 0, counts

    def rows(self) -> tuple[int, int, int]:
        """The result of `Op.ROWS`: their number, and the addresses of the indices and the rows."""
        indices, rows = ctypes.c_void_p(), ctypes.c_void_p()
        if (count := self._engine.library.kps_rows(self._handle, indices, rows)) < 0:
            raise MemoryError
        return count, indices.value or 0, rows.value or 0

    def collect(self, stream: int) -> None:
        """Queues the copies of a GPU exchange's results into its outputs."""
        buffers, error = self._held[0], CError()
        outputs = (ctypes.c_void_p * len(buffers))(*(each.output for each in buffers))
        if self._engine.library.kps_gpu_collect(self._handle, outputs, None, stream, error):
            raise to_exception(error)

    def _wait(self) -> int:
        wait = self._engine.library.kps_wait
        try:
            while (outcome := wait(self._handle, SIGNAL_SECONDS)) == _PENDING:
                pass
        except BaseException as interruption:
            # The engine must let go of the memory before it can be freed.
            self._engine.interrupted(interruption)
            while wait(self._handle, SIGNAL_SECONDS) == _PENDING:
                pass
            raise
        return int(outcome)


@functools.lru_cache(1024)
def _dimensions(*shape: int) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(shape))(*shape)
