"""Calls a `PyDataset`'s hooks as Keras does, also for the epochs that a worker has missed."""

from typing import Any

from kps.dealing import chance

REWIND, BEGIN, END = range(3)


class Calendar:
    """Each call has a seed that is the same on all workers.

    Args:
        epoch: The first, or None if the data is rewound before each one, as in validation.
    """

    def __init__(self, dataset: Any, epoch: int | None) -> None:
        self._dataset, self._rewinds, self._next = dataset, epoch is None, (epoch or 0, REWIND)

    def go_to(self, epoch: int, point: int, seed: int) -> None:
        """Makes all calls up to and with that one."""
        while self._dataset is not None and (due := self._next) <= (epoch, point):
            is_end, first = due[1] == END, REWIND if self._rewinds else BEGIN
            self._next = (due[0] + 1, first) if is_end else (due[0], due[1] + 1)
            with chance.seeded(seed, *due):
                (self._dataset.on_epoch_begin if due[1] == BEGIN else self._dataset.on_epoch_end)()
