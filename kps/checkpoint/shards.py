"""The files in which workers save their parts of optimizers' state. docs/formats.md has them."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from kps.checkpoint.files import CheckpointDirectory, DamagedError
from kps.checkpoint.writer import brief
from kps.collectives import objects
from kps.engine.arrays import Array
from kps.owners import asking
from kps.owners.division import Range
from kps.owners.state import Shards, Slot, present_members
from kps.runtime import encoding, session
from kps.storage import claim

_MOST_RECORD_BYTES = 4 << 20  # A reader checks whole records.


class OwnedParts:
    """Has every worker write what it owns, side by side, whenever rank 0 saves.

    Args:
        find: Returns the sharded optimizers, each by its place.
    """

    def __init__(
        self, directory: CheckpointDirectory, find: Callable[[], Mapping[int, Shards]]
    ) -> None:
        self._directory, self._find = directory, find

    def begin(self) -> None:
        """Called on every worker."""
        if self._find():
            asking.attendant().write = self._write

    def check_shared(self) -> None:
        """Called on all workers, once rank 0 has claimed the directory."""
        job = session.current()
        objects.survey("the wait for the directory of checkpoints", None)
        if not claim.is_claimed_by(job.id, self._directory.storage):
            raise OSError(
                "it does not see the files of rank 0 there. With shard_state every worker writes a "
                "part of each checkpoint, so it must be on a shared file system or in an object "
                "store"
            )

    def save(self, folder: str) -> dict[str, Any]:
        """Called on rank 0. Returns what the manifest needs, once all parts are written."""
        record: dict[str, Any] = {}
        for failure, file, by_place in asking.have_written(folder).values():
            if failure:
                raise OSError(failure)
            for place, (slots, records) in by_place.items():
                own = record.setdefault(str(place), {"slots": {}, "records": {}})
                own["slots"] |= {slot.name: slot[1:] for slot in slots}
                own["records"][file] = records
        return record

    @contextlib.contextmanager
    def open(
        self, folder: str, record: dict[str, Any] | None
    ) -> Iterator[dict[int, "StoredState"]]:
        storage, files = self._directory.storage, dict[str, IO[bytes]]()
        with contextlib.ExitStack() as stack:

            def opened(name: str) -> IO[bytes]:
                if name not in files:
                    path = stack.enter_context(storage.reading(f"{folder}/{name}"))
                    files[name] = stack.enter_context(path.open("rb"))
                return files[name]

            needed = {name for own in (record or {}).values() for name in own["records"]}
            for name in needed and needed - set(storage.names(folder)):
                raise DamagedError(f"its file {name} is missing")
            yield {int(place): StoredState(own, opened) for place, own in (record or {}).items()}

    def _write(self, folder: str) -> tuple[str, str, dict[int, Any]]:
        job = session.current()
        name = f"owned-{present_members()}-{job.rank}"
        try:
            with (
                self._directory.storage.writing(f"{folder}/{name}") as path,
                path.open("wb") as file,
            ):
                divided = ((place, each) for place, each in self._find().items() if each.is_divided)
                return "", name, {place: _written(each, file) for place, each in divided}
        except Exception as error:  # Each file system has classes of its own.
            return f"{job.name} cannot write its part: {brief(error)}", name, {}


class StoredState:
    """One optimizer's slots in a checkpoint.

    Attributes:
        origin: As in `Shards`.
    """

    def __init__(self, record: dict[str, Any], opened: Callable[[str], IO[bytes]]) -> None:
        self._opened, self.origin = opened, encoding.digest(record)[:8]
        self.slots = slots_of(record)
        self._records: dict[str, list[tuple[int, int, str, int, int]]] = {}
        for file, records in record["records"].items():
            for name, start, stop, offset, crc in records:
                self._records.setdefault(name, []).append((start, stop, file, offset, crc))

    def fitted_to(self, slots: Sequence[Slot]) -> list[Slot]:
        """Returns `slots`, or raises ValueError if they are not those that were saved."""
        for slot in set(slots) ^ set(self.slots):
            raise ValueError(f"only one of their optimizers has state of the shape {slot.shape}")
        return list(slots)

    def read(self, slot: Slot, ranges: Sequence[Range]) -> Array:
        found, place = np.empty(sum(stop - start for start, stop in ranges), "uint8"), 0
        for first, last in ranges:
            for start, stop, name, offset, crc in sorted(self._records.get(slot.name, ())):
                if start < last and first < stop:
                    (file := self._opened(name)).seek(offset)
                    if zlib.crc32(data := file.read(stop - start)) != crc:
                        raise DamagedError(f"its file {name} is not the one that was written")
                    wanted = np.frombuffer(data, "uint8")[max(first - start, 0) : last - start]
                    found[place : (place := place + len(wanted))] = wanted
        if place != len(found):
            raise DamagedError("it lacks a part of the optimizer's state")
        return found


def slots_of(record: dict[str, Any]) -> list[Slot]:
    return [
        Slot(name, i, tuple(shape), *rest) for name, (i, shape, *rest) in record["slots"].items()
    ]


def _written(shards: Shards, file: IO[bytes]) -> tuple[list[Slot], list[list[Any]]]:
    if shards.is_lost or shards.division.members != present_members():
        raise ValueError("workers have been lost with their parts of the optimizer's state")
    records = []
    for slot in shards.slots():
        owned = slot.bytes_owned(shards.division)
        for first, run in shards.runs(slot) if owned else ():
            if (first, first + len(run)) not in owned:
                continue
            if slot.dtype in ("float32", "float64") and np.isnan(run.view(slot.dtype)).any():
                raise ValueError("training has diverged, and the optimizer's state is not finite")
            for at in range(0, len(run), _MOST_RECORD_BYTES):
                data, start = run[at : at + _MOST_RECORD_BYTES].data, first + at
                records.append([slot.name, start, start + len(data), file.tell(), zlib.crc32(data)])
                file.write(data)
    return shards.slots(), records
