"""A torch `DataLoader` as a `Source`. Each worker loads only its own examples."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils import data as utils

from kps.dealing import chance, sketches
from kps.dealing.walk import Batch
from kps.frontends.keras.dealt.sources import Input, Share, Stream, leaves_of, whole

_OPTIONS = "num_workers pin_memory timeout worker_init_fn multiprocessing_context prefetch_factor"


def source_of(loader: Any, share: Share) -> Input:
    is_indexed = not isinstance(loader.dataset, utils.IterableDataset)
    if is_indexed and loader.batch_sampler is not None and type(loader) is utils.DataLoader:
        return _Loader(loader, share)
    return Stream(loader, len(loader) if is_indexed else None)


class _Order(NamedTuple):
    """The examples of one batch, and those that this worker is to load."""

    indices: list[Any]
    start: int
    stop: int


class _Loading(utils.Dataset):
    """Loads the examples of an `_Order`, each with a seed of its own."""

    def __init__(self, loader: Any, seed: int) -> None:
        self._dataset, self._collate, self._seed = loader.dataset, loader.collate_fn, seed
        # A function of the script's may pad to the longest example, or mix them.
        self.is_by_rows = loader.collate_fn is utils.default_collate

    def __getitem__(self, numbered: tuple[int, _Order]) -> tuple[int, _Order, Any]:
        number, order = numbered
        examples = []
        with chance.kept():
            for row in range(order.start, order.stop):
                chance.seed_all(chance.derived(self._seed, number, row))
                examples.append(self._dataset[order.indices[row]])
            return number, order, self._collate(examples) if examples else None


def _as_it_is(item: Any) -> Any:
    return item


class _Loader(Input):
    is_indexed = True

    def __init__(self, loader: Any, share: Share) -> None:
        self._loader, self.length = loader, len(loader)
        self._first: list[Any] | None = None
        self._share = share

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        # A sampler with a generator of its own must draw as much as it does on the other workers.
        return self._load(chance.apart(self._numbered(start), seed), seed)

    def first(self, seed: int) -> Batch | None:
        if self._first is None:
            self._first = next(chance.apart(self._numbered(0), seed), (0, []))[1]
        order = _Order(self._first, 0, 0)
        return _batch(_Loading(self._loader, seed), 0, order, None) if self._first else None

    def evidence(self, first: Batch) -> Any:
        once, again = (leaves_of(first.take(0, first.rows)) for _ in range(2))
        noisy = sketches.differing(sketches.of(once), sketches.of(again))
        stable = [
            np.zeros(1) if differs else leaf for leaf, differs in zip(once, noisy, strict=True)
        ]
        return np.array([len(self._loader.dataset)]), stable

    def _numbered(self, start: int) -> Iterator[tuple[int, list[Any]]]:
        for number, indices in itertools.islice(enumerate(self._loader.batch_sampler), start, None):
            yield number, list(indices)

    def _load(self, numbered: Iterator[tuple[int, Any]], seed: int) -> Iterator[Batch]:
        loading = _Loading(self._loader, seed)

        def orders() -> Iterator[tuple[int, _Order]]:
            for number, indices in numbered:
                own = self._share(len(indices)) if loading.is_by_rows else (0, len(indices))
                yield number, _Order(indices, *own)

        if not (first := list(itertools.islice(wanted := orders(), 1))):
            return
        options = {name: getattr(self._loader, name) for name in _OPTIONS.split()}
        sampler = itertools.chain(first, wanted)
        loader = utils.DataLoader(loading, None, sampler=sampler, collate_fn=_as_it_is, **options)
        with chance.seeded(seed):
            loaded = iter(loader)
        yield from itertools.starmap(functools.partial(_batch, loading), loaded)


def _batch(loading: _Loading, number: int, order: _Order, part: Any) -> Batch:
    take = functools.partial(_take, loading, number, order, part)
    return Batch(len(order.indices), take, np.asarray(order.indices))


def _take(loading: _Loading, number: int, order: _Order, part: Any, start: int, stop: int) -> Any:
    if not order.start <= start < stop <= order.stop:  # The deal has changed since it was loaded.
        first, last = (start, stop) if loading.is_by_rows else (0, len(order.indices))
        _, order, part = loading[number, _Order(order.indices, first, last)]
    return whole(part).take(start - order.start, stop - order.start)
