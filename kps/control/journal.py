"""For each point of the script that is over, the bytes that a newcomer needs to pass it."""

import contextlib
import mmap
import os
import tempfile
import threading
from collections.abc import Iterable
from typing import IO, NamedTuple

_BLOCK = 64 << 10  # A whole number of pages.
_MOST_BYTES_IN_MEMORY = 256 << 20


class _Place(NamedTuple):
    offset: int
    room: int
    size: int


class Journal:
    """Large entries lie in a temporary file with no name, and so do small ones if they are many."""

    def __init__(self) -> None:
        self._entries: list[bytes | _Place] = []
        self._lock = threading.Lock()  # The thread that answers newcomers reads too.
        self._file: IO[bytes] | None = None
        self._end = self._bytes_in_memory = 0
        self._free: list[_Place] = []

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, point: int) -> bytes:
        return self.page(point, 0, self.size(point))[0]

    def __setitem__(self, point: int, entry: bytes) -> None:
        with self._lock:
            old, self._entries[point] = self._entries[point], entry
            if isinstance(old, _Place) and old.offset + old.room == self._end:
                self._end = old.offset
            elif isinstance(old, _Place):
                self._free.append(old)

    def size(self, point: int) -> int:
        entry = self._entries[point]
        return entry.size if isinstance(entry, _Place) else len(entry)

    def page(self, point: int, offset: int, most: int) -> tuple[bytes, int]:
        """Returns a part of an entry, and the size of the whole."""
        with self._lock:
            entry, size = self._entries[point], self.size(point)
            offset = min(max(offset, 0), size)
            if not isinstance(entry, _Place):
                return entry[offset : offset + most], size
            assert self._file
            with mmap.mmap(self._file.fileno(), size, offset=entry.offset) as stored:
                return stored[offset : offset + most], size

    def append(self, *pieces: bytes | memoryview) -> None:
        """Adds one entry, which is never in memory as a whole if it is large."""
        size, place = sum(map(len, pieces)), None
        if size >= _BLOCK or (size and self._bytes_in_memory > _MOST_BYTES_IN_MEMORY):
            with contextlib.suppress(OSError):  # With a full disk, it stays in memory.
                place = self._store(pieces, size)
        self._bytes_in_memory += 0 if place else size
        self._entries.append(place or b"".join(pieces))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _store(self, pieces: Iterable[bytes | memoryview], size: int) -> _Place:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        fresh = _Place(self._end, -(-size // _BLOCK) * _BLOCK, 0)
        place = next((place for place in self._free if place.room >= size), fresh)
        at = place.offset
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                written = os.pwrite(self._file.fileno(), rest, at)
                rest, at = rest[written:], at + written
        if place is fresh:
            self._end += place.room
        else:
            self._free.remove(place)
        return place._replace(size=size)
