"""What the workers of one host settle among themselves, as a group that stays off the network."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kps.collectives import arrays, objects, tensors
from kps.engine.arrays import Array, ArrayExchange
from kps.engine.library import Absence, Op
from kps.errors import KpsError
from kps.replica import sync
from kps.replica.interface import Variable
from kps.runtime import session
from kps.runtime.groups import THIS_HOST

_NAME = "rounds"


def may_be_shared() -> bool:
    """A traced step outlasts a change of membership, so then it must always exchange."""
    return session.has_peers() and bool(session.current().replay or len(THIS_HOST) > 1)


def any_of(flags: Array) -> Array:
    """Over those of its workers that are training."""
    if len(THIS_HOST) == 1:
        return flags
    title = "what is due between hosts"
    return arrays.exchange(Op.MAX, [flags], group=THIS_HOST, title=title, name=_NAME)[0]


@contextlib.contextmanager
def absent() -> Iterator[None]:
    """Lets the others make their steps without this worker, and ends once all have left them."""
    job = session.current()
    if len(THIS_HOST) == 1:
        yield
        return
    options: dict[str, Any] = {"title": "the end of its steps", "argument": Absence.GO_ON}
    nothing = [np.zeros(0, "uint8")]
    barrier = ArrayExchange(job.engine, Op.BARRIER, nothing, group=THIS_HOST.native, **options)
    yield
    with job.explaining(KpsError):
        barrier.result()


def align(variables: Sequence[Variable], progress: int, extra: Any = None) -> Any:
    """All take the values and the `extra` of whichever has got furthest."""
    if len(THIS_HOST) == 1:
        return extra
    own = progress, sync.checksum(variables), extra
    reports = objects.survey("the comparison of a host's workers", own, _NAME, THIS_HOST)
    source = max(reports, key=lambda rank: (reports[rank][0], -rank))
    if len({checksum for _, checksum, _ in reports.values()}) > 1:
        values = tensors.broadcast(list(variables), source, name=_NAME, group=THIS_HOST)
        sync.restore(list(zip(variables, values, strict=True)))
    return reports[source][2]
