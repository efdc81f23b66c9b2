"""Turns each worker's metrics and logs into those of all the data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kps.collectives import arrays
from kps.collectives.objects import survey
from kps.engine.library import Op
from kps.errors import ConfigError, MismatchError
from kps.frontends.keras import merge_rules
from kps.frontends.keras.loss_log import Feed, LossLog
from kps.frontends.keras.merge_rules import HOOK, UNKNOWN
from kps.frontends.keras.replica import KerasReplica
from kps.replica.interface import Logs
from kps.runtime import encoding, session

_OPS = {"sum": Op.SUM, "mean": Op.SUM, "only_first_replica": Op.SUM, "max": Op.MAX, "min": Op.MIN}


@encoding.message
class _Report(NamedTuple):
    steps: int
    metrics: list[str]
    log_shapes: list[tuple[int, int]]  # For each of a loss log's family, as `LossLog.shape`,
    log_feeds: list[dict[int, list[Feed]]]  # and as `LossLog.feeds`.
    sources: dict[str, list[str | int]]


def plain(logs: Mapping[str, Any] | None) -> Logs:
    """The numbers in `logs`, in a form that can be sent."""
    values = {name: encoding.to_array(value) for name, value in _flat(logs or {}).items()}
    numbers = {name: a for name, a in values.items() if a.dtype.kind not in "OSUT"}
    return {name: float(a) if a.ndim == 0 else a for name, a in numbers.items()}


def _flat(logs: Mapping[str, Any]) -> Logs:
    """A metric's result may be a dict, whose entries Keras logs in its place."""
    parts = (_flat(v) if isinstance(v, Mapping) else {name: v} for name, v in logs.items())
    return {name: value for part in parts for name, value in part.items()}


def check(replica: KerasReplica) -> None:
    """After a step: refuses a metric that could not be merged, before an epoch is spent on it."""
    for metric in merge_rules.metrics_of(replica.model):
        _require_known(metric, replica.merge_rules.of(metric) or [])


def merge(replica: KerasReplica, log: LossLog | None, logs: Logs, steps: int) -> Logs:
    """All present workers call this. It leaves the merged state in each one's metrics.

    Args:
        logs: What Keras would log on this worker.
        steps: How many this worker has made since its metrics were reset.
    """
    model, own, family = replica.model, plain(logs), log.family() if log else []
    report = _Report(
        steps,
        [type(metric).__name__ for metric in merge_rules.metrics_of(model)],
        [each.shape() for each in family],
        [each.feeds() for each in family],
        _sources(model, log, own) if steps else {},
    )
    reports = survey("merging metrics", report)
    active = {rank: theirs for rank, theirs in reports.items() if theirs.steps} or reports
    if any(theirs.metrics != report.metrics for theirs in reports.values()):
        lists = "".join(f"\n  rank {r}: {', '.join(t.metrics)}" for r, t in reports.items())
        raise session.current().fail(MismatchError(f"The workers' metrics differ.{lists}"))

    last_losses: list[float] = []
    everywhere = len({len(theirs.log_shapes) for theirs in reports.values()}) == 1
    for i, each in enumerate(family if everywhere and len(active) > 1 else ()):
        ways = _in_common([theirs.log_feeds[i] for theirs in active.values()])
        joined = each.join({rank: theirs.log_shapes[i] for rank, theirs in reports.items()}, ways)
        last_losses = joined if each is log else last_losses
    _merge_states(replica, list(active))

    results = _flat(model.get_metrics_result())
    sources = _in_common([theirs.sources for theirs in active.values()])
    names = dict.fromkeys(name for theirs in active.values() for name in theirs.sources)
    known = {name: results[source] for name, source in sources.items() if source in results}
    if len(active) == 1:  # Its logs are right as they are, whatever its metrics keep.
        known = {}
    if len(known) < len(names):  # Else a custom step has logged values of its last batch.
        own |= {n: last_losses[s] for n, s in sources.items() if last_losses and n not in known}
        most = max(theirs.steps for theirs in reports.values())
        values = {name: value for name, value in own.items() if name not in known and steps == most}
        lasts = survey("merging logs", values).values()
        for name in names.keys() - known.keys():
            if found := [theirs[name] for theirs in lasts if name in theirs]:
                known[name] = np.mean(found, axis=0)
    merged = {**_flat(logs), **{name: known[name] for name in names if name in known}}
    # In the model's order, which is the order of the list that `evaluate` returns.
    return {n: merged[n] for n in results} if merged.keys() == results.keys() else merged


