"""A worker's part of a torch `Dataset` or `DataLoader`."""

import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data as utils

from kps.collectives import objects
from kps.collectives.identity import ByIdentity
from kps.dealing import chance, sketches
from kps.errors import ConfigError
from kps.frontends import hooks, shards
from kps.ops.numpy.backend import flatten
from kps.runtime import session

_OPTIONS = (
    "batch_size num_workers collate_fn pin_memory drop_last timeout worker_init_fn "
    "multiprocessing_context generator prefetch_factor persistent_workers"
)
_TWICE = (
    "kps.shard has divided the data among the workers, and {} divides it again, so each epoch "
    "would train on only a part.\n  {}"
)
_COMPARED = 16  # Examples.
_parts: ByIdentity[bool] = ByIdentity()


def has_process_group() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized()  # type: ignore[no-any-return]


def refuse_second_division() -> None:
    """Raises before a step if a trainer has made a process group, and so divides the data too."""
    if (job := session.current()) in shards.dividing and has_process_group():
        who = "torch.distributed is initialised: the Hugging Face Trainer, Accelerate or Lightning"
        fix = (
            "Give such a trainer the whole data set, and leave out kps. In a loop of your own, "
            "remove the call of init_process_group."
        )
        raise job.fail(ConfigError(_TWICE.format(who, fix)))


def _refuse_part(plain: Any, sampler: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
    plain(sampler, dataset, *args, **kwargs)
    while isinstance(dataset, utils.Subset) and sampler.num_replicas > 1:
        if _parts.get(dataset):
            raise ConfigError(_TWICE.format("a DistributedSampler", "Remove one of the two."))
        dataset = dataset.dataset


hooks.patch(utils.DistributedSampler, "__init__", _refuse_part)


def takes(data: Any) -> bool:
    return isinstance(data, utils.Dataset | utils.DataLoader)


def shard(data: Any) -> Any:
    job, is_loader = session.current(), isinstance(data, utils.DataLoader)
    whole = data.dataset if is_loader else data
    looks = [] if isinstance(whole, utils.IterableDataset) else [str(identity(whole))]
    if job.alone:
        shards.remembered(whole, whole, looks)
        return data
    if is_loader:
        _check_loader(data)
    if looks and not job.forked:
        _check_same(whole)
    if is_loader and looks and "keras" not in sys.modules:
        _warn_if_uneven(data)
    part = _of_dataset(whole, job.rank, job.size)
    if isinstance(part, _EveryNth):
        part.first_seed = shards.shared_seed()
    shards.remembered(part, whole, looks)
    return _of_loader(data, part) if is_loader else part


def origin_of(loader: Any) -> shards.Origin | None:
    """Returns what its dataset was cut from, if the loader can be made again for another shard."""
    return shards.origin_of(loader.dataset) if _is_plain(loader) else None


def loader_again(loader: Any, index: int, count: int, batch_size: int) -> Any:
    """Returns it for that shard. It draws its order from the global generator."""
    origin = origin_of(loader)
    assert origin
    part = _of_dataset(origin.whole_of(loader.dataset), index, count)
    if isinstance(loader.dataset, _EveryNth):
        part.firsts = loader.dataset.firsts
    size = batch_size if loader.batch_size else None
    return _of_loader(loader, part, batch_size=size, generator=None)


def seed_of(loader: Any) -> int:
    return int((loader.generator or torch.default_generator).initial_seed())


def has_memory(loader: Any) -> bool:
    """Returns whether a pass may depend on more than the global generators."""
    has_generator = getattr(loader.sampler, "generator", None) is not None
    return has_generator or is_stream(loader) or not _is_plain(loader)


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, utils.IterableDataset)


def is_in_order(loader: Any) -> bool:
    """Returns whether a loader's batches are known to be its dataset's examples in order."""
    return _is_plain(loader) and type(loader.sampler) is utils.SequentialSampler


def some_batches(loader: Any, batches: range) -> Any:
    """Returns a loader for some batches of one that is in order."""
    each = loader.batch_size or 1
    rows = range(len(loader.dataset))[batches.start * each : batches.stop * each]
    return _like(loader, utils.Subset(loader.dataset, rows), shuffles=False)


def identity(dataset: Any) -> list[int]:
    """Describes only the choice of a dataset's examples, since they may be augmented at random."""
    own = [len(dataset)]
    while isinstance(dataset, utils.Subset):
        own.append(hash(tuple(map(int, dataset.indices))))
        dataset = dataset.dataset
    return own


