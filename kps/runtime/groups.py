"""Some of the workers, as the members of a collective."""

import operator
from collections.abc import Iterable

from kps.control.messages import name_in
from kps.errors import KpsError
from kps.runtime import session


def present_workers() -> list[str]:
    """Returns the keys of this generation's workers, by rank."""
    return generation.workers if (generation := session.current().generation) else []


class Group:
    """Some of the job's workers. `kps.group` makes one.

    `kps.rank() in group` tells whether this worker is a member, and `len(group)` counts them.
    """

    # What the engine is told: ranks, none for all workers, or None for this host's.
    native: tuple[int, ...] | None = ()
    # Only where not all workers make its calls. It is the same on them all, in every generation.
    key = ""

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' ranks in the job, rising."""
        return tuple(range(session.size()))

    def rank(self) -> int:
        """Returns this worker's number among the members, from 0."""
        return self.place_of(session.rank(), "This worker's rank")

    def __len__(self) -> int:
        return len(self.ranks)

    def __bool__(self) -> bool:
        return True

    def __contains__(self, rank: object) -> bool:
        return rank in self.ranks

    def __repr__(self) -> str:
        return f"group {list(self.ranks)}"

    def place_of(self, rank: int, what: str = "root_rank") -> int:
        if (rank := operator.index(rank)) not in (ranks := self.ranks):
            among = f"the job's ranks are 0 to {len(ranks) - 1}"
            raise ValueError(
                f"{what} is {rank}, but {among if self is EVERYONE else f'that is not in {self}'}."
            )
        return ranks.index(rank)


class _ThisHost(Group):
    """The workers that share memory with this one, whichever those are when an exchange starts."""

    native = None

    @property
    def ranks(self) -> tuple[int, ...]:
        peers, job = session.current().plan.peers, session.current()
        return tuple(rank for rank in range(job.size) if peers[rank].host == peers[job.rank].host)


class Chosen(Group):
    """Follows its members through changes of their ranks.

    Args:
        workers: Only where workers may be lost: the generation's keys, by rank.
    """

    def __init__(self, ranks: Iterable[int], workers: list[str] | None = None) -> None:
        self._ranks = tuple(ranks)
        self._members = workers and [workers[rank] for rank in self._ranks]
        self.key = str(self._members or self._ranks)

    @property
    def ranks(self) -> tuple[int, ...]:
        if not self._members:
            return self._ranks
        return tuple(rank for rank, key in enumerate(present_workers()) if key in self._members)

    @property
    def native(self) -> tuple[int, ...]:  # type: ignore[override]
        self.require_whole()
        return self.ranks

    def require_whole(self) -> None:
        if self._members and len(self.ranks) < len(self._members):
            lost = ", ".join(name_in(key) for key in self._members if key not in present_workers())
            raise KpsError(
                f"The group that was made of ranks {list(self._ranks)} has lost {lost}.\n  A "
                "worker that comes back is no member. Make the group again, on all workers."
            )


EVERYONE, THIS_HOST = Group(), _ThisHost()
