"""One pass over the data that `loop.batches` was given, as batches that can be cut by rows."""

import copy
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kps.dealing import chance, sketches
from kps.dealing.walk import Batch
from kps.errors import ConfigError
from kps.runtime import encoding

Share = Callable[[int], tuple[int, int]]  # This worker's first and last row of so many.
_EXAMPLES_COMPARED = 4


class _Uncuttable(Exception):
    pass


def generators_of(data: Any) -> list[Any]:
    """Returns the torch generators that a loader has of its own."""
    sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
    found = (getattr(each, "generator", None) for each in (data, sampler))
    return list({id(each): each for each in found if hasattr(each, "initial_seed")}.values())


def open_pass(data: Any, seed: int, start: int, share: Share) -> Iterator[Batch]:
    """Draws from the global generators what one process would before its first batch.

    Later draws are from generators apart, so the batches do not depend on those of the steps.
    """
    torch = sys.modules.get("torch")
    if not (torch and _loading().is_indexed(data)):
        return map(_whole, itertools.islice(_begun(data, seed), start, None))
    if getattr(getattr(data.batch_sampler, "sampler", None), "num_replicas", 1) > 1:
        raise ConfigError(
            "kps.Loop divides each batch among the workers, so a DistributedSampler would divide "
            "the data twice.\n  Give it the loader of one process, with the whole job's batch size."
        )
    torch.empty((), dtype=torch.int64).random_(generator=data.generator)  # As its iterator does.
    numbered = itertools.islice(enumerate(map(list, _begun(data.batch_sampler, seed))), start, None)
    return _loaded(data, numbered, seed, share)


def _begun(items: Any, seed: int) -> Iterator[Any]:
    first = list(itertools.islice(iterator := iter(items), 1))
    return itertools.chain(first, chance.apart(iterator, seed))


def _loading() -> Any:
    return importlib.import_module("kps.frontends.torch.loading")


def _loaded(loader: Any, numbered: Iterator[Any], seed: int, share: Share) -> Iterator[Batch]:
    if not (first := list(itertools.islice(numbered, 1))):
        return
    loading, axes = _loading().Loading(loader, seed), None
    if not loading.is_by_rows:
        with chance.seeded(seed):
            examples = [loader.dataset[first[0][1][0]] for _ in range(5)]
            try:
                axes = _axes(loader.collate_fn(examples[:2]), loader.collate_fn(examples[2:]))
            except _Uncuttable:  # It joins its examples in another way, as graphs are joined.
                loading.is_by_rows = True
    looks = _looks_of(loader)

    def take(number: int, order: Any, loaded: list[Any], start: int, stop: int) -> Any:
        if loading.is_by_rows and (start, stop) != order[1:]:  # The deal has changed.
            loaded, order = [], order._replace(start=start, stop=stop)
        part = loaded.pop() if loaded else loading[number, order][2]  # A step may change it.
        return part if loading.is_by_rows else _cut(part, axes, slice(start, stop))

    for number, order, part in loading.in_turn(itertools.chain(first, numbered), share):
        evidence = np.concatenate([sketches.of([np.asarray(order.indices)]), looks])
        yield Batch(len(order.indices), functools.partial(take, number, order, [part]), evidence)


def _looks_of(loader: Any) -> Any:
    """Tells data sets apart that have the same indices, such as two random splits."""
    with chance.kept():
        indices = list(itertools.islice(range(len(loader)), _EXAMPLES_COMPARED))
        sampler = getattr(loader.batch_sampler, "sampler", None)
        is_counted = type(sampler).__name__ in ("RandomSampler", "SequentialSampler")
        seen = []
        for _ in range(2):
            chance.seed_all(0)
            examples = [loader.dataset[i] for i in indices] if is_counted else []
            seen.append(sketches.of([x for x in _leaves(examples) if _has_numbers(x)]))
    return seen[0] * ~sketches.differing(*seen)[:, None]  # Some are augmented with no seed.


def _whole(batch: Any) -> Batch:
    """Wraps a batch that every worker has read."""
    arrays = [leaf for leaf in _leaves(batch) if len(getattr(leaf, "shape", ()))]
    if len(lengths := {leaf.shape[0] for leaf in arrays}) != 1:
        shapes = [tuple(leaf.shape) for leaf in arrays]
        raise ConfigError(
            "kps.Loop cuts a batch along the first dimension of its arrays, but those of this one "
            f"have the shapes {shapes}.\n  Give each array one row for each example, or use a "
            "torch DataLoader over a data set with indices."
        )
    rows = int(lengths.pop())

    def axes(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: axes(item) for key, item in node.items()}
        if not isinstance(node, list | tuple):
            return 0 if len(getattr(node, "shape", ())) else None
        has_arrays = any(len(getattr(leaf, "shape", ())) for leaf in _leaves(node))
        return 0 if len(node) == rows and not has_arrays else list(map(axes, node))

    def take(start: int, stop: int) -> Any:
        return _cut(batch, axes(batch), slice(start, stop))

    return Batch(rows, take, sketches.of(list(filter(_has_numbers, arrays))))


def _axes(two: Any, three: Any) -> Any:
    """Finds where the rows lie in each part of a batch, from those of two and of three rows."""
    if isinstance(two, Mapping):
        return {key: _axes(two[key], three[key]) for key in two}
    if isinstance(two, list | tuple) and len(two) == len(three):
        return list(map(_axes, two, three))
    if not (hasattr(two, "shape") or isinstance(two, list | tuple)):
        if isinstance(two, str | int | float | None) and two == three:
            return None
        raise _Uncuttable
    shapes = [
        tuple(each.shape) if hasattr(each, "shape") else (len(each),) for each in (two, three)
    ]
    grown = {i: sizes for i, sizes in enumerate(zip(*shapes, strict=False)) if sizes[0] != sizes[1]}
    if list(grown.values()) == [(2, 3)] and not getattr(two, "is_sparse", False):
        return next(iter(grown))
    if shapes[0] == shapes[1] and np.array_equal(encoding.to_array(two), encoding.to_array(three)):
        return None
    raise _Uncuttable


def _cut(node: Any, axes: Any, rows: slice) -> Any:
    """Arrays are copied, since a step that is made again must find them unchanged."""
    if isinstance(axes, dict):
        made = copy.copy(node) if hasattr(node, "__setitem__") else dict(node)
        for key, own in axes.items():
            made[key] = _cut(node[key], own, rows)
        return made
    if isinstance(axes, list):
        items = [_cut(item, own, rows) for item, own in zip(node, axes, strict=True)]
        return getattr(node, "_make", type(node))(items)
    if axes is None:
        return node
    part = node[(*[slice(None)] * axes, rows)] if axes else node[rows]
    return part.clone() if hasattr(part, "clone") else copy.copy(part)


def _leaves(node: Any) -> Iterator[Any]:
    if not isinstance(node, Mapping | list | tuple):
        yield node
        return
    for item in node.values() if isinstance(node, Mapping) else node:
        yield from _leaves(item)


def _has_numbers(leaf: Any) -> bool:
    is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
    return isinstance(leaf, int | float) or (is_array and not getattr(leaf, "is_sparse", False))
