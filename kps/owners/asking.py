"""Lets one worker alone save sharded state, with the help of those that wait for it anyway.

Wherever the workers would wait for the one that saves, they first make a *call*: a small exchange
that tells whether anybody asks for anything. They answer, and call again until nobody does. If they
are elsewhere, the engine ends the job with an error.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kps.engine.arrays import Array, ArrayExchange
from kps.engine.library import OWNERS, Op
from kps.errors import ConfigError, KpsError, PeerLostError
from kps.owners import moving
from kps.owners.state import Shards, Slot, in_groups, registry
from kps.runtime import encoding, session

TITLE = "saving the optimizer's state, which with shard_state every worker must wait for"
# How long a worker whose script has ended stays for the others, which may yet save.
_SECONDS_AT_THE_END = 7 * 24 * 3600.0
_WHILE_TRAINING = (
    "With shard_state, each worker holds a part of the optimizer's state, but one has gone on "
    "training while another saves that state or has ended.\n  Save on every worker, at the end of "
    "an epoch, or with ModelCheckpoint."
)
_NOT_EVERYWHERE = (
    "With shard_state, each worker holds a part of the optimizer's state, but rank %d does not "
    "have the optimizer that is to be saved.\n  Make or load it on every worker."
)


class Call(NamedTuple):
    """The greatest that any worker has said.

    Attributes:
        update: The place of the optimizer that makes an update, from 1.
        goes_on: Whether a worker that stands in must wait for more calls.
        stands_in: Whether one does.
    """

    update: int = 0
    asks: int = 0
    goes_on: int = 0
    stands_in: int = 0


@encoding.message
class _Request(NamedTuple):
    """For a checkpoint in that folder, or else for these slots of the optimizer with that key."""

    folder: str
    key: str
    slots: list[Slot]


class Attendant:
    """Answers calls. A job has one from when its script first asks for sharded state.

    Attributes:
        write: Puts this worker's part into that folder of a checkpoint, and says how it went.
    """

    write: Callable[[str], Any]

    def attend(self) -> None:
        answer_calls(start(Call(goes_on=1)), Call(goes_on=1))

    def attend_to_the_end(self) -> None:
        job = session.current()
        if job.generation and not job.failure_raised:
            with contextlib.suppress(*([PeerLostError] if job.presence else [])):
                answer_calls(start(Call(), _SECONDS_AT_THE_END), Call(), _SECONDS_AT_THE_END)


def enrol() -> None:
    if session.has_peers():
        attendant()


def attendant() -> Attendant:
    job = session.current()
    job.attendant = found = job.attendant if isinstance(job.attendant, Attendant) else Attendant()
    return found


def start(own: Call, timeout: float = 0) -> ArrayExchange:
    engine, data = session.current().engine, [np.array(own, "int32")]
    return ArrayExchange(
        engine, Op.MAX, data, title=TITLE, name=OWNERS, priority=-own.asks, timeout=timeout
    )


def answer_calls(
    first: ArrayExchange,
    own: Call,
    timeout: float = 0,
    stand_in: Callable[[int], None] | None = None,
) -> None:
    """Returns once nobody asks for anything. `first` is a call that has been started."""
    call = _heard(first, stand_in)
    while call.update or call.asks or (stand_in and call.goes_on):
        if call.asks:
            _answer(None)
        elif call.update and stand_in:
            stand_in(call.update - 1)
        following = start(own, timeout)
        _await_stand_ins(call)
        call = _heard(following, stand_in)
    if call.goes_on:
        _await_stand_ins(call)


def whole(shards: Shards, slots: Sequence[Slot]) -> Iterator[tuple[Slot, Array]]:
    """Yields each slot's bytes, of which this worker has only a few at a time."""
    shards.require_job()
    for group in in_groups(slots):
        found = _ask(_Request("", shards.key, group))
        yield from ((slot, found.pop(slot)) for slot in group)


def all_slots(shards: Shards) -> list[Slot]:
    """Returns those that any worker knows."""
    shards.require_job()
    return list(_ask(_Request("", shards.key, [])))


def have_written(folder: str) -> dict[int, Any]:
    """Returns what `Attendant.write` has returned on each worker."""
    return dict(_ask(_Request(folder, "", [])))


def _await_stand_ins(call: Call) -> None:
    """Returns once they have started their next call.

    They are at a barrier already. If the others ended it sooner, that call would belong to the next
    round, where nobody answers it. After an update, the others make a call of their own first.
    """
    if call.stands_in and not call.update:
        job, data = session.current(), [np.zeros(1, "int32")]
        with job.explaining(KpsError):
            ArrayExchange(job.engine, Op.MAX, data, title=TITLE, name=f"{OWNERS} ready").result()


def _heard(started: ArrayExchange, stand_in: object) -> Call:
    job = session.current()
    with job.explaining(KpsError):
        call = Call(*started.result()[0].tolist())
    if call.update and (call.asks or not stand_in):
        raise job.fail(ConfigError(_WHILE_TRAINING))
    return Call() if started.was_cancelled else call


def _ask(own: _Request) -> Any:
    job = session.current()

    def ask() -> Any:
        if not job.generation:
            raise ConfigError(
                f"{job.name} cannot save the optimizer's state before it has joined the running "
                "job.\n  Save on rank 0 alone."
            )
        call, found = _heard(start(Call(asks=1)), None), _answer(own)
        _await_stand_ins(call)
        return found

    job.end_abandoned_fit()
    job.settle()
    return job.replay.run_alone(ask) if job.replay else ask()


def _answer(own: _Request | None) -> Any:
    job, result = session.current(), None
    requests = {rank: each for rank, each in moving.survey(TITLE, own).items() if each}
    for folder, key in dict.fromkeys(request[:2] for request in requests.values()):
        found: Any
        if folder:
            found = moving.survey("the parts of a checkpoint", attendant().write(folder))
        elif shards := registry().find(key):
            held = moving.holdings(shards)
            askers = {rank: each.slots for rank, each in requests.items() if each.key == key}
            wanted = {rank: {s: [(0, s.nbytes)] for s in slots} for rank, slots in askers.items()}
            found = moving.fetched(shards, held, wanted) or moving.slots_in(held)
        else:
            raise job.fail(ConfigError(_NOT_EVERYWHERE % job.rank))
        if own and own[:2] == (folder, key):
            result = found
    return result
