"""Keeps each batch's losses, so that an epoch's can be that of one process on the joined batches.

Keras logs a mean over steps, and each step's loss is a ratio of sums over all workers. No sum that
a worker keeps alone gives that, and validation makes no exchange in a step. So a step writes a row
into a variable, which is emptied now and then, and the workers add their rows up at the end.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kps.collectives import arrays
from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.frontends.keras import internals, merge_rules
from kps.frontends.keras.backends import Rows, native
from kps.frontends.keras.replica import KerasReplica, has_plain_step
from kps.runtime import session

_STEPS_BETWEEN_READS = 256
_MOST_CALLS = 8  # Of `compute_loss`, in one step.
# A row has the batch's rows, the length of a loss that is not reduced, and the loss. Then for each
# term come its count, its factor in the loss, and its value.
_ROWS, _LENGTH, _LOSS, _TERMS = range(4)
_IRREGULAR = (
    "The steps or the workers differ in their loss terms, or a step calls compute_loss more than "
    f"{_MOST_CALLS} times. So kps cannot join the workers' losses into that of one process.\n  "
    "Make the same calls of add_loss in every step, with zero for a term that does not apply."
)


# How a tracker gets the loss: from which call of a step, and whether weighted by rows.
Feed = tuple[int, bool]


class LossLog:
    """Of a model's loss or, given a `metric`, of what its function returns for a whole batch.

    Attributes:
        is_on: False for the optimizers that keep the plain mean, in their logs too.
        steps: How many have been made since it was restarted.
    """

    def __init__(self, model: Any, step: str, metric: Any = None) -> None:
        self._model, self._step, self._metric = model, step, metric
        self.is_on, self.tracker = True, internals.loss_tracker(model)
        self._beside: dict[int, LossLog] = {}
        self._buffer: Rows | None = None
        self._extent = (0, 0)
        self._calls, self._unread_steps, self.steps = 1, 0, 0
        self._is_fresh = self._is_regular = True
        self._rows: list[Array] = []
        self._before: dict[int, tuple[float, float]] = {}

    def record(
        self, call: int, rows: Tensor, loss: Tensor, terms: Sequence[tuple[Tensor, Tensor, Tensor]]
    ) -> None:
        """`terms` has each one's count, factor and value. Of several values, the mean counts."""
        length = native.rows_in(loss) if len(loss.shape) else 0
        numbers = [rows, length, loss, *(number for term in terms for number in term)]
        if self._is_fresh:
            self._is_fresh, self._calls = False, 1
            capacity = _MOST_CALLS * (_STEPS_BETWEEN_READS + self._model.steps_per_execution)
            if self._extent != (shape := (capacity, len(numbers))):
                self._buffer, self._extent = native.Rows(*shape), shape
        self._calls = max(self._calls, call + 1)
        self._is_regular &= len(numbers) == self._extent[1] and call < _MOST_CALLS
        if self._is_regular and self._buffer:
            self._buffer.append(numbers)

    def renew(self) -> None:
        """For a step that may be traced afresh, and then have other terms."""
        self._read()
        self._is_fresh = self._is_regular = True

    def beside(self, metric: Any) -> "LossLog":
        return self._beside.setdefault(id(metric), LossLog(self._model, self._step, metric))

    def family(self) -> list["LossLog"]:
        return [self, *map(self.beside, merge_rules.own_functions(self._model))]

    def restart(self) -> None:
        """Forgets all rows. What the trackers hold by now stays as it is."""
        for log in self.family():
            log._read()
            log._rows, log.steps = [], 0
            log._before = {id(tracker): _state_of(tracker) for tracker in log._trackers()}

    def keep_first(self, steps: int) -> None:
        self.steps = steps
        for log in self.family():
            log._read()
            if log._rows and len({rows.shape[1] for rows in log._rows}) == 1:
                log._rows = [np.concatenate(log._rows)[: steps * log._calls]] if steps else []

    def drop_rows(self) -> None:
        """Forgets the rows that have been read."""
        self._rows, self.steps = [], 0

    def after_steps(self, count: int) -> None:
        self.steps += count
        self._unread_steps += count
        if self._unread_steps >= _STEPS_BETWEEN_READS:
            for log in self.family():
                log._read()

    def rows(self) -> Array:
        """Returns the rows so far, or ends the job if they differ in their terms."""
        if (width := self.shape()[1]) < 0:
            raise session.current().fail(ConfigError(_IRREGULAR))
        return np.concatenate([np.zeros((0, width)), *self._rows])

    def shape(self) -> tuple[int, int]:
        """Its rows and their width. That is 0 where it has none, and -1 where they are no use."""
        self._read()
        count = sum(map(len, self._rows))
        widths = {rows.shape[1] for rows in self._rows}
        if not self.is_on or not self._is_regular or len(widths) > 1:
            self._rows = []
            return 0, -1 if self.is_on else 0
        return count, max(widths, default=0)

    def feeds(self) -> dict[int, list[Feed]]:
        """By a tracker's position: the ways of feeding it the loss that explain what it holds."""
        model, found = self._model, {}
        for i, tracker in enumerate(self._trackers() if self._rows else ()):
            held = np.subtract(_state_of(tracker), self._before.get(id(tracker), (0, 0)))
            ways = [(call, by_rows) for by_rows in (False, True) for call in range(self._calls)]
            found[i] = [way for way in ways if _close(held, self._own_sums(*way))]
            if tracker is self.tracker and has_plain_step(model, self._step):
                found[i] = [(0, True)]
        return found

    def last_losses(self) -> list[float]:
        """Of each call of the last step."""
        return list(np.concatenate(self._rows)[-self._calls :, _LOSS]) if self._rows else []

    def join(self, shapes: dict[int, tuple[int, int]], feeds: dict[int, Feed]) -> list[float]:
        """Rewrites the trackers, so that their sum over these workers is one process's state.

        Returns:
            The `last_losses` of that process, on the worker that made the most steps.
        """
        count = max(rows for rows, _ in shapes.values())
        widths = {width for _, width in shapes.values() if width}
        if len(widths) > 1 or -1 in widths:
            raise session.current().fail(ConfigError(_IRREGULAR))
        if not widths or not count:
            return []
        own = np.concatenate([np.zeros((0, widths.pop())), *self._rows])
        sums = np.pad(additive(own), [(0, count - len(own)), (0, 0)])
        sums = arrays.exchange(Op.SUM, [sums], title="merging losses")[0]
        rows, lengths, losses, values = joined(sums)

        updates = {}
        for i, tracker in enumerate(self._trackers()):
            if i in feeds:
                call, by_rows = feeds[i]
                weights = rows if by_rows else lengths
                updates[tracker] = (losses * weights, weights, slice(call, None, self._calls))
        compiled = None if self._metric else internals.compiled_loss(self._model)
        for tracker, term in zip(compiled.metrics if compiled else (), values.T, strict=False):
            updates[tracker] = (term * rows, rows, slice(None))
        keeps = session.rank() == max(shapes, key=lambda rank: shapes[rank][0])
        for tracker, (totals, weights, steps) in updates.items():
            total, weight = self._before.get(id(tracker), (0, 0))
            tracker.total.assign(total + (totals[steps].sum() if keeps else 0))
            tracker.count.assign(weight + (weights[steps].sum() if keeps else 0))
        return list(losses[-self._calls :])

    def _trackers(self) -> list[Any]:
        if self._metric:
            return [self._metric]
        return [metric for metric in self._model.metrics if type(metric) is keras.metrics.Mean]

    def _own_sums(self, call: int, by_rows: bool) -> tuple[float, float]:
        rows = np.concatenate(self._rows)[call :: self._calls]
        weights = rows[:, _ROWS] if by_rows else np.maximum(rows[:, _LENGTH], 1)
        # In float32 and in order, so that they round as the tracker's did.
        totals = np.cumsum([[0, 0], *zip(rows[:, _LOSS] * weights, weights, strict=True)], 0, "f")
        return totals[-1, 0], totals[-1, 1]

    def _read(self) -> None:
        self._unread_steps = 0
        if self._buffer and len(rows := self._buffer.drain()):
            self._rows.append(rows)


