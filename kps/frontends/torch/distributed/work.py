"""A collective that is under way, and the thread that completes those that nobody waits for."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from kps.collectives.request import Request, Tensor
from kps.errors import DeadlineError
from kps.frontends.torch.internals import methods_not_compiled
from kps.ops.torch import backend
from kps.runtime import session

# A future's callbacks may wait for further collectives, as PowerSGD's do.
callback_threads = ThreadPoolExecutor(64, "kps-futures")


class Operation(NamedTuple):
    """One exchange, and what puts its tensors where the caller wants them."""

    request: Request
    finish: Callable[[list[Tensor]], object]


@methods_not_compiled
class Work(dist.Work):
    """Starts when it is made.

    Args:
        result: The tensors that hold the result once it is done.
        source: The sender of a message.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        result: list[Tensor],
        is_async: bool,
        source: int = -1,
    ) -> None:
        super().__init__()
        self._operations, self._result, self._source = operations, result, source
        self._error: BaseException | None = None
        self._futures: list[Any] = []
        self._lock, self._over = threading.RLock(), threading.Event()
        self._is_awaited = False  # Whether a thread has taken on finishing it.
        self._handles: list[Any] = []
        on_gpu = next((each for each in result if each.is_cuda), None)
        self._stream = None if on_gpu is None else torch.cuda.current_stream(on_gpu.device)
        job = session.current()
        job.end_abandoned_fit()
        # Where workers may be lost, an exchange may have to be made again, so none stays under way.
        if not (job.alone or job.replay):
            self._handles = backend.start([each.request for each in operations])
        if is_async and self._handles:
            with self._lock:
                _open[id(self)] = self
                for _, exchange in self._handles:
                    exchange.signal_when_over(_signal())
        else:
            self.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        due = time.monotonic() + timeout.total_seconds() if timeout else None
        while due and not self.is_completed():
            if time.monotonic() > due:
                title = self._operations[0].request.title
                raise DeadlineError(f"{title} is not done after {timeout}. It is still under way.")
            time.sleep(0.001)
        with self._lock:
            finishes, self._is_awaited = not self._is_awaited, True
        self._finish() if finishes else self._over.wait()  # The engine keeps the deadline.
        if self._error:
            _unheard.clear()
            raise self._error
        return True

    def land(self) -> None:
        """Called as the script ends, which must not succeed if it never waited for a failure."""
        if self in _unheard:
            self.wait()

    def is_completed(self) -> bool:
        with self._lock:
            finishes = not self._is_awaited and all(each.is_over() for _, each in self._handles)
            self._is_awaited |= finishes
        if finishes:
            self._finish()
        return self._over.is_set()

    def is_success(self) -> bool:
        return not self._error

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Tensor]:
        return self._result

    def source_rank(self) -> int:
        return self._source

    _source_rank = source_rank

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> Any:
        # Only an error that a callback raises reaches torch's C++ as an error.
        future = (over := torch.futures.Future()).then(lambda _: self.wait() and self._result)
        with self._lock:
            if not self._over.is_set():
                self._futures.append(over)
                return future
        over.set_result(None)
        return future

    def _finish(self) -> None:
        requests = [each.request for each in self._operations]
        try:
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                if self._handles:
                    results = backend.wait(requests, self._handles).tensors
                else:
                    results = [backend.run([each]).tensors[0] for each in requests]
                with torch.inference_mode():  # It may write to any tensor, and records nothing.
                    for operation, tensors in zip(self._operations, results, strict=True):
                        operation.finish(tensors)
            if self._stream:
                self._stream.synchronize()  # Any stream may read the result next.
        except BaseException as error:
            self._error = error
            if job := session.current_if_any():
                _unheard.append(self)
                job.unfinished.add(self)
        _open.pop(id(self), None)
        with self._lock:
            self._over.set()
        with contextlib.suppress(RuntimeError):  # Python is shutting down.
            while self._futures:
                callback_threads.submit(self._futures.pop(0).set_result, None)


_open: dict[int, Work] = {}
_unheard: list[Work] = []  # They have failed, and no `wait` has raised since.


def _complete(signal: int) -> None:
    while os.eventfd_read(signal):
        list(map(Work.is_completed, _open.copy().values()))


@functools.cache
def _signal() -> int:
    """Returns the eventfd that wakes the completing thread."""
    signal = os.eventfd(0)
    threading.Thread(target=_complete, args=[signal], name="kps-works", daemon=True).start()
    return signal
