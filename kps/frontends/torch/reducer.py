"""Averages the gradients of torch parameters, whatever each worker's loop has done to them.

`step` is where the truth is known, so all that comes before it is a head start:

- In a backward pass, a bucket leaves as soon as its gradients are there. Each bucket has a name of
  its own, so their order does not matter, and no hook waits for another worker's pass.
- At the end of a pass, and before a script uses a gradient that is still its own, the workers
  *meet*: each reports what it has, and all send what any has added to (`reports.py`).
- In `step`, a worker goes to meetings until all are there. So it takes part in passes that only
  others make.

Averaging a mean changes nothing, so gradients may add up over any number of meetings.
"""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from kps.collectives import buckets, gradients
from kps.collectives.gradients import Bucket, Options
from kps.collectives.request import Tensor
from kps.collectives.tensors import label_of
from kps.engine.arrays import ArrayExchange
from kps.engine.library import Op
from kps.errors import ConfigError, KpsError, MismatchError
from kps.frontends.torch import internals, reports
from kps.frontends.torch.flight import Flight, gradient_of, put_gradient
from kps.frontends.torch.reports import DENSE, Decision, Own, Point, Report
from kps.frontends.torch.watching import Use
from kps.frontends.torch.weight import Weight, weight_of
from kps.ops.torch import backend
from kps.ops.torch.gpu_check import check
from kps.runtime import session
from kps.runtime.groups import EVERYONE
from kps.runtime.job import Job

_TITLE = "the exchange of gradients at a backward pass, a read of grad or a step"
_PAUSED = (
    "The gradient of {} is clipped or otherwise changed under no_sync(), where it is only this "
    "worker's part.\n  Do that after the last backward pass, outside no_sync()."
)
_reducers: weakref.WeakKeyDictionary[Job, dict[object, "Reducer"]] = weakref.WeakKeyDictionary()


