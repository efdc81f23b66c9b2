"""A worker's part of some arrays, and how any part follows a change of membership."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from kps.collectives import objects
from kps.collectives.identity import ByIdentity
from kps.errors import ConfigError
from kps.frontends import arrays
from kps.runtime import session
from kps.runtime.job import Job

KERAS_LOADERS = (
    "image_dataset_from_directory and Keras's other loaders shuffle at random unless you pass them "
    "seed=."
)
# By a part: what cuts it anew and, of an array, how it looked at first.
_origins: ByIdentity[tuple[Callable[[], Any], list[str]]] = ByIdentity()
# The jobs in which the script has called `kps.shard`.
dividing: weakref.WeakSet[Job] = weakref.WeakSet()


def shard(data: Any) -> Any:
    length_of(data, "kps.shard")
    if session.current().alone:
        return data
    check_same(arrays.fingerprints(data), "arrays")
    return arrays.map_arrays(functools.partial(remembered, _own_rows), data)


def length_of(data: Any, function: str) -> int:
    lengths = {_length(leaf, function) for leaf in arrays.leaves(data)}
    if len(lengths) != 1:
        raise ValueError(
            f"{function} needs arrays of one length, but got {sorted(lengths)}. A list of "
            "arrays counts as several inputs. If they are rows, put them in a tf.ragged.constant."
        )
    return lengths.pop()


def look_alike(ours: list[str], theirs: list[str]) -> bool:
    """One array in common shows the same order, though others may be augmented at random."""
    return ours == theirs or any(a and a == b for a, b in zip(ours, theirs, strict=False))


def remembered(cut: Callable[[Any], Any], whole: Any) -> Any:
    """The part that `cut` takes for the present membership."""
    part = cut(whole)
    if session.current().replay and part is not whole and type(part) not in (list, tuple, range):
        again = functools.partial(remembered, cut, whole)
        _origins.setdefault(part, (again, arrays.fingerprints(part)))
    return part


def cut_again(data: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments of `fit` for the present membership, or None if they cannot follow it."""
    cutters = {}
    for part in arrays.leaves(data):
        again, looks = _origins.get(part) or (None, None)
        if not again or looks != arrays.fingerprints(part):
            return None
        cutters[id(part)] = again
    return dict(arrays.map_arrays(lambda part: cutters[id(part)](), data))


def check_same(fingerprints: list[str], what: str) -> None:
    if session.current().forked:
        return
    reports = objects.survey("kps.shard", fingerprints)
    first = next(iter(reports.values()))
    reports[session.rank()] = fingerprints  # A newcomer is told what the first workers had.
    for rank, theirs in reports.items():
        if not look_alike(first, theirs):
            raise ConfigError(
                f"kps.shard needs the same data in the same order on every worker, but the {what} "
                f"on rank {rank} and on rank {min(reports)} differ.\n  Shard before you shuffle or "
                "split at random, or use the same seed for that everywhere. Data that is already "
                f"this worker's own needs no kps.shard. {KERAS_LOADERS}"
            )


def _own_rows(whole: Any) -> Any:
    return arrays.take_rows(whole, slice(session.rank(), None, session.size()))


def _length(leaf: Any, function: str) -> int:
    if not isinstance(leaf, list | tuple | range) and not len(getattr(leaf, "shape", ())):
        raise TypeError(
            f"{function} takes a tf.data.Dataset, a PyDataset, a torch Dataset or DataLoader, "
            f"arrays, lists or frames, but got a {type(leaf).__name__}. Slice a generator with "
            "itertools.islice(generator, kps.rank(), None, kps.size())."
        )
    return arrays.length(leaf)
