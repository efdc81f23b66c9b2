"""The workers of one host as a small job of their own, whose exchanges stay off the network.

It has a second engine, which takes every request whose name begins with `NAME`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kps.collectives import arrays, objects, tensors
from kps.engine.arrays import Array, ArrayExchange
from kps.engine.engine import Engine
from kps.engine.library import Absence, Op, State
from kps.errors import KpsError
from kps.replica import sync
from kps.replica.interface import Variable
from kps.runtime import session

NAME = "kps host"  # KPS_HOST_NAME.
_OWN = f"{NAME} rounds"
_LOOPBACK = "127.0.0.1"


def may_be_shared() -> bool:
    """A traced step outlasts a change of membership, so then it must always exchange."""
    return session.has_peers() and bool(session.current().replay or len(_mates()) > 1)


def link(name: str) -> None:
    """On all workers. It lasts for the generation."""
    job = session.current()
    if job.host_engine or (not job.replay and job.host_counts()[0] == job.size):
        return
    with contextlib.ExitStack() as unless_linked:
        unless_linked.callback((engine := Engine(_LOOPBACK, 0)).close)
        places = objects.survey("the linking of hosts", (engine.local_name, engine.port), name)
        plan, mates = job.plan, _mates()
        common: dict[str, Any] = {"ip": _LOOPBACK, "host": 0, "share": 1 / len(mates)}
        peers = [
            dataclasses.replace(plan.peers[r], local_name=places[r][0], port=places[r][1], **common)
            for r in mates
        ]
        own = dataclasses.replace(plan, peers=peers, workers=len(peers), me=mates.index(job.rank))
        # The main engine is to find a silent task first, since it tells the membership.
        patient = dataclasses.replace(job.settings, peer_timeout=2 * job.settings.peer_timeout)
        engine.join(dataclasses.replace(own, tracing=False, tries_links=False), patient, job.engine)
        job.host_engine = engine
        unless_linked.pop_all()
    engine.wait_until(State.RUNNING)
    job.check()


def any_of(flags: Array) -> Array:
    """Over those of its workers that are training."""
    if len(_mates()) == 1:
        return flags
    return arrays.exchange(Op.MAX, [flags], title="what is due between hosts", name=_OWN)[0]


@contextlib.contextmanager
def absent() -> Iterator[None]:
    """Lets the others make their steps without this worker, and ends once all have left them."""
    job = session.current()
    if len(_mates()) == 1:
        yield
        return
    options: dict[str, Any] = {"title": "the end of its steps", "argument": Absence.GO_ON}
    barrier = ArrayExchange(job.engine, Op.BARRIER, [np.zeros(0, "uint8")], name=_OWN, **options)
    yield
    with job.explaining(KpsError):
        barrier.result()


def align(variables: Sequence[Variable], progress: int, extra: Any = None) -> Any:
    """All take the values and the `extra` of whichever has got furthest."""
    if len(_mates()) == 1:
        return extra
    own = progress, sync.checksum(variables), extra
    reports = objects.survey("the comparison of a host's workers", own, _OWN)
    source = max(reports, key=lambda rank: (reports[rank][0], -rank))
    if len({checksum for _, checksum, _ in reports.values()}) > 1:
        values = tensors.broadcast(list(variables), source, name=_OWN)
        sync.restore(list(zip(variables, values, strict=True)))
    return reports[source][2]


def _mates() -> list[int]:
    job = session.current()
    peers = job.plan.peers
    return [rank for rank in range(job.size) if peers[rank].host == peers[job.plan.me].host]
