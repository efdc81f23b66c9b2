"""A torch `DataLoader` as a `Source`. Each worker loads only its own examples."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils import data as utils

from kps.dealing import chance, sketches
from kps.dealing.walk import Batch
from kps.frontends.keras.dealt.sources import Input, Share, Stream, leaves_of, whole
from kps.frontends.torch.loading import Loading, Order, is_indexed


def source_of(loader: Any, share: Share) -> Input:
    if is_indexed(loader):
        return _Loader(loader, share)
    is_stream = isinstance(loader.dataset, utils.IterableDataset)
    return Stream(loader, None if is_stream else len(loader))


class _Loader(Input):
    is_indexed = True

    def __init__(self, loader: Any, share: Share) -> None:
        self._loader, self.length = loader, len(loader)
        self._first: list[Any] | None = None
        self._share = share

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        # A sampler with a generator of its own must draw as much as it does on the other workers.
        loading, numbered = Loading(self._loader, seed), chance.apart(self._numbered(start), seed)
        loaded = loading.in_turn(numbered, self._share)
        return itertools.starmap(functools.partial(_batch, loading), loaded)

    def first(self, seed: int) -> Batch | None:
        if self._first is None:
            self._first = next(chance.apart(self._numbered(0), seed), (0, []))[1]
        order = Order(self._first, 0, 0)
        return _batch(Loading(self._loader, seed), 0, order, None) if self._first else None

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


def _batch(loading: Loading, number: int, order: Order, part: Any) -> Batch:
    take = functools.partial(_take, loading, number, order, part)
    return Batch(len(order.indices), take, np.asarray(order.indices))


def _take(loading: Loading, number: int, order: Order, part: Any, start: int, stop: int) -> Any:
    if not order.start <= start < stop <= order.stop:  # The deal has changed since it was loaded.
        first, last = (start, stop) if loading.is_by_rows else (0, len(order.indices))
        _, order, part = loading[number, Order(order.indices, first, last)]
    return whole(part).take(start - order.start, stop - order.start)
