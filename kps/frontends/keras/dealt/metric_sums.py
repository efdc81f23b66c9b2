"""Joins the metrics of workers that have each seen only their own rows.

After each join, every worker's metrics hold the whole job's state. So the loss of a worker costs
nothing that has been joined, and any one of them can save it.
"""

from typing import Any

import numpy as np

from kps.collectives import arrays
from kps.engine.arrays import Array
from kps.engine.library import Op
from kps.frontends.keras import internals, loss_log, merge_rules, metrics
from kps.frontends.keras.replica import replica_of
from kps.frontends.keras.step import Step
from kps.replica import sync
from kps.runtime import encoding


class MetricSums:
    """What one model's metrics have gained on this worker since the last join."""

    def __init__(self, step: Step) -> None:
        self._model, self._log = step.model, step.log
        self._base: dict[int, Any] = {}  # By the variable's id.
        self._calls: list[int] = []  # For each step since then, of the train or test function.
        self._rules: list[tuple[Any, str]] = []
        self._logs: list[tuple[loss_log.LossLog, list[Any]]] = []  # Each with its trackers.
        self._widths: list[int] = []

    def begin_step(self, state: sync.Snapshot) -> None:
        """Takes a copy of the metrics' variables, as they are before the step."""
        if not self._calls:
            self._base = {id(variable): value for variable, value in state}
        self._calls.append(0)

    def count_call(self) -> None:
        self._calls[-1] += 1
        self._log.after_steps(1)

    def drop_step(self) -> None:
        """Forgets the latest step. The caller puts the variables back."""
        del self._calls[-1:]
        self._log.keep_first(sum(self._calls))

    def forget(self) -> None:
        self._calls = []
        self._log.keep_first(0)

    def own(self) -> Array:
        """Returns the numbers that the workers are to add up."""
        if not self._calls:
            return np.zeros(0)
        if not self._logs:
            self._find()
        firsts = np.cumsum([0, *self._calls[:-1]])
        rows = [np.add.reduceat(loss_log.additive(log.rows()), firsts) for log, _ in self._logs]
        self._widths = [each.shape[1] for each in rows]
        gains = [_value(v) - self._base_of(v) for v, rule in self._rules if rule == "sum"]
        return np.concatenate([np.ravel(each) for each in (*rows, *gains)])

    def take(self, totals: Array) -> None:
        """Gives the metrics the joined state, from the workers' sum of `own`."""
        if not self._calls:
            return
        new, at = list[tuple[Any, Any]](), 0
        for (log, trackers), width in zip(self._logs, self._widths, strict=True):
            sums, at = totals[at : (end := at + width * len(self._calls))], end
            rows, lengths, losses, terms = loss_log.joined(sums.reshape(-1, width))
            weights = rows if log is self._log else lengths
            for tracker, values in zip(trackers, [losses, *terms.T], strict=False):
                new += [(tracker.total, (values * weights).sum()), (tracker.count, weights.sum())]
        for variable in (variable for variable, rule in self._rules if rule == "sum"):
            size = int(np.prod(variable.shape))
            new.append((variable, totals[at : at + size].reshape(variable.shape)))
            at += size
        values = [(variable, self._base_of(variable) + gain) for variable, gain in new]
        for op, name in ((Op.MAX, "max"), (Op.MIN, "min")):
            if chosen := [variable for variable, rule in self._rules if rule == name]:
                found = arrays.exchange(op, list(map(_value, chosen)), title="merging state")
                values += zip(chosen, found.values(), strict=True)
        sync.restore([(v, np.asarray(value, _dtype(v))) for v, value in values])
        self.forget()

    def _find(self) -> None:
        """Called after a step, which has built the metrics."""
        model, compiled = self._model, internals.compiled_loss(self._model)
        trackers = [internals.loss_tracker(model), *(compiled.metrics if compiled else ())]
        beside = [(self._log.beside(each), [each]) for each in merge_rules.own_functions(model)]
        self._logs = [(self._log, trackers), *(each for each in beside if len(each[0].rows()))]
        logged = [compiled, *(tracker for _, own in self._logs for tracker in own)]
        for metric in sync.without(merge_rules.metrics_of(model), logged):
            variables = merge_rules.variables_of(metric)
            rules = replica_of(model).merge_rules.of(metric) or ["sum"] * len(variables)
            metrics.require_known(metric, rules)
            self._rules += zip(variables, rules, strict=True)

    def _base_of(self, variable: Any) -> Array:
        return _value(self._base[id(variable)])


def _value(variable: Any) -> Array:
    return np.asarray(encoding.to_array(variable), float)


def _dtype(variable: Any) -> Any:
    return getattr(variable.dtype, "name", variable.dtype)
