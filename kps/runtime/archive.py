"""What a worker keeps of the script's past, so that a newcomer can run the script from its top.

There is an entry for each point of the script that is over. That of a call holds its result, and
that of a `fit` the model's final state. The latest state of each model is kept whatever its size.
"""

import shutil
import tempfile
import weakref
from typing import Any, NamedTuple

from kps.control.journal import Journal
from kps.runtime import encoding

# States after which the same model was fitted again matter only to a script that reads the weights
# between its fits. Once they come to this much, none of them is kept any more.
MOST_SUPERSEDED_BYTES = 1 << 30
# Beyond this size, the results of calls may take only this part of the free space under TMPDIR.
ALWAYS_KEPT_BYTES, _PART_OF_FREE_SPACE = 1 << 30, 1 / 8


class _FinalState(NamedTuple):
    point: int
    owner: "weakref.ref[Any]"
    without: bytes  # The entry, without the state.


class Archive:
    """Decides which entries of the journal are kept. An entry that is gone is empty."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._latest: list[_FinalState] = []
        self._superseded: list[_FinalState] = []
        self._call_bytes = self._superseded_bytes = 0
        self._drops_calls = False

    def __len__(self) -> int:
        return len(self._journal)

    def add(self, *pieces: bytes | memoryview) -> None:
        # The latest entry stays in any case, since a survivor may be one point behind.
        if self._drops_calls:
            self._journal[-1] = b""
        self._journal.append(*pieces)

    def read(self, point: int) -> Any:
        """Returns None if the entry is gone."""
        return encoding.loads(self._journal[point]) if self._journal.size(point) else None

    def since(self, point: int) -> list[bytes]:
        return [self._journal[each] for each in range(point, len(self))]

    def count_call(self, point: int) -> None:
        """Called for each entry of a call, once this worker has passed it."""
        self._call_bytes += self._journal.size(point)
        if self._call_bytes > ALWAYS_KEPT_BYTES and not self._drops_calls:
            free = shutil.disk_usage(tempfile.gettempdir()).free
            self._drops_calls = self._call_bytes > free * _PART_OF_FREE_SPACE

    def count_fit(self, point: int, owner: object, without_state: Any) -> None:
        """Called for each entry of a fit. `owner` stands for the model, and lives as long."""
        for each in [each for each in self._latest if each.owner() in (None, owner)]:
            self._latest.remove(each)
            self._superseded.append(each)
            self._superseded_bytes += self._journal.size(each.point)
        while self._superseded_bytes > MOST_SUPERSEDED_BYTES and self._superseded:
            dropped = self._superseded.pop()
            self._journal[dropped.point] = dropped.without
        self._latest.append(_FinalState(point, weakref.ref(owner), encoding.dumps(without_state)))
