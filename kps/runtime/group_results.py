"""The latest result in each group, for a member that a loss has kept from completing that call.

Only some workers make a group's calls, so those have no position in the script. They are counted
for each group.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kps.runtime import encoding

T = TypeVar("T")


class GroupResults:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # The completed calls, by the group's key.
        self._latest: dict[str, tuple[bytes, list[encoding.Blob]]] = {}

    def call(self, key: str, action: Callable[[], T]) -> Callable[[], T]:
        """Returns what makes the group's next call, and may be tried again after a loss."""
        before = self.counts.setdefault(key, 0)

        def once() -> T:
            if self.counts[key] > before:
                head, blobs = self._latest[key]
                return encoding.join(encoding.read_head(head)[0], blobs)  # type: ignore[no-any-return]
            head, blobs = encoding.split(result := action())
            self.counts[key], self._latest[key] = before + 1, (head, list(map(copy.copy, blobs)))
            return result

        return once

    def parcel(self, rank: int, counts: Mapping[int, Mapping[str, int]]) -> dict[str, Any]:
        """Returns the results that this worker is to hand on, given every worker's `counts`."""
        found = {}
        for key, own in self.counts.items():
            members = {other: theirs[key] for other, theirs in counts.items() if key in theirs}
            if own > min(members.values()) and rank == max(members, key=members.__getitem__):
                found[key] = own, self._latest[key]
        return found

    def take(self, parcel: Mapping[str, Any]) -> None:
        for key, (count, result) in parcel.items():
            if self.counts.get(key, count) < count:
                self.counts[key], self._latest[key] = count, result
