"""A `tf.data.Dataset` as a `Source`. Where it can, a worker maps only its own examples."""

import functools
from collections.abc import Iterator
from typing import Any

from kps.dealing.walk import Batch
from kps.frontends.keras.dealt.sources import Input, Share, TfData, leaves_of, whole
from kps.frontends.tensorflow import late_maps


def source_of(dataset: Any, share: Share) -> Input:
    maps = late_maps.of(dataset)
    return _Mapped(maps, share) if maps else TfData(dataset)


class _Mapped(TfData):
    def __init__(self, maps: late_maps.LateMaps, share: Share) -> None:
        super().__init__(maps.batches())
        self._maps, self._share = maps, share

    def open(self, seed: int, start: int) -> Iterator[Batch]:
        self._maps.want(*self._share(self._maps.size))
        return map(self._batch, self._elements())

    def evidence(self, first: Batch) -> Any:
        return super().evidence(first), first.take(0, first.rows)

    def _batch(self, element: Any) -> Batch:
        self._maps.want(*self._share(self._maps.size))
        early = element[0]
        return Batch(len(leaves_of(early)[0]), functools.partial(self._take, *element), early)

    def _take(self, early: Any, first: int, last: int, rows: Any, start: int, stop: int) -> Any:
        if not first <= start < stop <= last:  # The deal has changed, or the batch is short.
            first, rows = start, self._maps.load(early, start, stop)
        return whole(rows).take(start - first, stop - first)
