"""A worker's part of a torch `Dataset` or `DataLoader`."""

import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data as utils

from kps.collectives import objects
from kps.collectives.identity import ByIdentity
from kps.errors import ConfigError
from kps.frontends import hooks, shards
from kps.runtime import session

_OPTIONS = (
    "batch_size num_workers collate_fn pin_memory drop_last timeout worker_init_fn "
    "multiprocessing_context generator prefetch_factor persistent_workers"
)
_TWICE = (
    "kps.shard has divided the data among the workers, and {} divides it again, so each epoch "
    "would train on only a part.\n  {}"
)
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
    if session.current().alone:
        return data
    is_loader = isinstance(data, utils.DataLoader)
    if is_loader:
        _check_loader(data)
    dataset = data.dataset if is_loader else data
    if not isinstance(dataset, utils.IterableDataset) and not session.current().forked:
        _check_same(dataset)
    if is_loader and not isinstance(dataset, utils.IterableDataset) and "keras" not in sys.modules:
        _warn_if_uneven(data)
    return shards.remembered(_of_loader if is_loader else _of_dataset, data)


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


def _of_loader(loader: Any) -> Any:
    part = _of_dataset(loader.dataset)
    return _like(loader, part, type(loader.sampler) is utils.RandomSampler and len(part) > 0)


def _like(loader: Any, dataset: Any, shuffles: bool) -> Any:
    options = {name: getattr(loader, name) for name in _OPTIONS.split()}
    return utils.DataLoader(dataset, shuffle=shuffles, **options)


def _of_dataset(dataset: Any) -> Any:
    rank, size = session.rank(), session.size()
    if isinstance(dataset, utils.IterableDataset):
        return _EveryNth(dataset, rank, size)
    _parts.setdefault(part := utils.Subset(dataset, range(rank, len(dataset), size)), True)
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


class _EveryNth(utils.IterableDataset):
    def __init__(self, whole: Any, rank: int, size: int) -> None:
        self._whole, self._rank, self._size = whole, rank, size

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._whole, self._rank, None, self._size)
