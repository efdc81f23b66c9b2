"""Notices when the workers' parameters have drifted apart, whatever the cause.

A parameter is summed up on its own device in a few numbers, in one pass over its memory. Workers
compare those before the first step, every `PERIOD` steps, and when the script ends.
"""

import collections
import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kps.collectives import objects, tensors
from kps.collectives.request import Tensor
from kps.errors import MismatchError
from kps.frontends.torch import internals
from kps.frontends.torch.variables import Variable
from kps.runtime import session
from kps.runtime.groups import EVERYONE, Group
from kps.runtime.job import Job

PERIOD = 100
# For each parameter: its dtype and shape, by how much rounding may change it, and its projections.
Summary = list[tuple[str, float, list[float]]]

_TITLE = "the comparison of weights"
_WIDTH = 251  # A prime, so that no layer's rows line up with the columns that are summed.
_DIRECTIONS = np.random.default_rng(0).standard_normal((_WIDTH, 3))
_MOST_ENDED = 16
_AT_THE_START = (
    "Call kps.broadcast_variables(model.state_dict()) before the first step, and list the "
    "parameters in the same order on every worker."
)
_LATER = (
    "Something other than the averaged gradients has changed them: a learning rate that follows a "
    "worker's own loss, a change by hand on only some workers, a gradient written through a slice "
    "of its `data`, or steps that a worker has missed, as after join. Decide by values from "
    "kps.push_pull, and make each change on all workers."
)
_MAX_NORM = (
    "An Embedding with max_norm does this too, as it changes only the rows that its worker reads: "
    "leave that out, and renormalise all rows after each step."
)
_UNWRAPPED = (
    "Their optimizer is not wrapped, so each worker has trained alone. Wrap it in "
    'kps.DistributedOptimizer. If they are to differ, put "kps_local": True in their parameter '
    "group."
)


def compare(
    variables: Sequence[Any],
    name: str,
    arrivals: Sequence[int] | None,
    rates: Sequence[Any] = (),
    group: Group = EVERYONE,
) -> None:
    """Fails the job if the workers' `variables` differ. It removes differences of rounding.

    Args:
        arrivals: Only before the first step: the positions in the order of their first gradients.
        rates: The learning rates, which are named if they differ too.
    """
    names = [each.name for each in variables]
    own = _summary([each.value for each in variables]), [float(rate) for rate in rates]
    reports = objects.survey(
        _TITLE, json.dumps([*own, arrivals is not None and [names, arrivals]]), name, group
    )
    summaries, all_rates, orders = (
        {rank: json.loads(report)[i] for rank, report in reports.items()} for i in range(3)
    )
    advice = _LATER if arrivals is None else _AT_THE_START
    first, other = min(reports), max(reports, key=lambda r: all_rates[r] != all_rates[min(reports)])
    if first != other:
        advice = (
            f"So do their learning rates: {all_rates[other][:4]} and {all_rates[first][:4]}. Give "
            "every worker the same, and step a schedule by a loss from kps.push_pull."
        )
    _require_alike(summaries, names, f"{advice} {_MAX_NORM}" if first == other else advice)
    if all(orders.values()):
        _require_one_order(orders, summaries[first])
    if len(set(map(json.dumps, summaries.values()))) > 1:  # Processors differ in their rounding.
        tensors.broadcast_variables(variables, first, name=name or None, group=group)


class Trainee:
    """The parameters of one optimizer, which are compared once more when the script ends."""

    def __init__(self, optimizer: Any, variables: list[Any], is_wrapped: bool) -> None:
        self._ledger = ledger = _ledgers.get(job := session.current()) or _Ledger(job)
        self.variables, self.is_wrapped, self._steps = variables, is_wrapped, 0
        self._first_seen = self._last_seen = ledger.wrapped_steps
        self._smallest = min(
            (v.value for v in variables), key=lambda p: (p.grad is None, p.numel())
        )
        self._stamp: tuple[int, Tensor] | None = None
        # What the script does to the parameters between steps, as by clamping them: how much that
        # adds to their versions, and whether it has ever changed the sample.
        self._usual_versions = {0}
        self._alters_sample: Any = False
        self._early: Any = None  # Stands in at the end, if the script has loaded other weights.
        shapes = hash((is_wrapped, *(tuple(each.shape) for each in variables)))
        ledger.ordinals[shapes] += 1
        self.key = f"{shapes} {ledger.ordinals[shapes]}"
        # A script that trains in a function has dropped its model by the time that it ends.
        self._finalizer = weakref.finalize(optimizer, self.end)
        self._finalizer.atexit = False  # type: ignore[misc]  # The stubs do not know the property.
        ledger.live[self.key] = self

    @property
    def is_current(self) -> bool:
        return self._ledger is _ledgers.get(session.current()) and self._finalizer.alive

    def note_changes(self) -> None:
        """Called before a step. The same changes after the last step are a part of training."""
        with internals.as_plain_tensors():
            if self._stamp and _are_alike(now := self._sample(), self._stamp[1]):
                self._usual_versions.add(self._versions() - self._stamp[0])
                self._alters_sample = (now != self._stamp[1]).any() | self._alters_sample

    def stepped(self) -> None:
        self._ledger.wrapped_steps += self.is_wrapped
        self._steps, self._last_seen = self._steps + 1, self._ledger.wrapped_steps
        self.stamp()
        if self.is_wrapped:
            return
        if self._steps < PERIOD and self._steps.bit_count() == 1:
            self._early = self._report()
        elif self._steps % PERIOD == 0:
            self._early = None
            # In a poll, since one worker may well have an optimizer that the others lack.
            _judge(objects.poll(_TITLE, json.dumps({self.key: self._report()}), "kps drift"))

    def stamp(self) -> None:
        """Notes how training has left the parameters. What the script does later is no drift."""
        with internals.as_plain_tensors():
            self._stamp = self._versions(), self._sample().clone()

    @internals.not_compiled
    def end(self) -> None:
        self._finalizer.detach()
        if not self._ledger.live.pop(self.key, None) or not self._stamp:
            return
        # An optimizer that lives within one step of a wrapped one is an inner loop, as in MAML.
        is_inner = self._first_seen == self._last_seen < self._ledger.wrapped_steps
        with internals.as_plain_tensors(), internals.outside_modes():
            (versions, sample), now = self._stamp, self._sample()
            is_kept = (
                _are_alike(now, sample) and self._versions() - versions in self._usual_versions
            )
            is_kept = is_kept and (now.equal(sample) or bool(self._alters_sample))
            if not is_inner and (report := self._report() if is_kept else self._early):
                self._ledger.ended.append((self.key, report))

    def abandon(self) -> None:
        self._finalizer.detach()
        self._ledger.live.pop(self.key, None)

    def _report(self) -> Any:
        names, values = zip(*((each.name, each.value) for each in self.variables), strict=True)
        return self.is_wrapped, names, _summary(values)

    def _versions(self) -> int:
        return sum(internals.version(each.value) for each in self.variables)

    def _sample(self) -> Tensor:
        return self._smallest.detach().as_strided([min(16, self._smallest.numel())], [1])


