"""`send` and `recv`. A message is a broadcast in the group of its two ends."""

import collections
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from kps.collectives.request import Request, Tensor
from kps.errors import ConfigError, DeadlineError
from kps.frontends.torch.distributed.operations import Call
from kps.frontends.torch.distributed.work import Work, callback_threads
from kps.runtime import session
from kps.runtime.groups import Chosen

_POLL_SECONDS = 0.002


class Messages:
    """Those of one process group.

    Each sender keeps its count of messages in the group's store. Only from that can a worker that
    receives from any rank learn who is sending.

    Args:
        ranks: In the job, by rank in the process group.
    """

    def __init__(self, store: Any, ranks: Sequence[int], rank: int) -> None:
        self._store, self._ranks, self._rank = store, ranks, rank
        self._counts = collections.Counter[str]()
        self._lock = threading.RLock()

    def start(self, common: Request, tensors: list[Tensor], source: int, to: int, tag: int) -> Work:
        if session.current().replay:
            raise ConfigError("send and recv cannot run under KPS_MIN_WORKERS, as ranks change.")
        if source == to or not 0 <= min(source, to) <= max(source, to) < len(self._ranks):
            raise ValueError(f"Rank {source} of a group of {len(self._ranks)} cannot send to {to}.")
        ends = self._ranks[source], self._ranks[to]
        name = f"{common.name} from rank {ends[0]} with tag {tag}".lstrip()
        request = replace(common, title="send or recv", name=name, group=Chosen(sorted(ends)))
        call = Call(request, [0, 1] if ends[0] < ends[1] else [1, 0], int(self._rank == to))
        with self._lock:
            self._counts[key := _key(source, to, tag)] += 1
            work = Work(call.broadcast(tensors, 0), tensors, is_async=True, source=source)
            if source == self._rank:
                self._store.set(key, str(self._counts[key]))
        return work

    def from_any(self, common: Request, tensors: list[Tensor], tag: int) -> Any:
        seconds = common.timeout or session.settings().stall_timeout
        due = time.monotonic() + seconds

        def start() -> Work:
            while time.monotonic() < due:
                for source in range(len(self._ranks)):
                    with self._lock:
                        key = _key(source, self._rank, tag)
                        if (
                            self._store.check([key])
                            and int(self._store.get(key)) > self._counts[key]
                        ):
                            return self.start(common, tensors, source, self._rank, tag)
                session.current().check()
                time.sleep(_POLL_SECONDS)
            raise DeadlineError(
                f"{session.current().name} waited {seconds:g} s for a message with tag {tag}, but "
                "no rank has sent one."
            )

        return _FromAny(start)


class _FromAny(dist.Work):
    def __init__(self, start: Callable[[], Work]) -> None:
        super().__init__()
        self._started = callback_threads.submit(start)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._started.result(timeout.total_seconds() if timeout else None).wait(timeout)

    def is_completed(self) -> bool:
        return self._started.done() and self._started.result().is_completed()

    def source_rank(self) -> int:
        return self._started.result().source_rank()

    _source_rank = source_rank


def _key(source: int, to: int, tag: int) -> str:
    return f"messages/{source}/{to}/{tag}"
