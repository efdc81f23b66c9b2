"""What `kps.distribute()` has asked of this job."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from kps.dealing.speeds import Speeds
from kps.runtime import session

_thread = threading.local()


@dataclasses.dataclass
class Dealing:
    """The arguments of `kps.distribute`, and what lasts from one `fit` to the next.

    Attributes:
        seed: What the job has seeded the script's generators with.
    """

    micro_batch_size: int | None
    optimizer_options: dict[str, Any]
    seed: int
    speeds: Speeds = dataclasses.field(default_factory=Speeds)

    @property
    def in_step(self) -> bool:
        """Whether the workers make each step together. If not, each has a fixed part of a batch."""
        return bool(self.optimizer_options.get("mode", "sync") == "sync")


def is_on() -> bool:
    job = session.current_if_any()
    return bool(job and job.dealing)


def for_this_call() -> Dealing | None:
    """Returns the setting if all workers are making the present call of Keras's together."""
    job = session.current_if_any()
    is_shared = job and not job.forked and not getattr(_thread, "is_solo", False)
    return job.dealing if job and is_shared else None


@contextlib.contextmanager
def solo() -> Iterator[None]:
    """Surrounds code that only this worker runs, in which Keras's methods are therefore plain."""
    before, _thread.is_solo = getattr(_thread, "is_solo", False), True
    try:
        yield
    finally:
        _thread.is_solo = before
