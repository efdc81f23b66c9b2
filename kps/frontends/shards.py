"""A worker's part of some arrays, and what `kps.shard` checks and remembers of any data."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kps.collectives import objects
from kps.collectives.identity import ByIdentity
from kps.dealing import chance, sketches
from kps.engine.arrays import Array
from kps.errors import ConfigError
from kps.frontends import arrays
from kps.frontends.optional import is_loader
from kps.runtime import asking, encoding, session
from kps.runtime.job import Job

KERAS_LOADERS = (
    "image_dataset_from_directory and Keras's other loaders shuffle at random unless you pass them "
    "seed=."
)
_DIFFERENT = (
    "kps.shard needs the same data in the same order on every worker, but the %s on rank %d and on "
    "rank %d differ.\n  Sort what comes from a set or a directory listing. Shard before you "
    "shuffle or split at random, or use the same seed for that everywhere. Data that is already "
    f"this worker's own needs no kps.shard. {KERAS_LOADERS}"
)
_RESHUFFLED = (
    "The data that kps.shard has divided is in another order on rank %d than on rank %d, so their "
    "shards overlap.\n  It shuffles itself with a generator of its own: give that the same seed on "
    "every worker, and draw nothing else from it. And pass it to Keras on all workers or on none."
)


class Origin(NamedTuple):
    """What `kps.shard` has cut a part from.

    Attributes:
        whole: None if the part is the whole, as on one worker.
        workers: The script's number of workers then.
        generation: The job's then.
        looks: Describes the whole, for `look_alike`.
        rows: Those of the whole that an array's part has, and `checksum` is of them.
    """

    whole: Any
    workers: int
    generation: object
    looks: list[str]
    rows: slice | None = None
    checksum: int = 0

    def whole_of(self, part: Any) -> Any:
        return part if self.whole is None else self.whole


class SelfShuffling:
    """A part of data that may put itself in another order for each pass."""

    def begin_pass(self) -> None:
        """Called on all workers alike, before each pass that `fit` or `evaluate` makes."""

    def looks(self) -> list[str]:
        """Describes the whole data's latest order. Empty if that is not known."""
        raise NotImplementedError


_origins: ByIdentity[Origin] = ByIdentity()
# The jobs in which the script has called `kps.shard`.
dividing: weakref.WeakSet[Job] = weakref.WeakSet()


def shard(data: Any) -> Any:
    length_of(data, "kps.shard")
    job, looks = session.current(), iter(check_same(data, "arrays"))

    def own_rows(whole: Any) -> Any:
        rows = None if job.alone else slice(job.rank, None, job.size)
        part = arrays.take_rows(whole, rows) if rows else whole
        return remembered(part, whole, [next(looks)], rows)

    parts = arrays.map_arrays(own_rows, data)
    return data if job.alone else parts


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


def remembered(part: Any, whole: Any, looks: list[str], rows: slice | None = None) -> Any:
    """Returns `part`, of whose siblings `fit` may then make any."""
    if type(part) not in (list, tuple, range):
        when = asking.known_size(), session.current().generation
        checksum = arrays.checksum(part) if rows else 0
        origin = Origin(None if part is whole else whole, *when, looks, rows, checksum)
        _origins.setdefault(part, origin)
    return part


def origin_of(part: Any) -> Origin | None:
    """Returns None also for an array that the script has changed since, or whose whole it has."""
    if (origin := _origins.get(part)) and origin.rows:
        both = part, arrays.take_rows(origin.whole, origin.rows)
        return origin if all(arrays.checksum(each) == origin.checksum for each in both) else None
    return origin


def check_same(data: Any, what: str) -> list[str]:
    """Returns the fingerprints of some arrays, once all workers have been found to have them."""
    looks = arrays.fingerprints(data)
    if session.current().forked:  # Its parent has compared the data, or will.
        return looks
    reports = objects.survey("kps.shard", looks)
    for rank, theirs in reports.items():  # A newcomer is told what the first workers had.
        if not look_alike(looks, theirs):
            raise ConfigError(_DIFFERENT % (what, rank, session.rank()))
    if any(theirs != reports[0] for theirs in reports.values()):
        # An array that is augmented has other rows, and not the same ones in another order.
        own = arrays.unordered_fingerprints(data)
        for rank, theirs in objects.survey("kps.shard", own).items():
            pairs = zip(looks, reports.get(rank, looks), own, theirs, strict=False)
            if any(a != b and bag and bag == other for a, b, bag, other in pairs):
                raise ConfigError(_DIFFERENT % (what, rank, session.rank()))
    return looks


def check_examples(load: Callable[[], list[Any]], what: str) -> None:
    """Compares the arrays that `load` returns, but for those that it augments in its own way."""
    if session.current().forked or session.current().alone:
        return
    once, again = (_sketch(load) for _ in range(2))
    is_steady = ~sketches.differing(once, again) if once.shape == again.shape else np.zeros(0, bool)
    for rank, (theirs, also) in objects.survey("kps.shard", (once, is_steady)).items():
        if (
            len(is_steady)
            and len(also)
            and (
                once.shape != theirs.shape
                or (sketches.differing(once, theirs) & is_steady & also).any()
            )
        ):
            raise ConfigError(_DIFFERENT % (what, rank, session.rank()))


def shared_seed() -> int:
    """Returns the same number on all workers. It follows from the script's seed, if any."""
    own = chance.derived(encoding.digest(np.random.get_state()))
    return own if session.current().forked else objects.survey("kps.shard", own)[0]


def begin_pass(data: Any) -> None:
    if isinstance(part := _dataset_in(data), SelfShuffling):
        part.begin_pass()


def compare_orders(data: Any, is_whole: bool) -> None:
    """Ends the job if sharded data has shuffled itself differently. All present workers call it.

    Args:
        is_whole: Whether this worker has read the latest pass to its end.
    """
    if isinstance(part := _dataset_in(data), SelfShuffling):
        reports = objects.survey("the order of the data", part.looks() if is_whole else [])
        known = {rank: theirs for rank, theirs in reports.items() if theirs}
        for rank in (rank for rank in known if not look_alike(known[min(known)], known[rank])):
            raise session.current().fail(ConfigError(_RESHUFFLED % (rank, min(known))))


def _dataset_in(data: Any) -> Any:
    return data.dataset if is_loader(data) else data


def _sketch(load: Callable[[], list[Any]]) -> Array:
    with chance.seeded():
        return sketches.of(load())


def _length(leaf: Any, function: str) -> int:
    if not isinstance(leaf, list | tuple | range) and not len(getattr(leaf, "shape", ())):
        raise TypeError(
            f"{function} takes a tf.data.Dataset, a PyDataset, a torch Dataset or DataLoader, "
            f"arrays, lists or frames, but got a {type(leaf).__name__}. Slice a generator with "
            "itertools.islice(generator, kps.rank(), None, kps.size())."
        )
    return arrays.length(leaf)