class Group:
    """The parameters of one optimizer, in buckets.

    Args:
        watches: Whether a script can get at the gradients between the pass and the step.

    Attributes:
        options: None while the gradients are to stay the worker's own.
        passes: How many backward passes make one exchange.
        count: What this worker's gradients count for, as in `Request`.
        arrivals: The positions in the order of their first gradients, until that is set to None.
        factor: What the script sees the mean multiplied by: the number of workers, for a sum.
        overlaps_forward: Whether gradients may stay in flight after the backward pass.
        steps_to_check: How many more steps may pass before the weights are compared.
        is_looped: Whether a `kps.Loop` has the optimizer.
        is_sharded: Whether `step` needs only some of the mean. A pass then sends nothing, unless
            the script has read a gradient in the step before, as by clipping.
        before_pass: Called before a pass may exchange anything.
    """

    def __init__(self, options: Options | None, watches: bool = True) -> None:
        self.options, self.watches, self.passes, self.number = options, watches, 1, 0
        self.count: Tensor = None
        self.weights: list[Weight] = []
        self.variables: list[Any] = []
        self.flights: dict[int, Flight] = {}
        self.arrivals: dict[int, None] | None = {}
        self.factor, self.overlaps_forward = 1, not watches
        self.before_pass: Callable[[], object] = lambda: None
        self.zero_grads, self.has_passed, self.sends, self.is_looped = 0, False, False, False
        self._passes_made, self._is_paused, self.steps_to_check = 0, False, 0
        self.is_sharded = self.is_read = self._was_read = False
        self.unsent: set[int] | None = None
        self._key: object = None
        self._reducer: Reducer | None = None

    @property
    def is_active(self) -> bool:
        return bool(self.options) and session.has_peers()

    @property
    def reducer(self) -> "Reducer":
        assert self.options
        job, known = session.current(), self._reducer
        key = self.options.name, self.options.group
        if not (known and known.job() is job and (known.name, known.among) == key):
            shared = _reducers.setdefault(job, {}) if self.watches else {}
            self._reducer = known = shared[key] = shared.get(key) or Reducer(job, self.options)
            known.add(self)
        return known

    def enrol(self) -> None:
        """Takes a number now, since the order of first gradients may differ between workers."""
        if self.is_active:
            _ = self.reducer

    def adopt(self, variables: Iterable[Any]) -> None:
        """Takes over the parameters that `variables` have as their `value`."""
        with internals.as_plain_tensors():
            for variable in variables:
                weight = weight_of(variable.value)
                if (before := weight.owner) is self and self.watches:
                    continue
                if before and before.watches and self.watches:
                    before.give_up(weight)
                weight.owner, weight.name = self, label_of(variable)
                self.weights.append(weight)
                self.variables.append(variable)
                if self.watches:
                    weight.follow_assignments()
                    weight.look()

    def give_up(self, weight: Weight) -> None:
        self.land()
        del self.variables[(position := self.weights.index(weight))], self.weights[position]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def shard(self) -> None:
        self.is_sharded = True
        for weight in self.weights:
            weight.follow_assignments()

    @contextlib.contextmanager
    def keeping_own(self) -> Iterator[set[int]]:
        """Surrounds the meeting in `step`. Yields the ids of the parameters left unsent."""
        self.unsent = set()
        try:
            yield self.unsent
        finally:
            self.unsent = None

    def land(self) -> None:
        """Waits for all gradients that are on their way, and sends no others."""
        if self.flights and self.is_active:
            with internals.as_plain_tensors():
                self.reducer.conclude()
        for flight in self.flights.values():
            if all(weight.is_reported for weight in flight.weights.values()):
                flight.land()

    def zeroed(self) -> None:
        """Notes a call of the optimizer's `zero_grad`."""
        self._passes_made, self.zero_grads = 0, self.zero_grads + 1

    def stepped(self) -> None:
        self._passes_made, self.zero_grads, self.has_passed = 0, 0, False
        self._was_read, self.is_read = self.is_read, False
        for weight in self.weights:
            weight.resume()

    def restart(self) -> None:
        """Takes the gradients for the mean, whatever has happened to them. None is in flight."""
        with internals.as_plain_tensors():
            for weight in self.weights:
                weight.restart()
        self._passes_made, self.zero_grads, self.has_passed = 0, 0, False
        self._key, self.arrivals = None, None

    def before_gradient(self, weight: Weight) -> None:
        if self.reducer.enter_pass(self):
            self.before_pass()
            self.reducer.conclude()
            self.prepare()
            self.sends = not self._is_paused and self._passes_made + 1 >= self.passes
            self.sends &= self._was_read or not self.is_sharded
            self._awaited = [
                {i for i in bucket.positions if self.weights[i].parameter.requires_grad}
                for bucket in self.plan
            ]

    def after_gradient(self, weight: Weight) -> None:
        self.reducer.note_gradient(self)
        self.has_passed = True
        position, number = self._places[weight]
        if self.arrivals is not None:
            self.arrivals[position] = None
        if self.sends and position in (awaited := self._awaited[number]):
            awaited.remove(position)
            if not awaited:
                self._start_early(number)

    def end_pass(self) -> None:
        self._passes_made = 0 if self.sends else self._passes_made + 1

    def before_lookup(self, weight: Weight) -> None:
        """Makes the meeting that a pass has put off, which brings what only others have."""
        if self.reducer.is_put_off and not self._is_paused:
            self.reducer.conclude()
            self.reducer.meet(Point.PASS)
        if self.has_passed:
            self.before_use(weight, Use.READS)

    def before_use(self, weight: Weight, use: Use) -> None:
        reducer, needs_mean = self.reducer, use in (Use.READS, Use.CHANGES)
        self.is_read |= needs_mean and self.has_passed
        reducer.conclude()
        if not weight.is_reported or (needs_mean and weight.own and not self._is_paused):
            reducer.meet(Point.USE)
        elif use is Use.CHANGES and weight.own:
            raise session.current().fail(ConfigError(_PAUSED.format(weight.name)))
        if weight.flight:
            weight.flight.land()

    def prepare(self) -> None:
        """Plans the buckets, if the parameters or the job have changed."""
        assert self.options
        job, options = session.current(), self.options
        forms = [(w, w.parameter.dtype, w.parameter.shape) for w in self.weights]
        if (key := (weakref.ref(job), options, forms)) == self._key:
            return
        self.land()
        self._key, self.flights, self._grows = key, {}, set[int]()
        # A bucket costs Python's time in every step, and on one host there is no wire to hide.
        most = 4 if job.places[0][1] == job.size and self.watches else buckets.MOST
        self.plan = gradients.plan(backend, self.variables, options, most)
        if options.codec.is_low_rank and self.plan:
            self.plan = [Bucket("", options.op, "", False, list(range(len(self.weights))))]
            self._grows.add(0)
        self._places = {
            self.weights[i]: (i, number)
            for number, bucket in enumerate(self.plan)
            for i in bucket.positions
        }
        check.working_ways()  # Before any bucket, which a worker may start later than others.

    def lacks_any(self) -> bool:
        """Returns whether other workers may have a gradient that this one has not sent."""
        return any(w.is_reported and w.parameter.requires_grad for w in self.weights) or any(
            w.own and (w.is_reported or w.has_more) for w in self.weights
        )

    def early_buckets(self) -> list[int]:
        """Returns the buckets that have left since the last report."""
        return [
            number
            for number, flight in self.flights.items()
            if not next(iter(flight.weights.values())).is_reported
        ]

    def send(self, forms: dict[int, int], but: Sequence[int], count: Tensor, is_late: bool) -> None:
        """Starts the gradients that a meeting has named, except those of the buckets in `but`."""
        for number, bucket in enumerate(self.plan):
            if number not in but and (positions := [i for i in bucket.positions if i in forms]):
                if earlier := self.flights.get(number):
                    earlier.land()
                for i in positions:
                    _give_form(self.weights[i], forms[i])
                self._start(number, positions, self.count if count is None else count)
                self.mark_sent(number, is_late)

    def keep_own(self, forms: dict[int, int], but: Sequence[int]) -> dict[int, int]:
        """Leaves the dense gradients to the update, and returns the other `forms`."""
        assert self.unsent is not None
        kept = {i for i, form in forms.items() if form == DENSE}
        kept -= {i for number in but for i in self.plan[number].positions}
        for weight in (self.weights[i] for i in kept):
            if weight.flight:
                weight.flight.land()
            _give_form(weight, DENSE)
            weight.own = weight.own or Own.BACKWARD
            self.unsent.add(id(weight.parameter))
        return {i: form for i, form in forms.items() if i not in kept}

    def mark_sent(self, number: int, is_late: bool) -> None:
        weights = self.flights[number].weights.values()
        if any(weight.has_more for weight in weights):
            self._grows.add(number)
        for weight in weights:
            weight.sent(is_late)

    def _start_early(self, number: int) -> None:
        """Sends a bucket during the pass, unless its gradients have ever come in parts."""
        weights = {i: self.weights[i] for i in self.plan[number].positions}
        if number in self._grows or not all(each.is_reported for each in weights.values()):
            return
        positions = [i for i, weight in weights.items() if weight.own]
        if not positions or any(gradient_of(weights[i].parameter).is_sparse for i in positions):
            return
        if earlier := self.flights.get(number):
            earlier.land()
        self._start(number, positions, self.count)
        for i in positions:
            weights[i].is_reported = False

    def _start(self, number: int, positions: list[int], count: Tensor) -> None:
        assert self.options
        whose = f"of optimizer {self.number}" if self.watches else "of the model"
        name = f"{self.options.name} bucket {number + 1} {whose}".lstrip()
        options = dataclasses.replace(self.options, name=name, in_place=True)
        weights = {i: self.weights[i] for i in positions}
        if count is None and (step := session.current().own_step):
            count = step.count
        self.flights[number] = Flight(self.plan[number], weights, self.variables, options, count)


