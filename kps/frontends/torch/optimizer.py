"""The distributed `torch.optim.Optimizer`."""

import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from kps.collectives import guard
from kps.collectives.gradients import Options
from kps.collectives.request import Tensor
from kps.collectives.tensors import push_pull
from kps.engine.library import Op
from kps.frontends.torch import internals
from kps.frontends.torch.local import LocalLoop
from kps.frontends.torch.reducer import Reducer
from kps.ops.torch import backend
from kps.runtime import session
from kps.training import strategies
from kps.training.strategies import Local, Overlapped, Strategy, Update
from kps.training.strategies.overlapped import TWO_EXCHANGES

_LINK = "_kps"
_FIX = "Call kps.broadcast_variables(model.state_dict()) before the first step."


def distribute(
    optimizer: Any,
    options: Options,
    *choices: Any,
    names: Iterable[tuple[str, Tensor]] = (),
    passes: int = 1,
) -> Any:
    """`choices` are those of `strategies.choose`."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"This takes a torch.optim.Optimizer, but got {optimizer!r}.")
    # A sum of sums would be wrong where gradients are sent twice, so the mean travels.
    strategy = strategies.choose(backend, dataclasses.replace(options, op=Op.MEAN), *choices)
    distributor = distributor_of(optimizer) or Distributor(optimizer, names)
    if strategy.method and not options.name and (number := distributor.reducer.number) > 1:
        options = dataclasses.replace(
            options, name=f"optimizer {number}"
        )  # Its rounds are its own.
        strategy = strategies.choose(backend, options, *choices)
    distributor.configure(strategy, options, passes)
    return optimizer


def distributor_of(optimizer: Any) -> "Distributor | None":
    return getattr(optimizer, _LINK, None)


class Distributor:
    """Stands in for some methods of one optimizer instance, which keeps its class."""

    def __init__(self, optimizer: Any, names: Iterable[tuple[str, Tensor]]) -> None:
        self._optimizer, self._plain_step = optimizer, optimizer.step
        self._names = {id(parameter): name for name, parameter in names}
        self.reducer = Reducer(None)
        self._stepped_at = self._summed_at = 0  # In the reducer's rounds.
        self._has_compared = self._skips = False
        self._local: LocalLoop | None = None
        self._adopt()
        plain_add = optimizer.add_param_group

        # A learning rate scheduler looks for a bound method, and for its own marks on that.
        @functools.wraps(getattr(self._plain_step, "__func__", self._plain_step))
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            return self._step(*args, **kwargs)

        def add_param_group(group: dict[str, Any]) -> None:
            plain_add(group)
            self._adopt()

        vars(optimizer).update(
            {_LINK: self},
            step=types.MethodType(step, optimizer),
            add_param_group=add_param_group,
            no_sync=self.reducer.paused,
            synchronize=self._synchronize_all,
            skip_synchronize=self._skipping,
        )
        optimizer.register_state_dict_pre_hook(lambda _: self.reducer.land())
        optimizer.register_load_state_dict_pre_hook(lambda *_: self.reducer.land())
        optimizer.register_state_dict_post_hook(
            lambda _, s: self._local and self._local.add_state(s)
        )
        optimizer.register_load_state_dict_pre_hook(
            lambda _, s: self._local and self._local.take_state(s)
        )

    def configure(self, strategy: Strategy, options: Options, passes: int) -> None:
        self.reducer.land()
        if self._local:
            self._local.land()
        self._strategy, self.options, self._local = strategy, options, None
        if isinstance(strategy, Local) and session.has_peers():
            self._local = LocalLoop(strategy, self.reducer.weights, self._compare)
        self.reducer.before_pass = self._local.begin if self._local else lambda: None
        self.reducer.options = strategy.options if strategy.is_synchronous else None
        self.reducer.passes, self.reducer.leaves = passes, isinstance(strategy, Overlapped)
        kind = type(self._optimizer)
        obstacles = {
            "elastic training must be able to undo a step": session.current().replay,
            TWO_EXCHANGES: options.codec.is_low_rank,
            f"{kind.__name__} may need all gradients for each update": kind is torch.optim.LBFGS
            or not kind.__module__.startswith("torch.optim."),
        }
        for reason in (reason for reason, holds in obstacles.items() if holds):
            self.reducer.leaves = False
            strategy.cannot_overlap(reason)

    def synchronize(self) -> None:
        """Sends whatever gradients no backward pass has sent."""
        reducer = self.reducer
        if reducer.is_behind or reducer.rounds == self._stepped_at:
            reducer.exchange_now()
        if self.options.op == Op.SUM and self._summed_at != reducer.rounds:
            self._summed_at = reducer.rounds
            for weight in reducer.weights():
                if weight.value.grad is not None:
                    weight.value.grad.mul_(session.size())

    def _synchronize_all(self) -> None:
        if not self._local:
            return self.synchronize()
        self._local.begin()
        self._local.land()

    def _compare(self) -> None:
        self._has_compared = True
        if weights := self.reducer.weights():
            backend.run([guard.comparison(backend, weights, _sample, self.options.name, _FIX)])

    @contextlib.contextmanager
    def _skipping(self) -> Iterator[None]:
        self._skips = True
        try:
            yield
        finally:
            self._skips = False

    def _adopt(self) -> None:
        groups = self._optimizer.param_groups
        given = [n for g in groups for n in g.get("param_names", [""] * len(g["params"]))]
        parameters = (parameter for group in groups for parameter in group["params"])
        self.reducer.adopt(
            (self._names.get(id(parameter)) or name or f"parameter {i}", parameter)
            for i, (name, parameter) in enumerate(zip(given, parameters, strict=True))
        )

    def _step(self, closure: Callable[[], Any] | None = None, **others: Any) -> Any:
        guard.require_worker()
        if not self._local:
            return self._inner_step(closure, others)
        self._local.begin()
        result = self._inner_step(closure, others)
        self._local.after_step()
        return result

    def _inner_step(self, closure: Callable[[], Any] | None, others: dict[str, Any]) -> Any:
        reducer, arguments = self.reducer, [closure] if closure else []
        if not session.has_peers():
            return self._plain_step(*arguments, **others)
        if not self._strategy.is_synchronous:
            results: list[Any] = []
            apply = lambda _: results.append(self._plain_step(*arguments, **others))  # noqa: E731
            self._strategy.apply(Update([], reducer.weights(), apply))
            return results[0]
        if not self._has_compared and reducer.weights():
            self._compare()
        if closure:
            reducer.land()
            result = self._plain_step(functools.partial(self._evaluate, closure), **others)
        else:
            if not self._skips:
                self.synchronize()
            result = self._step_those_landed(others)
        self._stepped_at = reducer.rounds
        return result

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """A line search decides by the loss, so all workers must see the same."""
        self._stepped_at = self.reducer.rounds
        loss = closure()
        self.synchronize()
        op = "sum" if self.options.op == Op.SUM else "mean"
        name = self._strategy.options.name if self._local else None
        return loss if loss is None else push_pull(torch.as_tensor(loss).detach(), op=op, name=name)

    def _step_those_landed(self, others: dict[str, Any]) -> Any:
        flights = self.reducer.in_flight()
        if not flights:
            return self._plain_step(**others)
        later = [(p, p.grad) for flight in flights for p in flight.parameters]
        for parameter, _ in later:
            parameter.grad = None
        result = self._plain_step(**others)
        for parameter, gradient in later:
            parameter.grad = gradient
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


def _sample(weights: list[Any], strides: list[int]) -> Tensor:
    parts = (w.value.detach().reshape(-1)[::n] for w, n in zip(weights, strides, strict=True))
    return torch.cat([part.float().cpu() for part in parts])