def _is_plain(loader: Any) -> bool:
    sampler = loader.sampler
    is_plain = isinstance(loader.dataset, utils.IterableDataset)
    is_plain |= type(sampler) is utils.SequentialSampler
    if type(sampler) is utils.RandomSampler:
        is_plain = not sampler.replacement and len(sampler) == len(loader.dataset)
    has_own_batches = loader.batch_sampler is not None and not loader.batch_size
    return type(loader) is utils.DataLoader and is_plain and not has_own_batches


def _check_loader(loader: Any) -> None:
    if not _is_plain(loader):
        raise ConfigError(
            "kps.shard cannot divide a DataLoader that has a class or a sampler of its own.\n"
            "  Make it from kps.shard(dataset). One that has a DistributedSampler needs no "
            "kps.shard."
        )


def _warn_if_uneven(loader: Any) -> None:
    whole, size, rounded = (
        len(loader.dataset),
        session.size(),
        math.floor if loader.drop_last else math.ceil,
    )
    least, most = (
        rounded(rows / (loader.batch_size or 1))
        for rows in (whole // size, math.ceil(whole / size))
    )
    if least != most and session.rank() == 0:
        session.warn_once(
            f"Some workers have {most} batches of this loader and others {least}. If they train "
            f"on it, they must all stop after {least}: use itertools.islice(loader, "
            'kps.push_pull(len(loader), op="min")).'
        )


def _of_loader(loader: Any, part: Any, **changes: Any) -> Any:
    shuffles = type(loader.sampler) is utils.RandomSampler and len(part) > 0
    return _like(loader, part, shuffles, **changes)


def _like(loader: Any, dataset: Any, shuffles: bool, **changes: Any) -> Any:
    options = {name: getattr(loader, name) for name in _OPTIONS.split()}
    return utils.DataLoader(dataset, shuffle=shuffles, **options | changes)


def _of_dataset(dataset: Any, index: int, count: int) -> Any:
    if isinstance(dataset, utils.IterableDataset):
        return _EveryNth(dataset, index, count)
    _parts.setdefault(part := utils.Subset(dataset, range(index, len(dataset), count)), True)
    return part


def _check_same(dataset: Any) -> None:
    own = identity(dataset)
    for rank, theirs in objects.survey("kps.shard", own).items():
        if theirs != own:
            raise ConfigError(
                f"kps.shard needs the same data on every worker, but rank {rank} and rank "
                f"{session.rank()} have other lengths or subsets.\n  Give random_split a generator "
                "with the same seed everywhere. Data that is already this worker's own needs no "
                "kps.shard."
            )
    rows = range(0, own[0], own[0] // _COMPARED + 1)
    shards.check_examples(lambda: [a for i in rows for a in _arrays_in(dataset[i])], "examples")


def _arrays_in(example: Any) -> list[Any]:
    """Leaves out objects that have no numbers or text to compare."""
    leaves = flatten(example)[0]  # An image of PIL's has bands.
    plain = (x for x in leaves if np.isscalar(x) or hasattr(x, "dtype") or hasattr(x, "getbands"))
    return [
        x if torch.is_tensor(x) else np.asarray(x)
        for x in plain
        if not getattr(x, "is_sparse", False)
    ]


class _EveryNth(utils.IterableDataset, shards.SelfShuffling):
    """Under Keras, the stream is read with the same global generators on all workers.

    Attributes:
        firsts: For each array of an example, a checksum over the first ones of the latest pass.
    """

    first_seed = 0

    def __init__(self, whole: Any, index: int, count: int) -> None:
        self._whole, self._index, self._count = whole, index, count
        # A loader's processes read the one and write the other.
        self._pass, self.firsts = (
            torch.zeros(n, dtype=torch.int64).share_memory_() for n in (1, 8)
        )

    def begin_pass(self) -> None:
        self._pass += 1

    def looks(self) -> list[str]:
        return [str(each or "") for each in self.firsts.tolist()] if self.firsts.any() else []

    def __iter__(self) -> Iterator[Any]:
        process = getattr(utils.get_worker_info(), "id", 0)
        own = itertools.islice(self._all(notes=not process), self._index, None, self._count)
        number = int(self._pass)
        return chance.apart(own, self.first_seed, number, process) if number else own

    def _all(self, notes: bool) -> Iterator[Any]:
        stream, firsts = iter(self._whole), []
        for example in itertools.islice(stream, _COMPARED if notes else 0):
            firsts.append(sketches.of(_arrays_in(example))[:, sketches.VALUE].round(3).tolist())
            yield example
        if notes:
            self.firsts.zero_()
            for i, column in zip(range(len(self.firsts)), zip(*firsts, strict=False), strict=False):
                self.firsts[i] = hash(column) if len(set(column)) > 1 else 0
        yield from stream