@dataclasses.dataclass
class _Meeting:
    exchange: ArrayExchange
    report: bytes
    point: Point
    groups: dict[int, Group]
    early: dict[int, list[int]]


class Reducer:
    """Holds the meetings of all groups whose exchanges have one name and the same members.

    One backward pass may reach other optimizers on each worker, so they must meet together.
    """

    def __init__(self, job: Job, options: Options) -> None:
        self.job, self._added = weakref.ref(job), 0
        self.name, self.among = options.name, options.group
        self._groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
        self._open: collections.deque[_Meeting] = collections.deque()
        self._end: weakref.ref[object] | None = None  # Alive during a pass.
        self._reached: dict[Group, bool] = {}  # In that pass, and whether it added to a gradient.
        self.has_met = self.is_put_off = self._attends = False

    def add(self, group: Group) -> None:
        group.number = self._added = self._added + 1
        self._groups[group.number] = group
        session.current().unfinished.add(self)

    def enter_pass(self, group: Group) -> bool:
        """Returns whether this is the first of the group's gradients in the present pass."""
        if not (self._end and self._end()):

            def end() -> None:
                with internals.as_plain_tensors():
                    self._end_pass()

            self._end, self._reached = weakref.ref(end), {}
            internals.after_backward(end)
        is_first = group not in self._reached
        self._reached.setdefault(group, False)
        return is_first

    def note_gradient(self, group: Group) -> None:
        self._reached[group] = True

    def meet(
        self, point: Point, steps: Sequence[Group] = (), wants_check: bool = False
    ) -> Decision:
        """Returns once all gradients have left. In `step` or `synchronize`, all must be there."""
        self.is_put_off = False
        while True:
            self._report(point, steps if point == Point.STEP else self._active(), wants_check)
            decision = self._take_all()
            if not decision.has_more and (point < Point.SYNCHRONIZE or decision.earliest >= point):
                return decision

    def conclude(self) -> None:
        """Reads the outcome of the meeting that a pass has not waited for, if there is one."""
        if self._open and self._take_all().has_more:
            self.meet(Point.PASS)

    def land(self) -> None:
        for group in () if session.current().failure_raised else self._active():
            group.land()

    def _active(self) -> list[Group]:
        groups = list(self._groups.values())
        return [group for group in groups if group.is_active and group.reducer is self]

    def _end_pass(self) -> None:
        # torch.autograd.grad makes a pass that leaves the gradients alone.
        groups = [group for group, has_added in self._reached.items() if has_added]
        self._end, self._reached = None, {}
        for group in groups:
            group.end_pass()
            self.is_put_off |= group.is_sharded and not group.sends
        if not (senders := [group for group in groups if group.sends]):
            return
        # A worker that has sent everything is not needed by the others, and so need not wait.
        waits = any(group.lacks_any() for group in self._active())
        self._report(Point.PASS, senders, False)
        if waits:
            self.conclude()
        # Torch does not tell of every read, so a gradient must hold the mean when the pass ends.
        for group in senders:
            is_exposed = group.watches and any(weight.is_exposed for weight in group.weights)
            if is_exposed or not group.overlaps_forward:
                group.land()

    def _report(self, point: Point, offered: Sequence[Group], wants_check: bool) -> None:
        groups, described, early = {g.number: g for g in self._active()}, {}, {}
        for number, group in groups.items():
            group.prepare()
            early[number] = group.early_buckets()
            for weight in group.weights:
                weight.look()
            offers = group in offered
            described[number] = [weight.described(offers) for weight in group.weights]
        steps = list(offered) if point == Point.STEP else []
        report = Report(
            point,
            described,
            [group.number for group in steps],
            [group.zero_grads if group.has_passed else None for group in steps],
            any(w.has_more and not w.is_reported for g in groups.values() for w in g.weights),
            wants_check,
            [number for number, group in groups.items() if group.is_sharded and group.is_read],
        )
        engine, data = session.current().engine, [np.frombuffer(own := report.encoded(), "uint8")]
        exchange = ArrayExchange(
            engine, Op.GATHER, data, title=_TITLE, name=self.name, group=self.among.native
        )
        self._open.append(_Meeting(exchange, own, point, groups, early))
        self.has_met = True
        self._attends |= any(group.is_sharded for group in groups.values())
        if self._attends:  # Another worker may be saving the optimizer.
            session.current().attend()
        for number, group in groups.items():
            for bucket in early[number]:
                group.mark_sent(bucket, is_late=False)

    def _take_all(self) -> Decision:
        while len(self._open) > 1:
            self._take(self._open.popleft())
        return self._take(self._open.popleft())

    def _take(self, meeting: _Meeting) -> Decision:
        job = session.current()
        with job.explaining(KpsError):
            parts = {rank: part.tobytes() for rank, part in meeting.exchange.result().items()}
        first_with = {data: rank for rank, data in reversed(parts.items())}
        # In Keras, in local mode and in a `kps.Loop`, an absent worker does not count at all.
        is_plain = all(group.watches for group in meeting.groups.values())
        has_zeros = len(parts) < job.size and is_plain and self.among is EVERYONE
        has_zeros &= not job.own_step
        try:
            different = tuple(sorted((rank, data) for data, rank in first_with.items()))
            decision = reports.decide(different, has_zeros)
        except reports.Conflict as conflict:
            group = meeting.groups.get(conflict.group)
            name = group.weights[conflict.position].name if group and group.weights else ""
            raise job.fail(MismatchError(str(conflict).format(name))) from None
        for number in decision.read & meeting.groups.keys():  # All must send the next pass alike.
            meeting.groups[number].is_read = True
        is_late = meeting.point == Point.STEP != decision.earliest
        count = float(first_with[meeting.report] not in decision.late) if decision.late else None
        for number, forms in decision.forms.items():
            group, early = meeting.groups[number], meeting.early[number]
            is_last = decision.earliest == Point.STEP and not (decision.late or decision.has_more)
            if group.unsent is not None and is_last:
                forms = group.keep_own(forms, early)
            group.send(forms, early, count, is_late)
        return decision


def _give_form(weight: Weight, form: int) -> None:
    """Puts zeros where only other workers have a gradient.

    One that no worker has stays None, or an optimizer would apply weight decay and momentum to it.
    """
    parameter = weight.parameter
    if (gradient := gradient_of(parameter)) is None and form == DENSE:
        gradient = torch.zeros_like(parameter)
    elif gradient is None:
        indices = parameter.new_zeros(form, 0, dtype=torch.int64)
        values = parameter.new_zeros(0, *parameter.shape[form:])
        gradient = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
    elif gradient.is_sparse and form == DENSE:
        gradient = gradient.to_dense()
    put_gradient(parameter, gradient)
    weight.keep(gradient)
