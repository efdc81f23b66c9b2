"""The sharded state among a `kps.Loop`'s objects. The rest of the loop's state leaves it out."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kps.errors import ConfigError
from kps.owners import moving
from kps.owners.state import Shards
from kps.runtime import session


class LoopShards:
    def __init__(self, given: Sequence[Any]) -> None:
        self._given = given
        self._dicts = [each for each in given if isinstance(each, dict)]
        self._held: list[Callable[[], None]] | None = None

    def find(self) -> dict[int, Shards]:
        """A torch optimizer's has that optimizer's place, and those of Optax follow."""
        job = session.current_if_any()
        if not (job and job.attendant):
            return {}
        found = self.of_torch()
        for place, shards in enumerate(
            dict.fromkeys(p.shards for p in self._parts()), len(self._given)
        ):
            found[place], shards.holders = shards, self._dicts
        return found

    def of_torch(self) -> dict[int, Any]:
        linked = (getattr(getattr(each, "_kps", None), "shards", None) for each in self._given)
        return {place: own for place, own in enumerate(linked) if own and own.is_divided}

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for shards in self.of_torch().values():
                stack.enter_context(shards.apart())
            yield

    def spread(self) -> None:
        """Gives each present worker its part. All of them call it."""
        was_held = self._held is not None
        self.put_back()
        for shards in self.find().values():
            moving.spread(shards)
        if was_held:
            self.hold()

    def hold(self) -> None:
        """Keeps a copy while the script is on its way to the job's step, and may make it anew."""
        self._held = [shards.copy() for shards in self.find().values()]
        self._earlier = list(self.find().values())

    def put_back(self) -> None:
        held, self._held = self._held, None
        if held is not None and self._earlier != list(self.find().values()):
            raise ConfigError(_MADE_ANEW)
        for restore in held or ():
            restore()

    def _parts(self) -> list[Any]:
        if not (module := sys.modules.get("kps.frontends.jax.sharded")):
            return []
        return list(module.parts_in([list(each.values()) for each in self._dicts]))


_MADE_ANEW = (
    "With shard_state, a kps.Loop that resumes or joins late cannot follow a script that makes the "
    "optimizer's state anew.\n  Use one Loop, with its own backup, for each state."
)
