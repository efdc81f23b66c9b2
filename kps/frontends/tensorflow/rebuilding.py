"""Makes a `tf.data.Dataset` again: for any shard, and with a seed for each pass's shuffles."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kps.dealing import chance
from kps.frontends import shards
from kps.frontends.tensorflow import datasets, reshuffling

Cut = tuple[int, int, int]  # The shard, the number of shards, and the batch size.
_BATCHES = ("Batch", "ParallelBatch", "PaddedBatch")
# These cannot be moved past a shard, as those of `reshuffling.STEPS` can.
_AFTER_THE_SHARD: dict[str, Callable[[Any, Any], Any]] = {
    "Skip": lambda step, source: source.skip(step._count),
    "Take": lambda step, source: source.take(step._count),
}


class _FixedError(Exception):
    """A step would have to be made again, and cannot be."""


class Pipeline:
    """The steps of one dataset.

    Attributes:
        can_be_rebuilt: Whether a pass's order then follows from its seed.
        origin: What `kps.shard` has cut it from, if it can be rebuilt for any other shard.
        batch: The batch size, if that is chosen after the shard. Otherwise 0.
        seeds: Those that the script has given its shuffles.
        fixed: What its order depends on, besides the seed of a pass.
        counts: Those of its `take` and `skip` steps after the shard.
    """

    def __init__(self, dataset: Any) -> None:
        (options := tf.data.Options()).deterministic = True
        self._dataset, steps = dataset.with_options(options), list(datasets.steps_of(dataset))
        self.seeds = [seeds for seeds in datasets.seeds_in(dataset) if any(seeds)]
        cuts = [step for step in steps if shards.origin_of(step)]
        later = [step for step in steps if _is_after_cut(step, cuts)]
        shuffles = list({id(step): step for step in _of_kind(steps, "Shuffle")}.values())
        self._twins = [datasets.seeds_of(step) for step in shuffles]
        cached = {
            id(step) for cache in _of_kind(steps, "Cache") for step in datasets.steps_of(cache)
        }
        kept = [
            step for step in shuffles if id(step) in cached or not step._reshuffle_each_iteration
        ]
        self.fixed = [list(map(datasets.seeds_of, kept)), list(map(datasets.cores_behind, cuts))]
        self.counts = [int(step._count) for step in _of_kind(later, *_AFTER_THE_SHARD)]
        batches = _of_kind(later, *_BATCHES)
        self._resized: Any = (
            batches[0] if len(batches) == 1 and _can_resize(batches[0], steps) else None
        )
        self.batch = int(self._resized._batch_size) if self._resized is not None else 0
        self.can_be_rebuilt = not any(map(_shuffles_within, steps)) and self._works(None)
        is_cut = (
            self.can_be_rebuilt and _is_all_cut(dataset) and self._works((1, 2**40, self.batch))
        )
        self.origin = shards.origin_of(cuts[0]) if is_cut else None

    def passes(self, cut: Cut | None) -> Callable[[int], Any]:
        """Returns what makes a pass of that shard from its seed. None leaves the shard as it is."""
        made: dict[int, Any] = {}  # The steps that are the same in each pass, such as a cache.

        def again(step: Any, seed: int | None, path: str, is_uncut: bool) -> Any:
            if seed is not None and _is_reseeded(step):
                return build(step, seed, path, is_uncut)
            if id(step) not in made:
                made[id(step)] = build(step, None, path, is_uncut)
            return made[id(step)]

        def build(step: Any, seed: int | None, path: str, is_uncut: bool) -> Any:
            origin, kind = shards.origin_of(step), datasets.kind_of(step)
            if origin and origin.whole is not None:
                is_own = cut and cut[:2] == (int(step._index), int(step._num_shards))
                return step if not cut or is_own else origin.whole.shard(cut[1], cut[0])
            is_uncut |= bool(origin and cut)  # On one worker, `kps.shard` has only marked it.
            if is_uncut and cut and not reshuffling.is_reshuffled(step):
                return step.shard(cut[1], cut[0])
            if hasattr(step, "_impl"):  # A reader of files.
                return again(step._impl, seed, path, is_uncut)
            given = step._inputs()
            sources = [again(each, seed, f"{path}{i}", is_uncut) for i, each in enumerate(given)]
            if kind == "Shuffle" and step._reshuffle_each_iteration and seed is not None:
                return reshuffling.shuffle(step, sources[0], (seed, self._own_seed(step, path)))
            if kind == "Shuffle" and not any(datasets.seeds_of(step)):
                raise _FixedError  # Another dataset may rely on the order that it has drawn.
            if step is self._resized and cut and cut[2] != self.batch:
                return reshuffling.STEPS[kind](step, sources[0], cut[2])
            is_same = all(map(operator.is_, sources, given)) and not datasets.follows_cores(step)
            return step if is_same else _on(step, sources, is_uncut)

        return lambda seed: again(self._dataset, seed, "", False)

    def _own_seed(self, shuffle: Any, path: str) -> int:
        """Shuffles to which the script has given one seed, as for images and masks, stay alike."""
        seeds = datasets.seeds_of(shuffle)
        has_twin = any(seeds) and self._twins.count(seeds) > 1
        return chance.derived(self._twins.index(seeds) if has_twin else path) + 1

    def _works(self, cut: Cut | None) -> bool:
        try:
            self.passes(cut)(0)
        except _FixedError:
            return False
        return True


def _on(step: Any, sources: list[Any], is_uncut: bool) -> Any:
    kind, steps = datasets.kind_of(step), reshuffling.STEPS | ({} if is_uncut else _AFTER_THE_SHARD)
    if kind == "Zip" and not is_uncut:
        return tf.data.Dataset.zip(tf.nest.pack_sequence_as(step._datasets, sources))
    if kind not in steps or (kind == "Cache" and step._filename != ""):
        raise _FixedError
    return steps[kind](step, sources[0])


def _is_reseeded(step: Any) -> bool:
    kind = datasets.kind_of(step)
    is_own = kind == "Shuffle" and step._reshuffle_each_iteration
    return is_own or (kind != "Cache" and any(map(_is_reseeded, datasets.sources_of(step))))


def _of_kind(steps: list[Any], *kinds: str) -> list[Any]:
    return [step for step in steps if datasets.kind_of(step) in kinds]


def _is_after_cut(step: Any, cuts: list[Any]) -> bool:
    """On one worker the shard is still to be moved to before any shuffle, as on several."""

    def is_in(part: Any, whole: Any) -> bool:
        return any(each is part for each in datasets.steps_of(whole))

    is_moved = reshuffling.is_reshuffled(step) and any(is_in(step, cut) for cut in cuts)
    return is_moved or any(cut is not step and is_in(cut, step) for cut in cuts)


def _can_resize(batch: Any, steps: list[Any]) -> bool:
    """A function that comes later has been traced, and so keeps any fixed size of a batch."""
    later = itertools.takewhile(lambda step: step is not batch, steps)
    return not (batch._drop_remainder and any(step._functions() for step in later))


def _is_all_cut(step: Any) -> bool:
    sources = datasets.sources_of(step)
    return bool(shards.origin_of(step) or (sources and all(map(_is_all_cut, sources))))


def _shuffles_within(step: Any) -> bool:
    """Returns whether it takes its order from a random dataset that has no step of its own here."""
    graphs = (wrapper.function.graph for wrapper in step._functions())
    shuffles = any(op.type.startswith("Shuffle") for g in graphs for op in g.get_operations())
    return shuffles or datasets.kind_of(step) in ("Random", "ShuffleAndRepeat")
