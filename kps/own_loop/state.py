"""All that a `kps.Loop` keeps: the script's objects, its progress, and the random generators."""

import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kps.collectives import objects
from kps.dealing import chance
from kps.errors import MismatchError
from kps.own_loop import trees
from kps.own_loop.progress import Progress
from kps.own_loop.sharded import LoopShards
from kps.own_loop.trees import Flat
from kps.owners.state import Slot
from kps.runtime import session
from kps.training.drift import is_rounding

_DRIFTED = (
    "All of the state must stay the same on all workers. Take what it depends on from loop.step, "
    "loop.logs or kps.push_pull, and not from this worker's own rows or a count of your own."
)
_IN_JAX = " In JAX, wrap the outermost transformation in kps.DistributedOptimizer."


def drifted(name: str, rank: int) -> MismatchError:
    owner, _, path = name.partition("/")
    where = f"the {owner.partition(' ')[2]} that kps.Loop was given" if " " in owner else owner
    advice = _DRIFTED + _IN_JAX * ("optax" in sys.modules)
    return MismatchError(f"In {where}, {path} differs between rank 0 and rank {rank}.\n  {advice}")


class LoopState:
    """
    Args:
        may_repeat: Whether steps may be made again or skipped, after a loss or a resume.

    Attributes:
        torch: A `kps.frontends.torch.looping.Trainees`, if the script uses torch.
        has_counter: Whether the script has a count of its steps that outlasts a loss.
    """

    def __init__(self, given: Sequence[Any], may_repeat: bool) -> None:
        for each in given:
            is_stateful = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
            if not is_stateful and not isinstance(each, dict):
                raise TypeError(
                    "kps.Loop takes objects with state_dict and load_state_dict, or dicts, but got "
                    f"{each!r:.100}. Put arrays and numbers in a dict, and update that in the loop."
                )
        self._given, self.progress, self.may_repeat = list(given), Progress(), may_repeat
        self.has_counter = any(isinstance(each, dict) for each in given)
        self.lost_generators: dict[int, Any] = {}  # As `Progress.generators`, until they are set.
        self._before_step: Flat | None = None
        self.torch: Any = None
        if "torch" in sys.modules:
            looping = importlib.import_module("kps.frontends.torch.looping")
            self._given = list(map(looping.unwrapped, given))
            self.torch = looping.Trainees(self._given, may_repeat)
        self.shards = LoopShards(self._given)
        self.of_script()

    def of_script(self) -> Flat:
        """Its leaves are the script's own."""
        return trees.flattened(self._tree())

    def sketch(self) -> dict[str, float]:
        """Returns a number for each leaf that has any."""
        arrays = {name: trees.as_numbers(leaf) for name, leaf in self.of_script().leaves.items()}
        numeric = {name: a for name, a in arrays.items() if a.dtype.kind not in "OU"}
        return {name: float(np.abs(a).sum(dtype="float64")) for name, a in numeric.items()}

    def whole(self) -> Flat:
        """Returns a portable copy of all but the sharded state."""
        return trees.copied(trees.portable(trees.flattened(self._tree() | self._own())))

    def with_slots(self, slots: Mapping[int, Sequence[Slot]]) -> tuple[Any, dict[str, Any]]:
        """Returns the outline that `whole` would have with no sharding, and where the rest lies.

        Args:
            slots: For each of `shards.find`, those that any worker holds.
        """
        tree, places = self._tree(), {own: place for place, own in self.shards.find().items()}
        for place in self.shards.of_torch():
            state = tree[list(tree)[place]]["state"]
            for slot in slots[place]:
                key = slot.name.partition("/")[2]
                state.setdefault(slot.tensor, {})[key] = trees.Apart(place, slot)
        return trees.flattened(tree | self._own()).outline, {
            name: [
                leaf.place if isinstance(leaf, trees.Apart) else places[leaf.shards],
                leaf.slot.name,
            ]
            for name, leaf in trees.sharded_in(tree).items()
        }

    def sharded_names(self, names: Iterable[str]) -> set[str]:
        """Returns those of a checkpoint's leaves of which `load` takes only a part."""
        tree = self._tree()
        starts = tuple(f"{list(tree)[place]}/state/" for place in self.shards.of_torch())
        return {*trees.sharded_in(tree), *(name for name in names if name.startswith(starts))}

    def load(self, flat: Flat) -> None:
        """Sets whichever entries it has. Raises ValueError if they are of other objects."""
        own = self._tree()
        tree = trees.rebuilt(flat, own)
        if names := (tree.keys() ^ own.keys()) - {"progress", "chance", "gradients"}:
            raise ValueError(f"only one of the two has {' and '.join(sorted(names))}")
        for name, each in zip(own, self._given, strict=False):
            try:
                if isinstance(each, dict):
                    _load_dict(each, tree[name])
                else:
                    with self.shards.apart():
                        each.load_state_dict(tree[name])
            except (RuntimeError, KeyError) as error:
                raise ValueError(f"{name}: {error}") from error
        if self.torch:
            self.torch.set_gradients(tree.get("gradients", []))
        if "progress" in tree:
            self.progress = Progress(**tree["progress"])
            self.lost_generators = dict(self.progress.generators)
            chance.set_states(tree["chance"])

    def keep_for_undo(self) -> None:
        self._before_step = trees.copied(self.of_script(), self._before_step)
        for shards in self.shards.find().values():
            shards.begin_step()

    def end_step(self, commits: bool) -> None:
        for shards in self.shards.find().values():
            shards.end_step(commits)

    def undo(self) -> None:
        assert self._before_step
        self.load(self._before_step)

    def drop_undo(self) -> None:
        self._before_step = None

    def align(self, strictly: bool) -> None:
        """Gives all workers the script's objects as rank 0 has them. All of them call it.

        Args:
            strictly: Whether to end the job if they differ by more than rounding.
        """
        job = session.current()
        if job.alone:
            return
        own = trees.portable(flat := self.of_script())
        sums = objects.survey("the comparison of state", trees.checksums(own))
        names = dict.fromkeys(name for theirs in sums.values() for name in theirs)
        stale = [n for n in names if any(t.get(n) != sums[0].get(n) for t in sums.values())]
        if stale:
            leaves = {name: own.leaves[name] for name in stale if name in own.leaves}
            sent = objects.broadcast_object(Flat(own.outline, leaves) if job.rank == 0 else None)
            if differing := [n for n in stale if sums[job.rank].get(n) != sums[0].get(n)]:
                self._take(sent, own, flat if strictly else None, differing)
        if self.torch:
            self.torch.restart()

    def _take(self, sent: Flat, own: Flat, judged: Flat | None, names: list[str]) -> None:
        job = session.current()
        before = (
            {n: np.array(trees.as_numbers(judged.leaves.get(n))) for n in names} if judged else {}
        )
        try:
            self.load(Flat(sent.outline, own.leaves | sent.leaves))
        except ValueError as error:
            problem = f"The state of rank {job.rank} does not fit that of rank 0: {error}."
            advice = "Every worker must give kps.Loop the same objects."
            raise job.fail(MismatchError(f"{problem}\n  {advice}")) from None
        now = self.of_script().leaves if before else {}
        for name, value in before.items():
            theirs = trees.as_numbers(now.get(name))
            if value.shape != theirs.shape or not is_rounding(value, theirs):
                raise job.fail(drifted(name, job.rank))

    def _own(self) -> dict[str, Any]:
        return {"progress": vars(self.progress), "chance": chance.states()}

    def _tree(self) -> dict[str, Any]:
        with self.shards.apart():
            tree = {
                f"{i} {type(each).__name__}": each if isinstance(each, dict) else each.state_dict()
                for i, each in enumerate(self._given)
            }
        return tree | ({"gradients": self.torch.gradients()} if self.torch else {})


def _load_dict(own: dict[Any, Any], values: dict[Any, Any]) -> None:
    """A torch tensor keeps its identity, since an optimizer may hold it."""
    for key, value in values.items():
        before, after = (trees.flattened(each).leaves for each in (own.get(key), value))
        for name in before.keys() & after.keys():
            shapes = [tuple(getattr(each[name], "shape", ())) for each in (before, after)]
            if shapes[0] and shapes[1] and shapes[0] != shapes[1]:
                raise ValueError(f"its {key}/{name} has the shape {shapes[1]}, and not {shapes[0]}")
        if (
            before
            and before.keys() == after.keys()
            and all(hasattr(x, "copy_") for x in before.values())
        ):
            for name, tensor in before.items():
                tensor.data.copy_(after[name])
        else:
            own[key] = value
    for key in own.keys() - values.keys():
        del own[key]
