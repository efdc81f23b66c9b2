"""Where the hooks of a step report a loss or metric that they cannot join."""

import contextlib
import threading
from collections.abc import Iterator

from kps.errors import ConfigError
from kps.runtime import session

_thread = threading.local()
_UNFORESEEN = (
    "kps cannot tell how %s adds up over the rows of a batch.\n  Have it return one value for each "
    "row. Or give the model a compute_loss of its own, which then sees the whole batch."
)


def report(subject: str, warning: str) -> None:
    """Under `kps.distribute()`, a trial should have found this, and chosen another way."""
    if (found := getattr(_thread, "found", None)) is not None:
        found.append(subject)
    elif (job := session.current()).dealing:
        raise job.fail(ConfigError(_UNFORESEEN % subject))
    else:
        session.warn_once(warning)


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Yields a list, which gets the subjects of the reports that are made meanwhile."""
    _thread.found = []
    try:
        yield _thread.found
    finally:
        _thread.found = None
