"""A server's part of a checkpoint, which it writes and reads itself when a worker asks it to.

A part is a run of records: four little-endian uint32s, and a block of rows. They are the table's
position in the model, the bucket, the block's size, and the CRC-32 of those three and the block.

A server touches only files that are named as parts are, and only in a directory that holds a claim
of its own job. So a request cannot make it write where the job's `fit` has not written first.
"""

import array
import ctypes
import functools
import json
import math
import os
import re
import struct
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from kps.engine import tables
from kps.engine.engine import SIGNAL_SECONDS
from kps.engine.tables import HERE, BlockFlag, CBlock, CTable, Order
from kps.storage.claim import is_claimed_by
from kps.storage.directory import Storage, open_storage

_PLACE, _SUM = struct.Struct("<3I"), struct.Struct("<I")
_ENTRY_BYTES = 16
CHECKPOINT = r"checkpoint-\d+-\d+-[0-9a-f]{8}"
_PART = re.compile(rf"{CHECKPOINT}(/rows-[0-9a-f]{{8}}-|\.rows-)\d+")  # Formats 3 and 2.
Json = dict[str, Any]
Share = tuple[str, list[int], int]  # A table's bytes in hex, some of its buckets, and a step.


class Member(Protocol):
    """The part of `kps.runtime.job.Job` that a server needs."""

    id: str


_job: Member | None = None


class _DamagedError(Exception):
    pass


def have_done(chores: Mapping[int, Json]) -> dict[int, Json]:
    """Has each task do its chore, side by side. An answer may hold just `damage` or `error`."""
    if HERE in chores:
        return {HERE: _done(chores[HERE], is_own=True)}
    asked = {
        task: tables.Asked(task, Order.CHORE, CTable(), json.dumps(chore).encode())
        for task, chore in chores.items()
    }
    return {task: json.loads(each.answer()) for task, each in asked.items()}


def take_chores(job: Member) -> None:
    """Serves the requests of this job's workers from now on."""
    global _job
    _job = job
    _start_thread()


@functools.cache
def _start_thread() -> None:
    def run() -> None:
        while True:
            if chore := library.kps_next_chore(SIGNAL_SECONDS):
                answer = _done(json.loads(library.kps_chore_text(chore)))
                library.kps_answer_chore(chore, json.dumps(answer).encode())

    library = tables.load()
    threading.Thread(target=run, name="kps-parts", daemon=True).start()


os.register_at_fork(after_in_child=_start_thread.cache_clear)


def _done(chore: Json, is_own: bool = False) -> Json:
    kinds: dict[str, Callable[..., Json]] = {"save": _save, "load": _load}
    try:
        storage = open_storage(chore["directory"])
        is_allowed = is_own or bool(_job and is_claimed_by(_job.id, storage))
        if chore["kind"] == "look":
            return {"found": is_allowed}
        if not is_allowed:
            raise PermissionError(f"no fit of this job has claimed {chore['directory']}")
        return kinds[chore["kind"]](storage, **chore["arguments"])
    except _DamagedError as damage:
        return {"damage": str(damage)}
    except Exception as error:  # Each file system has classes of its own.
        return {"error": str(error) or type(error).__name__}


def _checked(name: str) -> str:
    if not _PART.fullmatch(name):
        raise PermissionError(f"{name!r} is not the name of a checkpoint's rows")
    return name


def _save(storage: Storage, name: str, shares: list[Share]) -> Json:
    steps, is_whole = [0] * len(shares), True
    with storage.writing(_checked(name)) as path, path.open("wb") as file:
        for position, (table, buckets, since) in enumerate(shares):
            for bucket in buckets:
                for block in tables.blocks_of(HERE, _table(table), bucket, since):
                    head = CBlock.from_buffer_copy(block)
                    if not _is_finite(head, block):
                        raise ValueError(f"rows of the table {_table(table).label} are not finite")
                    steps[position] = head.step
                    is_whole &= bool(head.flags & BlockFlag.WHOLE)
                    file.write(place := _PLACE.pack(position, bucket, len(block)))
                    file.write(_SUM.pack(zlib.crc32(block, zlib.crc32(place))))
                    file.write(block)
        size = file.tell()
    return {"size": size, "steps": steps, "is_whole": is_whole}


def _is_finite(head: CBlock, block: bytes) -> bool:
    """Checks a block's rows without NumPy, which a ps task may lack."""
    start = ctypes.sizeof(head) + _ENTRY_BYTES * head.entries
    end = start + 4 * head.rows * head.width * (1 + head.slots)
    # Only a float32 of 2**127 or more, or a NaN, has one of these as its top byte.
    tops = block[start + 3 : end : 4]
    if 0x7F not in tops and 0xFF not in tops:
        return True
    return all(map(math.isfinite, array.array("f", block[start:end])))


def _load(storage: Storage, files: list[tuple[str, int]], shares: list[Share]) -> Json:
    own = [(_table(table), set(buckets)) for table, buckets, _ in shares]
    list_once = functools.cache(storage.names)
    for name, _size in files:
        folder, _, file = _checked(name).rpartition("/")
        if file not in list_once(folder):
            raise _DamagedError(f"{file} is missing")
    for table, buckets in own:
        tables.ask(HERE, Order.DROP, table, bucket=-1)
        if buckets:
            tables.ask(HERE, Order.OPEN, table)
    for name, size in files:
        with storage.reading(name) as path:
            for position, block in _blocks_in(path, size, [buckets for _, buckets in own]):
                tables.ask(HERE, Order.OVERLAY, own[position][0], block)
    for table, _ in own:
        tables.ask(HERE, Order.SEAL, table)
    return {}


def _blocks_in(path: Path, size: int, wanted: list[set[int]]) -> Iterator[tuple[int, bytes]]:
    """A damaged record is found by whichever server it seems to be for."""
    damage = _DamagedError(f"{path.name} is not the file that was written")
    if path.stat().st_size != size:
        raise damage
    with path.open("rb") as file:
        while file.tell() < size:
            if size - file.tell() < _PLACE.size + _SUM.size:
                raise damage
            position, bucket, length = _PLACE.unpack(place := file.read(_PLACE.size))
            (checksum,) = _SUM.unpack(file.read(_SUM.size))
            if position >= len(wanted) or file.tell() + length > size:
                raise damage
            if bucket not in wanted[position]:
                start = file.tell()
                head = file.read(len(bytes(CBlock()))).ljust(len(bytes(CBlock())))
                if CBlock.from_buffer_copy(head).bucket != bucket:
                    raise damage
                file.seek(start + length)
            elif zlib.crc32(block := file.read(length), zlib.crc32(place)) == checksum:
                yield position, block
            else:
                raise damage


def _table(digits: str) -> CTable:
    return CTable.from_buffer_copy(bytes.fromhex(digits))
