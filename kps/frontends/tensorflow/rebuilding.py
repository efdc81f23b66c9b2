"""Makes a `tf.data.Dataset` again: for any shard, and with a seed for each pass's shuffles."""

import itertools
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
        kept_seeds: Those of the shuffles whose order is the same in each pass.
    """

    def __init__(self, dataset: Any) -> None:
        (options := tf.data.Options()).deterministic = True
        self._dataset, steps = dataset.with_options(options), list(datasets.steps_of(dataset))
        shuffles = [step for step in steps if datasets.kind_of(step) == "Shuffle"]
        self.seeds = [seeds for seeds in datasets.seeds_in(dataset) if any(seeds)]
        caches = (step for step in steps if datasets.kind_of(step) == "Cache")
        cached = {id(step) for cache in caches for step in datasets.steps_of(cache)}
        kept = (s for s in shuffles if id(s) in cached or not s._reshuffle_each_iteration)
        self.kept_seeds = list(map(datasets.seeds_of, kept))
        origins = [origin for step in steps if (origin := shards.origin_of(step))]
        batches = [s for s in steps if datasets.kind_of(s) in _BATCHES and _is_after_cut(s)]
        self._resized: Any = (
            batches[0] if len(batches) == 1 and _can_resize(batches[0], steps) else None
        )
        self.batch = int(self._resized._batch_size) if self._resized is not None else 0
        self.can_be_rebuilt = not any(map(_shuffles_within, steps)) and self._works(None)
        is_cut = (
            self.can_be_rebuilt and _is_all_cut(dataset) and self._works((1, 2**40, self.batch))
        )
        self.origin = origins[0] if is_cut else None

    def passes(self, cut: Cut | None) -> Callable[[int], Any]:
        """Returns what makes a pass of that shard from its seed. None leaves the shard as it is."""
        made: dict[int, Any] = {}  # The steps that are the same in each pass, such as a cache.

        def again(step: Any, seed: int | None, is_uncut: bool) -> Any:
            if id(step) in made:
                return made[id(step)]
            result = build(step, seed, is_uncut)
            if seed is None or not _is_reseeded(step):
                made[id(step)] = result
            return result

        def build(step: Any, seed: int | None, is_uncut: bool) -> Any:
            if hasattr(step, "_impl") and not shards.origin_of(step):  # A reader of files.
                return again(step._impl, seed, is_uncut)
            origin, kind = shards.origin_of(step), datasets.kind_of(step)
            if origin and origin.whole is not None:
                is_own = cut and cut[:2] == (int(step._index), int(step._num_shards))
                return step if not cut or is_own else origin.whole.shard(cut[1], cut[0])
            is_uncut |= bool(origin and cut)  # On one worker, `kps.shard` has only marked it.
            if is_uncut and cut and not reshuffling.is_reshuffled(step):
                return step.shard(cut[1], cut[0])
            own_seed = None if kind == "Cache" or seed is None else chance.derived(seed)
            sources = [again(each, own_seed, is_uncut) for each in step._inputs()]
            if kind == "Shuffle" and step._reshuffle_each_iteration and seed is not None:
                return reshuffling.shuffle(step, sources[0], (seed, 1))
            if kind == "Shuffle" and not any(datasets.seeds_of(step)):
                raise _FixedError  # Another dataset may rely on the order that it has drawn.
            is_resized = step is self._resized and cut and cut[2] != int(step._batch_size)
            if not is_resized and all(a is b for a, b in zip(sources, step._inputs(), strict=True)):
                return step
            if is_resized and cut:
                return reshuffling.STEPS[kind](step, sources[0], cut[2])
            return _on(step, sources, is_uncut)

        return lambda seed: again(self._dataset, seed, False)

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
    return is_own or (kind != "Cache" and any(map(_is_reseeded, step._inputs())))


def _is_after_cut(step: Any) -> bool:
    return any(shards.origin_of(each) for each in datasets.steps_of(step))


def _can_resize(batch: Any, steps: list[Any]) -> bool:
    """A function that comes later has been traced, and so keeps any fixed size of a batch."""
    later = itertools.takewhile(lambda step: step is not batch, steps)
    return not (batch._drop_remainder and any(step._functions() for step in later))


def _is_all_cut(step: Any) -> bool:
    sources = step._inputs()
    return bool(shards.origin_of(step) or (sources and all(map(_is_all_cut, sources))))


def _shuffles_within(step: Any) -> bool:
    """Returns whether it takes its order from a random dataset that has no step of its own here."""
    graphs = (wrapper.function.graph for wrapper in step._functions())
    shuffles = any(op.type.startswith("Shuffle") for g in graphs for op in g.get_operations())
    return shuffles or datasets.kind_of(step) in ("Random", "ShuffleAndRepeat")