def _sources(model: Any, log: LossLog | None, logs: Logs) -> dict[str, list[str | int]]:
    """For each logged value: the metrics, and then the calls of `compute_loss`, that gave such."""
    results = plain(model.get_metrics_result())
    found: dict[str, list[str | int]] = {}
    for name, value in logs.items():
        named = sorted(results.items(), key=lambda item: item[0] != name)
        losses = enumerate(log.last_losses() if log else ())
        candidates: list[tuple[str | int, Any]] = [*named, *losses]
        found[name] = [source for source, other in candidates if _same(value, other)]
    return found


def _same(value: Any, other: Any) -> bool:
    alike = np.shape(value) == np.shape(other)
    return alike and bool(np.allclose(value, other, rtol=1e-6, atol=0, equal_nan=True))


def _in_common(choices: Sequence[Mapping[Any, list[Any]]]) -> dict[Any, Any]:
    """For each key, the first choice that every worker has."""
    return {
        key: shared[0]
        for key, own in choices[0].items()
        if (shared := [x for x in own if all(x in theirs.get(key, ()) for theirs in choices)])
    }


def _merge_states(replica: KerasReplica, active: list[int]) -> None:
    """`active` are the ranks that have made a step."""
    rank, metrics = session.rank(), merge_rules.metrics_of(replica.model)
    own = [replica.merge_rules.of(metric) if len(active) > 1 else None for metric in metrics]
    reports = survey("how metrics merge", own).values()
    parts: dict[Op, list[tuple[Any, Any, Any]]] = {}
    for i, metric in enumerate(metrics):
        variables, state = merge_rules.variables_of(metric), merge_rules.state_of(metric)
        if hasattr(metric, HOOK):
            states = survey(f"merging {type(metric).__name__}", state)
            getattr(metric, HOOK)([states[other] for other in active])
            continue
        rules = next((theirs[i] for theirs in reports if theirs[i] is not None), None)
        _require_known(metric, rules or [])
        if not rules:  # At most one worker had data, or the steps do not use it.
            rules = ["only_first_replica" if len(active) == 1 else "sum"] * len(variables)
        empty = _empty_state(metric) if "sum" in rules else state
        for variable, rule, value, start in zip(variables, rules, state, empty, strict=True):
            base = start if rule == "sum" else 0
            part = value.astype("float64") - base
            if rule == "mean":
                part = part / len(active) * (rank in active)
            elif rule == "only_first_replica":
                part = part if rank == active[0] else np.zeros_like(part)
            parts.setdefault(_OPS[rule], []).append((variable, np.asarray(part), base))
    for op, entries in parts.items():
        totals = arrays.exchange(op, [part for _, part, _ in entries], title="merging state")
        for (variable, _, base), total in zip(entries, totals.values(), strict=True):
            variable.assign(keras.ops.cast(total + base, variable.dtype))


def _empty_state(metric: Any) -> merge_rules.State:
    """A sum need not start at zero."""
    state = merge_rules.state_of(metric)
    metric.reset_state()
    empty = merge_rules.state_of(metric)
    merge_rules.assign(metric, state)
    return empty


def _require_known(metric: Any, rules: Sequence[str]) -> None:
    if UNKNOWN not in rules:
        return
    pairs = zip(merge_rules.variables_of(metric), rules, strict=False)
    names = ", ".join(variable.name for variable, rule in pairs if rule == UNKNOWN)
    raise session.current().fail(
        ConfigError(
            f"kps cannot merge the metric {metric.name!r} ({type(metric).__name__}) over the "
            f"workers: its state{names and f' in {names}'} is no sum, maximum or minimum kept in "
            f"variables.\n  Give it a method `{HOOK}(self, states)` that assigns the merged state. "
            "`states` has, for each worker, the values of the metric's variables. Or compute it on "
            "one worker, in an `evaluate` with no kps callback."
        )
    )
