"""Keeps a newcomer's script from reading weights that belong to a fit which it has skipped.

A long job keeps only each model's latest state for newcomers (`kps.runtime.archive`). A newcomer
that passes an earlier fit therefore has stale weights until a later fit gives it new ones.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

from kps.errors import ConfigError
from kps.frontends.keras.replica import KerasReplica
from kps.runtime import archive, session


@contextlib.contextmanager
def readable(replica: KerasReplica) -> Iterator[None]:
    """Surrounds a `fit` or `evaluate`, whose results come from the other workers if need be."""
    for weight in replica.model.weights if replica.history.lacks_weights else ():
        weight.__class__ = getattr(weight, "readable_class", type(weight))
    try:
        yield
    finally:
        for weight in replica.model.weights if replica.history.lacks_weights else ():
            weight.__class__ = _unreadable(weight.__class__)


@functools.cache
def _unreadable(kind: Any) -> Any:
    return type(kind.__name__, (kind,), {"value": property(_refuse), "readable_class": kind})


def _refuse(_: Any) -> NoReturn:
    raise ConfigError(
        f"{session.current().name} cannot catch up with the job, since its script reads the "
        "weights between two fits. The other workers no longer keep those of earlier fits, which "
        f"came to over {archive.MOST_SUPERSEDED_BYTES >> 20} MiB.\n  The job goes on without it. "
        "To take workers back, use the model between fits only on rank 0, or in an evaluate with "
        "kps.callbacks.MetricAverageCallback."
    )
