"""Collectives on Python objects, which run at once and are never traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from kps.collectives import backend, groups
from kps.collectives.arrays import exchange
from kps.engine.arrays import ArrayExchange
from kps.engine.library import LAST_WORDS, POLL, Absence, Op
from kps.errors import KpsError
from kps.runtime import encoding, session
from kps.runtime.encoding import Blob
from kps.runtime.groups import EVERYONE, Group

T = TypeVar("T")

# Rank 0 sends a barrier's reports to each worker in one message. Larger ones follow in chunks.
_MOST_BARRIER_BYTES = 1 << 20
_MOST_INLINE_BYTES, _MOST_BLOBS_AT_ONCE = 1 << 20, 1024


def checked_name(name: str | None) -> str:
    if name is not None and (not isinstance(name, str) or not name.isprintable()):
        raise TypeError(f"name must be a printable string, but is {name!r}.")
    return name or ""


def barrier(*, name: str | None = None, group: Group | None = None) -> None:
    """Returns once every worker, or every member of `group`, has called it."""
    _refuse_tracing("barrier")
    nothing, name = [np.zeros(0, "float32")], checked_name(name)
    if not (name or group or session.current().own_step):
        session.current().attend()  # Scripts wait here for what rank 0 saves.
    exchange(Op.SUM, nothing, title="barrier", name=name, group=groups.checked(group))


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    *,
    name: str | None = None,
    group: Group | None = None,
    allow_pickle: bool = False,
) -> Any:
    """Returns a copy of the root's `obj` on every worker.

    Args:
        obj: None, numbers, strings, bytes, arrays, tensors, and lists, tuples, sets and dicts of
            them. A tensor keeps its framework and its dtype. Ignored on the other workers.
        root_rank: The worker that sends.
        name: Calls of one name match in their own order, apart from all other calls.
        group: Only these workers make the call. The root is one of them.
        allow_pickle: Accept any other object too. Unpickling can run the sender's code.
    """
    _refuse_tracing("broadcast_object")
    among = groups.checked(group)
    root, job = among.place_of(root_rank), session.current()
    title, name = f"broadcast_object from rank {root_rank}", checked_name(name)
    head, blobs = encoding.split(obj, keeps_tensors=True) if job.rank == root_rank else (b"", [])
    outline, copies = job.together(
        title, lambda: _spread(head, blobs, root, among, title=title, name=name), root, among.key
    )
    return encoding.join(outline, copies, allow_pickle=allow_pickle)


def _spread(
    head: bytes, blobs: list[Blob], place: int, group: Group, **options: Any
) -> tuple[Any, list[Blob]]:
    """The root's outline, and copies of its blobs. Large ones go straight to where they stay."""
    sources = [np.frombuffer(blob, "uint8") for blob in blobs]
    inline = sources if sum(map(len, blobs)) <= _MOST_INLINE_BYTES else []
    parts = _gather(
        Op.GATHER, b"".join([head, *(each.data for each in inline)]), group=group, **options
    )
    if (root := group.ranks[place]) not in parts:
        raise KpsError(f"broadcast_object has no root: rank {root} has finished its epoch.")
    outline, sizes, end = encoding.read_head(parts[root])
    if sum(sizes) <= _MOST_INLINE_BYTES:
        return outline, encoding.cut(parts[root], end, sizes)
    copies: list[Blob] = []
    for first in range(0, len(sizes), _MOST_BLOBS_AT_ONCE):
        some = slice(first, first + _MOST_BLOBS_AT_ONCE)
        arrays = sources[some] or [np.empty(size, "uint8") for size in sizes[some]]
        copies += exchange(Op.BROADCAST, arrays, argument=place, group=group, **options).values()
    for i, blob in enumerate(blobs):
        if isinstance(blob, bytes):  # They cannot change, and would have to be copied again.
            copies[i] = blob
    return outline, copies


def allgather_object(
    obj: Any, *, name: str | None = None, group: Group | None = None, allow_pickle: bool = False
) -> list[Any]:
    """Returns every worker's `obj`, in rank order. The arguments are as in `broadcast_object`."""
    _refuse_tracing("allgather_object")
    data = encoding.dumps(obj, keeps_tensors=True)
    parts = _gather(
        Op.GATHER, data, "allgather_object", name=checked_name(name), group=groups.checked(group)
    )
    return [encoding.loads(part, allow_pickle=allow_pickle) for part in parts.values()]


def survey(title: str, report: T, name: str = "", group: Group = EVERYONE) -> dict[int, T]:
    """Every present worker's `report`, by rank."""
    parts = _gather(Op.GATHER, encoding.dumps(report), title, name=name, group=group)
    return {rank: encoding.loads(part) for rank, part in parts.items()}


def end_round(
    title: str, report: T, absence: Absence, meanwhile: Callable[[], None] | None = None
) -> dict[int, T]:
    """A barrier that returns all workers' reports. `absence` is for their exchanges until then."""
    data = encoding.dumps(report)
    fits = len(data) * session.size() <= _MOST_BARRIER_BYTES
    if absence == Absence.FORBID:
        session.current().attend()
    parts = _gather(Op.BARRIER, data if fits else b"", title, argument=absence, meanwhile=meanwhile)
    if not all(parts.values()):
        parts = _gather(Op.GATHER, data, "the workers' reports")
    return {rank: encoding.loads(part) for rank, part in parts.items()}


def poll(title: str, report: str, name: str, group: Group = EVERYONE) -> dict[int, str]:
    """The reports of whoever calls this now, and an empty one of each that waits in an exchange."""
    job = session.current()
    data = np.frombuffer(report.encode(), "uint8")
    with job.explaining(KpsError):
        started = ArrayExchange(
            job.engine, Op.GATHER, [data], title=title, name=name, argument=POLL, group=group.native
        )
        return {rank: part.tobytes().decode() for rank, part in started.result().items()}


def last_words(title: str, report: str, name: str) -> dict[int, str]:
    """A poll at the end of a script. Only rank 0 waits, and the others get only their own back.

    Rank 0 gives up on a worker after the stall timeout, as it does when it waits for their end.
    """
    return poll(title, report, f"{LAST_WORDS} {name}")


def _gather(op: Op, data: bytes, title: str, **options: Any) -> dict[int, bytes]:
    parts = exchange(op, [np.frombuffer(data, "uint8")], title=title, **options)
    return {rank: part.tobytes() for rank, part in parts.items()}


def _refuse_tracing(function: str) -> None:
    if any(each.is_tracing() for each in backend.loaded()):
        raise TypeError(
            f"kps.{function} cannot be used inside tf.function or jax.jit, where it would run only "
            "while tracing. Call it outside, or exchange a tensor with kps.push_pull."
        )
