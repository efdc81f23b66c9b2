"""The distributed `torch.optim.Optimizer`."""

import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kps.collectives import guard
from kps.collectives.gradients import Options
from kps.collectives.request import Tensor
from kps.collectives.tensors import push_pull
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.torch import drift, internals, layout, loss_scale, sharding, stepping
from kps.frontends.torch.everywhere import LINK
from kps.frontends.torch.flight import gradient_of, put_gradient
from kps.frontends.torch.local import LocalLoop
from kps.frontends.torch.reducer import Group
from kps.frontends.torch.reports import Point
from kps.frontends.torch.sharded import TorchShards
from kps.frontends.torch.weight import known
from kps.ops.torch import backend
from kps.runtime import session
from kps.training import strategies
from kps.training.strategies import Local, Overlapped, Strategy, Update
from kps.training.strategies.overlapped import TWO_EXCHANGES

_UNKNOWN = (
    "{} was put into the optimizer after it was wrapped, so its gradient has not been averaged.\n"
    "  Add parameters with optimizer.add_param_group, or wrap the optimizer again."
)


_TWICE = (
    "DistributedDataParallel and kps.DistributedOptimizer would both average these gradients.\n  "
    "Leave one of them out, or give both to kps.Loop."
)


def distribute(
    optimizer: Any,
    options: Options,
    *choices: Any,
    names: Iterable[tuple[str, Tensor]] = (),
    passes: int = 1,
) -> Any:
    """Wraps the optimizer in place. `choices` are those of `strategies.choose`."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"This takes a torch.optim.Optimizer, but got {optimizer!r}.")
    if (earlier := distributor_of(optimizer)) and earlier.shards:
        options = dataclasses.replace(options, shards_state=True)  # The other parts are gone.
    # A sum of sums would be wrong where gradients are sent twice, so the mean travels.
    strategy = strategies.choose(backend, dataclasses.replace(options, op=Op.MEAN), *choices)
    distributor = distributor_of(optimizer) or Distributor(optimizer, names)
    if strategy.method and not options.name and distributor.number > 1:
        # In local mode, each optimizer has rounds of its own.
        options = dataclasses.replace(options, name=f"optimizer {distributor.number}")
        strategy = strategies.choose(backend, options, *choices)
    distributor.configure(strategy, options, passes)
    return optimizer


def distributor_of(optimizer: Any) -> "Distributor | None":
    return getattr(optimizer, LINK, None)


def _refuse_twice(plain: Any, ddp: Any, *args: Any, **kwargs: Any) -> Any:
    first = next((each for each in ddp.module.parameters() if each.requires_grad), None)
    if first is not None and (weight := known(first)) and weight.is_active:
        raise session.current().fail(ConfigError(_TWICE))
    return plain(ddp, *args, **kwargs)


hooks.patch(torch.nn.parallel.DistributedDataParallel, "forward", _refuse_twice)


class Distributor:
    """Stands in for some methods of one optimizer instance, which keeps its class."""

    def __init__(self, optimizer: Any, names: Iterable[tuple[str, Tensor]]) -> None:
        self._optimizer, self._plain_step = optimizer, optimizer.step
        self._names = {id(parameter): name for name, parameter in names}
        self.group, self.number = Group(None), next(session.current().optimizer_numbers)
        self._local: LocalLoop | None = None
        self._listed: list[int] = []
        self.shards: TorchShards | None = None
        plain_add, plain_zero_grad = optimizer.add_param_group, optimizer.zero_grad

        # A learning rate scheduler looks for a bound method, and for its own marks on that.
        @functools.wraps(getattr(self._plain_step, "__func__", self._plain_step))
        @internals.not_compiled
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            return self._step(*args, **kwargs)

        @internals.not_compiled
        def zero_grad(*args: Any, **kwargs: Any) -> None:
            self.group.zeroed()
            plain_zero_grad(*args, **kwargs)

        def add_param_group(group: dict[str, Any]) -> None:
            plain_add(group)
            self._adopt()

        vars(optimizer).update(
            {LINK: self},
            step=types.MethodType(step, optimizer),
            zero_grad=zero_grad,
            add_param_group=add_param_group,
            no_sync=self.group.paused,
            synchronize=internals.not_compiled(self._synchronize),
            skip_synchronize=contextlib.nullcontext,  # No gradient is sent twice anyway.
        )
        # A wrapper that skips `Optimizer.__init__`, as Lookahead does, can take no hooks.
        with contextlib.suppress(AttributeError):
            self._hook_state(optimizer)

    def _hook_state(self, optimizer: Any) -> None:
        def after_saving(_: Any, state: dict[str, Any]) -> None:
            if self._local:
                self._local.add_state(state)

        def before_loading(_: Any, state: dict[str, Any]) -> None:
            self.group.land()
            if self._local:
                self._local.take_state(state)

        optimizer.register_state_dict_pre_hook(lambda _: self.group.land())
        optimizer.register_state_dict_post_hook(after_saving)
        optimizer.register_load_state_dict_pre_hook(before_loading)
        optimizer.register_load_state_dict_post_hook(layout.lay_out_state)

    def configure(self, strategy: Strategy, options: Options, passes: int) -> None:
        group = self.group
        group.land()
        if self._local:
            self._local.land()
        self.strategy, self.options, self._local = strategy, options, None
        if options.shards_state and not self.shards:
            self.shards = TorchShards(self._optimizer, self._names)
            group.shard()
        self._adopt()
        if isinstance(strategy, Local) and session.has_peers():
            self._local = LocalLoop(strategy, self._trained, self._compare)
        group.before_pass = self._local.begin if self._local else lambda: None
        group.options, group.passes = strategy.options if strategy.is_synchronous else None, passes
        group.enrol()
        if options.codec.has_feedback:
            loss_scale.follow()
        kind, self._leaves = type(self._optimizer), isinstance(strategy, Overlapped)
        obstacles = {
            TWO_EXCHANGES: options.codec.is_low_rank,
            f"{kind.__name__} may need all gradients for each update": kind is torch.optim.LBFGS
            or not kind.__module__.startswith("torch.optim."),
            "a sum is scaled before the update": options.op == Op.SUM,
        }
        for reason in (reason for reason, holds in obstacles.items() if holds):
            self._leaves = False
            strategy.cannot_overlap(reason)
        group.overlaps_forward = self._leaves
        group.factor = len(options.group) if options.op == Op.SUM else 1

    def _synchronize(self) -> None:
        if self._local:
            self._local.begin()
            return self._local.land()
        if self.group.is_active:
            with internals.as_plain_tensors():
                self.group.reducer.meet(Point.SYNCHRONIZE)
            self.group.land()

    def _trained(self) -> list[Any]:
        return [each for each in self.group.variables if each.value.requires_grad]

    def _compare(self) -> None:
        drift.compare(self._trained(), self.options.name, arrivals=[])

    def _adopt(self) -> None:
        listed = stepping.variables_of(self._optimizer)
        variables = [variable for variable, group in listed if not group.get("kps_local")]
        for variable in variables:
            variable.name = self._names.get(id(variable.value), variable.name)
        self.group.adopt(variables)
        if self.shards and session.has_peers():
            self.shards.adopt()
        self.group.steps_to_check, self._listed = 0, self._identities()

    def _identities(self) -> list[int]:
        return [id(each) for group in self._optimizer.param_groups for each in group["params"]]

    def _refuse_unknown(self) -> None:
        if (listed := self._identities()) == self._listed:
            return
        for variable, group in stepping.variables_of(self._optimizer):
            if not known(variable.value) and not group.get("kps_local"):
                raise session.current().fail(ConfigError(_UNKNOWN.format(variable.name)))
        self._listed = listed

    def _step(self, closure: Callable[[], Any] | None = None, **others: Any) -> Any:
        guard.require_worker()
        arguments = [closure] if closure else []
        if not session.has_peers():
            if self.shards and self.shards.is_divided:
                self.shards.require_job()
            return self._plain_step(*arguments, **others)
        sharding.refuse_second_division()
        if not self.group.is_looped:
            stepping.refuse_elastic()
        self._refuse_unknown()
        if self._local:
            self._local.begin()
        if self.strategy.is_synchronous:
            result = self._step_together(closure, others)
        else:
            results: list[Any] = []
            apply = lambda _: results.append(self._plain_step(*arguments, **others))  # noqa: E731
            self.strategy.apply(Update([], self._trained(), apply))
            result = results[0]
        if self._local:
            self._local.after_step()
        return result

    def _step_together(self, closure: Callable[[], Any] | None, others: dict[str, Any]) -> Any:
        optimizer, groups = self._optimizer, stepping.groups_of(self._optimizer)
        if self.shards:
            step = internals.with_step_hooks(functools.partial(self._step_sharded, groups))
            result = step(optimizer, *([closure] if closure else []), **others)
        elif closure:
            self.group.land()
            result = self._plain_step(functools.partial(self._evaluate, closure, groups), **others)
        else:
            stepping.before_step(optimizer, groups, self.group if self._leaves else None)
            # A step that is to be undone leaves the weights alone, in case the script saves them.
            is_void = session.current().own_step and session.current().engine.failure()
            result = None if is_void else self._step_those_landed(others)
        stepping.after_step(optimizer, groups)
        return result

    def _step_sharded(self, groups: list[Group], closure: Callable[[], Any] | None = None) -> Any:
        job, shards, loss = session.current(), self.shards, None
        assert shards
        if not shards.is_divided or self._identities()[len(shards.division.items) :]:
            shards.adopt()
        with self.group.keeping_own() as unsent, torch.enable_grad():
            if closure:
                loss = self._evaluate(closure, groups)
            else:
                stepping.before_step(self._optimizer, groups)
        if not (job.own_step and job.engine.failure()):
            with internals.as_plain_tensors(), torch.no_grad():
                shards.update(unsent, self.options, job.own_step.count if job.own_step else None)
        return loss

    def _evaluate(self, closure: Callable[[], Any], groups: list[Group]) -> Any:
        """Runs the closure, and averages its loss, since a line search decides by that."""
        with internals.as_plain_tensors():
            for weight in (weight for group in groups for weight in group.weights):
                weight.resume()
        loss = closure()
        stepping.before_step(self._optimizer, groups)
        op = "sum" if self.options.op == Op.SUM else "mean"
        if loss is None:
            return None
        if step := session.current().own_step:  # Each worker's loss counts as its gradients do.
            own = torch.as_tensor(loss).detach()
            total, count = push_pull([own * step.count, own.new_tensor(step.count)])
            return total / count
        name, group = self.strategy.options.name, self.strategy.options.group
        return push_pull(torch.as_tensor(loss).detach(), op=op, name=name, group=group)

    def _step_those_landed(self, others: dict[str, Any]) -> Any:
        for flight in self.group.flights.values():
            if flight.has_update or not flight.can_be_left():
                flight.land()
        flights = [flight for flight in self.group.flights.values() if not flight.has_landed]
        if not flights:
            return self._plain_step(**others)
        later = [
            (w.parameter, gradient_of(w.parameter)) for f in flights for w in f.weights.values()
        ]
        for parameter, _ in later:
            put_gradient(parameter, None)
        result = self._plain_step(**others)
        for parameter, gradient in later:
            put_gradient(parameter, gradient)
        # A scheduler will have changed the rates by the time of the update.
        groups = [
            {key: value if key == "params" else copy.deepcopy(value) for key, value in g.items()}
            for g in self._optimizer.param_groups
        ]
        for flight in flights:
            flight.then(functools.partial(self._update, groups))
        return result

    def _update(self, groups: list[dict[str, Any]], parameters: list[Tensor]) -> None:
        optimizer, wanted = self._optimizer, set(map(id, parameters))
        present = optimizer.param_groups
        optimizer.param_groups = [
            group | {"params": [p for p in group["params"] if id(p) in wanted]} for group in groups
        ]
        try:
            with torch.autocast(parameters[0].device.type, enabled=False):
                internals.step_without_hooks(optimizer)
        finally:
            optimizer.param_groups = present
        stepping.stamp(optimizer)
