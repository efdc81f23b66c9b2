"""Loads only some examples of each batch of a torch `DataLoader`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils import data as utils

from kps.dealing import chance

_OPTIONS = "num_workers pin_memory timeout worker_init_fn multiprocessing_context prefetch_factor"


def is_indexed(loader: Any) -> bool:
    return (
        type(loader) is utils.DataLoader
        and not isinstance(loader.dataset, utils.IterableDataset)
        and loader.batch_sampler is not None
    )


class Order(NamedTuple):
    """The examples of one batch, and those that this worker is to load."""

    indices: list[Any]
    start: int
    stop: int


class Loading(utils.Dataset):
    """Loads the examples of an `Order`, each with a seed of its own."""

    def __init__(self, loader: Any, seed: int) -> None:
        self._dataset, self._collate, self._seed = loader.dataset, loader.collate_fn, seed
        self._options = {name: getattr(loader, name) for name in _OPTIONS.split()}
        # A function of the script's may pad to the longest example, or mix them.
        self.is_by_rows = loader.collate_fn is utils.default_collate

    def __getitem__(self, numbered: tuple[int, Order]) -> tuple[int, Order, Any]:
        number, order = numbered
        examples = []
        with chance.kept():
            for row in range(order.start, order.stop):
                chance.seed_all(chance.derived(self._seed, number, row))
                examples.append(self._dataset[order.indices[row]])
            return number, order, self._collate(examples) if examples else None

    def in_turn(
        self, numbered: Iterator[tuple[int, Any]], share: Callable[[int], tuple[int, int]]
    ) -> Iterator[tuple[int, Order, Any]]:
        """Loads ahead as the loader would. `share` tells which of so many rows are wanted."""

        def orders() -> Iterator[tuple[int, Order]]:
            for number, indices in numbered:
                own = share(len(indices)) if self.is_by_rows else (0, len(indices))
                yield number, Order(indices, *own)

        if not (first := list(itertools.islice(wanted := orders(), 1))):
            return
        sampler = itertools.chain(first, wanted)
        options, self._options = self._options, {}  # Its processes may be sent this object.
        loader = utils.DataLoader(self, None, sampler=sampler, collate_fn=_as_it_is, **options)
        with chance.seeded(self._seed):
            loaded = iter(loader)
        yield from loaded


def _as_it_is(item: Any) -> Any:
    return item
