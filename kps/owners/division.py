"""Who owns which values of an optimizer's tensors. It is a pure function of sizes and hosts."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from kps.runtime import encoding

Range = tuple[int, int]
# A tensor is cut if it would take its owner this far past an even share.
_SLACK = 1.02
# Or if it is more than this part of a share. Between hosts, a bucket that one worker owns would
# leave the others' links idle. On one host, a whole tensor needs no copy of its owner's part.
_MOST_ON_ONE_HOST, _MOST_BETWEEN_HOSTS = 1 / 2, 1 / 64


@encoding.message
class Item(NamedTuple):
    """One tensor that an optimizer updates.

    Attributes:
        cost: The bytes of its state.
        may_cut: Whether each of its values is updated apart from the others.
        kind: Each kind is divided on its own, as trained and frozen tensors must be.
    """

    shape: tuple[int, ...]
    cost: int
    may_cut: bool
    kind: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Span(NamedTuple):
    """Some values of a flattened tensor. `second` is -1 where they have only one owner."""

    start: int
    stop: int
    owner: int
    second: int


class Division:
    """The spans of every tensor, as one worker sees them.

    Args:
        hosts: By rank, the number of the worker's host.
        rank: That of this worker, or None if it holds nothing.
        members: Names the workers. It differs wherever their ranks do.
    """

    def __init__(
        self,
        items: Sequence[Item],
        hosts: Sequence[int],
        rank: int | None,
        has_seconds: bool = False,
        members: str = "",
    ) -> None:
        self.items, self.rank, self.members = list(items), rank, members
        seconds = seconds_of(hosts) if has_seconds else [-1] * len(hosts)
        self.spans: list[list[Span]] = [[] for _ in items]
        self.crosses_hosts = len(set(hosts)) > 1
        most = _MOST_BETWEEN_HOSTS if self.crosses_hosts else _MOST_ON_ONE_HOST
        for kind in {item.kind for item in items}:
            own = {i: item for i, item in enumerate(items) if item.kind == kind and item.size}
            for i, start, stop, owner in _divided(own, len(hosts), most):
                self.spans[i].append(Span(start, stop, owner, seconds[owner]))
        self._held = [self.held_by(rank, i) for i in range(len(items))]

    def held_by(self, rank: int | None, i: int) -> list[Range]:
        """The values of tensor `i` that a worker holds, in the order in which it keeps them."""
        return [span[:2] for span in self.spans[i] if rank in (span.owner, span.second)]

    def held(self, i: int) -> list[Range]:
        return self._held[i]

    def count(self, i: int) -> int:
        return sum(stop - start for start, stop in self._held[i])

    def is_cut(self, i: int) -> bool:
        return len(self.spans[i]) > 1

    def owned(self, i: int) -> list[Range]:
        """Where, among the values that this worker keeps, those lie whose first owner it is."""
        found, at = [], 0
        for span in self.spans[i]:
            if span.owner == self.rank:
                found.append((at, at + span.stop - span.start))
            at += (span.stop - span.start) * (self.rank in (span.owner, span.second))
        return found


def seconds_of(hosts: Sequence[int]) -> list[int]:
    """Gives each rank a partner on another host, if there is one. They share that load evenly."""
    sizes = collections.Counter(hosts)
    order = sorted(range(len(hosts)), key=lambda rank: (-sizes[hosts[rank]], hosts[rank], rank))
    most, count = max(sizes.values()), len(hosts)
    if most == count:
        return [(rank + 1) % count if count > 1 else -1 for rank in range(count)]
    # Where one host has more than half of the workers, the others take several each.
    places = [most + i % (count - most) if i < most else (i + most) % count for i in range(count)]
    if 2 * most > count:
        places[most:] = range(count - most)
    partners = dict(zip(order, (order[place] for place in places), strict=True))
    return [partners[rank] for rank in range(count)]


def _divided(items: dict[int, Item], workers: int, most: float) -> list[tuple[int, int, int, int]]:
    """Returns each span's tensor, start, stop and owner.

    Whole tensors go round in the order of the layers, so that any few of them use all links.
    """
    loads, even = [0.0] * workers, sum(item.cost for item in items.values()) / workers
    spans, large = [], []
    fixed = sorted((i for i in items if not items[i].may_cut), key=lambda i: -items[i].cost)
    for i in [*fixed, *(i for i in items if items[i].may_cut)]:
        item, owner = items[i], loads.index(min(loads))
        if item.may_cut and (item.cost > even * most or loads[owner] + item.cost > even * _SLACK):
            large.append(i)
        else:
            loads[owner] += item.cost
            spans.append((i, 0, item.size, owner))
    for i in large:
        item, start = items[i], 0
        room = [max(even - load, 0) for load in loads]
        room = room if any(room) else [1] * workers
        for owner in range(workers):
            stop = round(item.size * sum(room[: owner + 1]) / sum(room))
            if stop > start:
                spans.append((i, start, stop, owner))
                loads[owner] += item.cost * (stop - start) / item.size
            start = stop
    return spans
