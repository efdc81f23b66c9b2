"""What happens around the step of any torch optimizer, wrapped or not."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kps.errors import ConfigError
from kps.frontends.torch import drift, internals, sharding
from kps.frontends.torch.reducer import Group, Reducer
from kps.frontends.torch.reports import Point
from kps.frontends.torch.variables import Variable
from kps.frontends.torch.weight import known
from kps.runtime import session
from kps.runtime.groups import EVERYONE, THIS_HOST

_NOT_ELASTIC = (
    "Under KPS_MIN_WORKERS a PyTorch loop needs kps.Loop. Without it, a lost worker's rows would "
    "be dropped for good, and that worker would never come back.\n  Give the optimizer to "
    "kps.Loop, and take the batches from that. Or unset KPS_MIN_WORKERS."
)
_trainees: weakref.WeakKeyDictionary[Any, drift.Trainee] = weakref.WeakKeyDictionary()


def refuse_elastic() -> None:
    if session.current().replay:
        raise session.current().fail(ConfigError(_NOT_ELASTIC))


def variables_of(optimizer: Any) -> Iterator[tuple[Variable, dict[str, Any]]]:
    """Yields each parameter that can have a gradient, with its parameter group."""
    position = 0
    for group in optimizer.param_groups:
        for i, parameter in enumerate(group["params"]):
            names = group.get("param_names", ())
            name = names[i] if i < len(names) else Variable.unnamed(position)
            if torch.nn.parameter.is_lazy(parameter):
                raise ConfigError(f"{name} has no shape yet. Call the model on a batch first.")
            if parameter.is_floating_point() or parameter.is_complex():
                position += 1
                yield Variable(parameter, name), group


def groups_of(optimizer: Any) -> list[Group]:
    """Returns the groups that average an optimizer's parameters, which others may share."""
    weights = (known(p) for group in optimizer.param_groups for p in group["params"])
    owners = dict.fromkeys(weight.owner for weight in weights if weight)
    return [group for group in owners if group and group.is_active]


def before_step(optimizer: Any, groups: Sequence[Group], leaves: Group | None = None) -> None:
    """Waits until the gradients hold the mean, except those of `leaves` that are on their way."""
    if trainee := _trainees.get(optimizer):
        trainee.note_changes()
    by_reducer: dict[Reducer, list[Group]] = {}
    for group in groups:
        by_reducer.setdefault(group.reducer, []).append(group)
    for reducer, own in by_reducer.items():
        checks = reducer.among is not THIS_HOST  # Local mode aligns its own weights.
        is_due = checks and any(group.steps_to_check <= 0 for group in own)
        with internals.as_plain_tensors():
            is_due = reducer.meet(Point.STEP, own, is_due).wants_check
        for group in own:
            if group is not leaves:
                group.land()
            if is_due:
                arrivals, group.arrivals = group.arrivals, None
                order = None if arrivals is None else list(arrivals)
                rates = [each.get("lr") or 0 for each in optimizer.param_groups]
                drift.compare(group.variables, reducer.name, order, rates, reducer.among)
                group.steps_to_check = drift.PERIOD
            for weight in group.weights:
                weight.release()


def after_step(optimizer: Any, groups: Sequence[Group]) -> None:
    with internals.as_plain_tensors():
        for group in groups:
            group.stepped()
            group.steps_to_check -= 1
        if all(group.reducer.among is EVERYONE and not group.is_looped for group in groups):
            _note_step(optimizer, bool(groups))


def stamp(optimizer: Any) -> None:
    """Notes an update that was made later than its step."""
    if trainee := _trainees.get(optimizer):
        trainee.stamp()


def before_plain_step(optimizer: Any) -> None:
    """Waits for gradients that something else averages, such as `DistributedDataParallel`."""
    sharding.refuse_second_division()
    if sharding.has_process_group() and not session.current().own_step:
        refuse_elastic()
    before_step(optimizer, groups_of(optimizer))


def after_plain_step(optimizer: Any) -> None:
    groups = groups_of(optimizer)
    weights = (known(p) for group in optimizer.param_groups for p in group["params"])
    # An optimizer inside one that is wrapped for asynchronous or local mode may differ for now.
    if groups or not any(weight and weight.owner.watches for weight in weights):
        after_step(optimizer, groups)


def _note_step(optimizer: Any, is_wrapped: bool) -> None:
    trainee = _trainees.get(optimizer)
    if trainee and not (trainee.is_current and trainee.is_wrapped == is_wrapped):
        trainee.abandon()
        trainee = None
    if not trainee:
        if not (is_wrapped or _trains_a_replica(optimizer)):
            return
        variables = [each for each, group in variables_of(optimizer) if not group.get("kps_local")]
        if not variables:
            return
        refuse_elastic()
        _trainees[optimizer] = trainee = drift.Trainee(optimizer, variables, is_wrapped)
    trainee.stepped()


def _trains_a_replica(optimizer: Any) -> bool:
    """Returns False for one plain tensor, such as an adversarial input, which is a worker's own."""
    tensors = [each for group in optimizer.param_groups for each in group["params"]]
    is_model = len(tensors) > 1 or any(isinstance(each, torch.nn.Parameter) for each in tensors)
    return is_model and not sharding.has_process_group()