def log_of(replica: KerasReplica, step: str) -> LossLog:
    """It lasts as long as the trackers do, which is until the model is compiled again."""
    log: LossLog | None = replica.loss_logs.get(step)
    if not log or log.tracker is not internals.loss_tracker(replica.model):
        log = replica.loss_logs[step] = LossLog(replica.model, step)
    return log


def _state_of(tracker: Any) -> tuple[float, float]:
    return float(tracker.total.numpy()), float(tracker.count.numpy())


def _close(held: Any, sums: tuple[float, float]) -> bool:
    return bool(np.allclose(held, sums, rtol=2e-5, atol=0, equal_nan=True))


def additive(own: Array) -> Array:
    """Rows that can be summed over the workers: see `joined`."""
    rows, lengths, losses = own[:, :_TERMS].T
    counts, factors, values = (own[:, _TERMS + i :: 3] for i in range(3))
    with np.errstate(invalid="ignore"):
        # What is left is regularisers, and the script's own terms.
        rest = np.where(np.isfinite(losses), losses - (factors * values).sum(axis=1), losses)
        weights = np.where(np.isinf(counts), 1, counts)
        columns = [rows, lengths, rest * rows, counts, weights * values]
        return np.column_stack([*columns, weights * values * factors])


def joined(sums: Array) -> tuple[Array, Array, Array, Array]:
    """For each step: its rows, the length of its loss, that loss, and the value of each term."""
    rows, lengths, rest = sums[:, :3].T
    counts, values, parts = sums[:, 3:].reshape(len(sums), 3, sums.shape[1] // 3 - 1).swapaxes(0, 1)
    divisors = np.where(np.isinf(counts), 1, counts)
    losses = rest / np.maximum(rows, 1) + (parts / divisors).sum(axis=1)
    return rows, np.maximum(lengths, 1), losses, values / divisors