class _Ledger:
    """All of one job's trainees."""

    def __init__(self, job: Job) -> None:
        self.wrapped_steps, self.ordinals = 0, collections.Counter[int]()
        self.live: dict[str, Trainee] = {}
        self.ended: collections.deque[tuple[str, Any]] = collections.deque(maxlen=_MOST_ENDED)
        _ledgers[job] = self
        job.unfinished.add(self)

    def land(self) -> None:
        if session.current().failure_raised:
            return
        for other in list(session.current().unfinished):
            if other is not self:
                other.land()
        for trainee in list(self.live.values()):
            trainee.end()
        _judge(objects.last_words(_TITLE, json.dumps(dict(self.ended)), "weights"))


_ledgers: weakref.WeakKeyDictionary[Job, _Ledger] = weakref.WeakKeyDictionary()


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return bool(one.dtype == other.dtype and one.device == other.device)


def _judge(texts: Mapping[int, str]) -> None:
    reports = {rank: json.loads(text) for rank, text in texts.items() if text}
    for key, (is_wrapped, names, _) in {
        k: v for r in reports.values() for k, v in r.items()
    }.items():
        summaries = {rank: report[key][2] for rank, report in reports.items() if key in report}
        _require_alike(summaries, names, f"{_LATER} {_MAX_NORM}" if is_wrapped else _UNWRAPPED)


def _summary(parameters: Sequence[Tensor]) -> Summary:
    with torch.no_grad():
        sums = [_column_sums(each) for each in parameters]
    summary = []
    for parameter, on_device in zip(parameters, sums, strict=True):
        columns, eps = on_device.cpu().numpy().astype("float64"), torch.finfo(parameter.dtype).eps
        with np.errstate(all="ignore"):
            slack = (4 * eps if eps > 1e-4 else 100 * eps) * float(np.linalg.norm(columns))
            form = f"{parameter.dtype} {tuple(parameter.shape)}"
            summary.append((form, slack, (columns @ _DIRECTIONS).tolist()))
    return summary


def _column_sums(parameter: Tensor) -> Tensor:
    values = parameter.detach().to_dense()
    flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
    whole, dtype = len(flat) // _WIDTH * _WIDTH, torch.promote_types(flat.dtype, torch.float32)
    sums = flat[:whole].view(-1, _WIDTH).sum(0, dtype=dtype)
    sums[: len(flat) - whole] += flat[whole:]
    return sums


def _require_alike(summaries: Mapping[int, Summary], names: Sequence[str], advice: str) -> None:
    (first, ours), *others = summaries.items()
    for rank, theirs in others:
        if theirs == ours:
            continue
        for name, (form, slack, a), (their_form, _, b) in zip(names, ours, theirs, strict=False):
            if form != their_form:
                problem = (
                    f"The replicas differ: {name} is {form} on rank {first}, but {their_form} on "
                    f"rank {rank}.\n  Every worker must build the same model and optimizer."
                )
                raise session.current().fail(MismatchError(problem))
            if np.isfinite([a, b]).any() and not np.allclose(a, b, rtol=0, atol=slack):
                problem = f"The weights of rank {rank} differ from those of rank {first}, as in "
                raise session.current().fail(MismatchError(f"{problem}{name}.\n  {advice}"))


def _require_one_order(orders: Mapping[int, Any], summary: Summary) -> None:
    """Parameters that start alike, as biases do, would pass for each other for ever."""
    (first, (names, ours)), *others = orders.items()
    has_names = names != [Variable.unnamed(i) for i in range(len(names))]
    for rank, (their_names, theirs) in others:
        swapped = [a for a, b in zip(names, their_names, strict=True) if a != b]
        if not has_names:
            both = set(ours) & set(theirs)
            twins = (
                sorted((i for i in order if i in both), key=lambda i: repr(summary[i]))
                for order in (ours, theirs)
            )
            swapped = [names[i] for i, j in zip(*twins, strict=True) if i != j]
        if swapped:
            raise session.current().fail(
                MismatchError(
                    f"Rank {first} and rank {rank} list their parameters in different orders, from "
                    f"{swapped[0]} on.\n  Give the optimizer model.named_parameters() or a sorted "
                    "list, and never the contents of a set."
                )
            )
