"""Joins the metrics of workers that have each seen only their own rows.

After each join, every worker's metrics hold the whole job's state. So the loss of a worker costs
nothing that has been joined, and any one of them can save it.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kps.collectives import arrays
from kps.engine.arrays import Array
from kps.engine.library import Op
from kps.frontends.keras import doubts, internals, loss_log, merge_rules
from kps.frontends.keras.dealt.backends import native
from kps.frontends.keras.replica import replica_of
from kps.frontends.keras.step import Step
from kps.replica import sync
from kps.runtime import encoding


class MetricSums:
    """What one model's metrics have gained on this worker since the last join."""

    def __init__(self, step: Step) -> None:
        self._model, self._log = step.model, step.log
        self._base: dict[int, Any] = {}  # By the variable's id.
        self._before: sync.Snapshot = []  # The latest step.
        self._calls: list[int] = []  # For each step since then, of the train or test function.
        self._by_rule: dict[str, list[Any]] = {"sum": [], "max": [], "min": []}
        self._logs: list[tuple[loss_log.LossLog, list[Any]]] = []  # Each with its trackers.
        self._widths: list[int] = []
        self._start = np.zeros(0)  # What `_added` held at the last join.

    def begin_step(self, state: sync.Snapshot) -> None:
        """Takes a copy of the metrics' variables, as they are before the step."""
        if not self._calls:
            self._base = {id(variable): value for variable, value in state}
        self._calls.append(0)
        self._before = state

    def repeat_step(self) -> None:
        """Goes back to the beginning of the latest step."""
        if not self._logs:
            self._find()
        # As arrays, since a step on JAX uses up what the variables hold.
        sync.restore([(v, np.array(encoding.to_array(value))) for v, value in self._before])
        self.drop_step()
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
        rows = [self._by_step(log, n) for (log, _), n in zip(self._logs, self._widths, strict=True)]
        self._start = _joined_up(self._base[id(variable)] for variable in self._added)
        summed = _joined_up(self._read_summed())
        gains = summed - self._start[len(self._start) - len(summed) :]
        return _joined_up([*rows, gains])

    def take(self, totals: Array) -> None:
        """Gives the metrics the joined state, from the workers' sum of `own`."""
        if not self._calls:
            return
        gains = []
        for (log, trackers), width in zip(self._logs, self._widths, strict=True):
            sums, totals = totals[: (end := width * len(self._calls))], totals[end:]
            rows, lengths, losses, terms = loss_log.joined(sums.reshape(-1, width))
            weights = rows if log is self._log else lengths
            for values in [losses, *terms.T][: len(trackers)]:
                gains += [(values * weights).sum(), weights.sum()]
            log.drop_rows()
        values = [self._start + np.concatenate([gains, totals])]
        for op, rule in ((Op.MAX, "max"), (Op.MIN, "min")):
            if own := [_joined_up([variable]) for variable in self._by_rule[rule]]:
                values += arrays.exchange(op, own, title="merging state").values()
        self._assign(np.concatenate(values))
        self._calls = []

    def _by_step(self, log: loss_log.LossLog, width: int) -> Array:
        sums = np.zeros((len(self._calls), width))
        if any(self._calls):
            steps = np.repeat(np.arange(len(sums)), self._calls)
            np.add.at(sums, steps, loss_log.additive(log.rows()))
        return sums

    def _find(self) -> None:
        """Called after a step, which has built the metrics."""
        model, compiled = self._model, internals.compiled_loss(self._model)
        trackers = [internals.loss_tracker(model), *(compiled.metrics if compiled else ())]
        beside = [(self._log.beside(each), [each]) for each in merge_rules.own_functions(model)]
        terms = (self._log.rows().shape[1] - 3) // 3
        self._logs = [
            (self._log, trackers[: 1 + terms]),
            *(each for each in beside if len(each[0].rows())),
        ]
        self._widths = [loss_log.additive(log.rows()).shape[1] for log, _ in self._logs]
        logged = [compiled, *(tracker for _, own in self._logs for tracker in own)]
        for metric in sync.without(merge_rules.metrics_of(model), logged):
            variables = merge_rules.variables_of(metric)
            rules = replica_of(model).merge_rules.of(metric) or ["sum"] * len(variables)
            for variable, rule in zip(variables, rules, strict=True):
                if rule not in self._by_rule:
                    doubts.report(f"the metric {metric.name!r}", "")
                self._by_rule[rule].append(variable)
        trackers = [tracker for _, own in self._logs for tracker in own]
        self._added = [v for each in trackers for v in (each.total, each.count)]
        self._added += self._by_rule["sum"]
        self._assign = native.assigner(self._added + self._by_rule["max"] + self._by_rule["min"])
        self._read_summed = native.copier(self._by_rule["sum"])


def _joined_up(values: Iterable[Any]) -> Array:
    return np.concatenate([(), *map(encoding.to_array, values)], axis=None, dtype=float)
