"""The modules and optimizers of a `kps.Loop`, and the patches of torch that it needs."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kps.collectives.gradients import Options
from kps.collectives.request import Tensor
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.torch import internals, normalization, terms
from kps.frontends.torch.flight import gradient_of, put_gradient
from kps.frontends.torch.optimizer import distribute, distributor_of
from kps.ops.torch import backend
from kps.ops.torch.gpu_check import check
from kps.runtime import session
from kps.runtime.groups import EVERYONE
from kps.runtime.own_step import OwnStep

_LEFT_OUT = (
    "The loop steps a {} that kps.Loop was not given, so it would be left behind.\n  Pass it."
)
_NO_DDP_HOOK = (
    "kps.Loop averages the gradients itself, so the hook of DistributedDataParallel would not run."
    "\n  Remove it, and pass compression= to kps.DistributedOptimizer."
)
# By optimizer: its loop's objects, and its place among their optimizers.
_owners: weakref.WeakKeyDictionary[Any, tuple["weakref.ref[Trainees]", int]]
_owners = weakref.WeakKeyDictionary()
_normalizing: weakref.WeakSet[Any] = weakref.WeakSet()


def unwrapped(given: Any) -> Any:
    """Returns the module inside a wrapper, so that its checkpoints do not depend on that."""
    if isinstance(given, DistributedDataParallel):
        return unwrapped(given.module)
    inner = internals.uncompiled(given)
    return given if inner is given else unwrapped(inner)


class Trainees:
    """
    Args:
        may_repeat: Whether steps may be made again or skipped.
    """

    def __init__(self, given: Sequence[Any], may_repeat: bool) -> None:
        self.may_repeat, self.given = may_repeat, list(given)
        self._optimizers = [each for each in given if isinstance(each, torch.optim.Optimizer)]
        # Those whose gradients the next batch may add to.
        self.unstepped: set[int] = set()
        modules = [each for each in given if isinstance(each, torch.nn.Module)]
        _normalizing.update(
            m for each in modules for m in each.modules() if isinstance(m, _BatchNorm)
        )
        names = {id(p): name for module in modules for name, p in module.named_parameters()}
        held = {*names, *map(id, backend.flatten([e for e in given if isinstance(e, dict)])[0])}
        for place, optimizer in enumerate(self._optimizers):
            for parameter in self._parameters(place):
                if id(parameter) not in held or hasattr(parameter, "device_mesh"):
                    raise ConfigError(
                        f"The optimizer has a parameter of the shape {tuple(parameter.shape)} that "
                        "is sharded, or that kps.Loop was not given.\n  Pass its whole module, or "
                        "a dict that holds it."
                    )
            if not distributor_of(optimizer):
                named = [(names[id(p)], p) for p in self._parameters(place) if id(p) in names]
                distribute(optimizer, Options(), names=named)
            _require_plain_mean(optimizer)
            self._group(place).is_looped = True
            _owners[optimizer] = weakref.ref(self), place
        if session.has_peers() and self._optimizers:
            check.working_ways()  # Its first call is one that a newcomer must replay.

    def gradients(self) -> list[list[Any]]:
        """One that has been used is only marked as there."""
        with internals.as_plain_tensors():
            return [
                [
                    g if g is None else g.detach() if place in self.unstepped else not g.is_sparse
                    for g in map(gradient_of, self._parameters(place))
                ]
                for place in range(len(self._optimizers))
            ]

    def set_gradients(self, saved: list[list[Any]]) -> None:
        self.unstepped = {i for i, own in enumerate(saved) if any(map(torch.is_tensor, own))}
        for place, own in enumerate(saved):
            for parameter, kept in zip(self._parameters(place), own, strict=True):
                gradient = torch.zeros_like(parameter) if kept is True else kept
                is_there = torch.is_tensor(gradient)
                put_gradient(parameter, gradient.to(parameter.device) if is_there else None)
        self.restart()

    def restart(self) -> None:
        """Called on all workers at once, when they have the same gradients."""
        for place in range(len(self._optimizers)):
            self._group(place).restart()

    def finish_step(self) -> None:
        """Leaves the mean in every gradient that the next batch may add to."""
        for place, optimizer in enumerate(self._optimizers):
            if place in self.unstepped:
                optimizer.synchronize()
            self._group(place).land()

    def _group(self, place: int) -> Any:
        distributor = distributor_of(self._optimizers[place])
        assert distributor
        return distributor.group

    def _parameters(self, place: int) -> list[Tensor]:
        return [p for group in self._optimizers[place].param_groups for p in group["params"]]


def _require_plain_mean(optimizer: Any) -> None:
    distributor = distributor_of(optimizer)
    assert distributor
    options = distributor.options
    obstacles = {
        'mode="async" or mode="local"': not distributor.strategy.in_step,
        "PowerSGD": options.codec.is_low_rank,
        "a sum of the gradients": options.op != Op.MEAN,
        "a process set": options.group is not EVERYONE,
        '"kps_local" parameters': any(group.get("kps_local") for group in optimizer.param_groups),
    }
    for what in (what for what, holds in obstacles.items() if holds):
        raise ConfigError(f"kps.Loop trains one process's model, so it cannot have {what}.")


def _step() -> OwnStep | None:
    job = session.current_if_any()
    return job.own_step if job else None


def _trainees_of(optimizer: Any) -> Trainees | None:
    return _owners[optimizer][0]() if optimizer in _owners else None


@internals.not_compiled
def _backward(
    plain: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
) -> None:
    _note_loss(tensors, grad_tensors)
    plain(tensors, grad_tensors, *args, **kwargs)


@internals.not_compiled
def _grad(
    plain: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any
) -> Any:
    inputs = inputs if torch.is_tensor(inputs) or isinstance(inputs, dict | Sequence) else [*inputs]
    if _step() and any(isinstance(x, torch.nn.Parameter) for x in backend.flatten(inputs)[0]):
        _note_loss(outputs, grad_outputs)
    return plain(outputs, inputs, grad_outputs, *args, **kwargs)


def _note_loss(losses: Any, seed: Any) -> None:
    if not (step := _step()) or internals.is_in_backward() or internals.is_tracing():
        return
    if not step.is_weighed:
        listed = [losses] if torch.is_tensor(losses) else losses
        counts = [count for loss in listed for count in terms.counts_of(loss, seed, step)]
        step.count = counts[0] if counts else step.rows
        step.terms.append(counts)
    step.trains = True
    for owner, place in list(_owners.values()):
        if trainees := owner():
            trainees.unstepped.add(place)


def _entropy(plain: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Notes the count for `loop.log`, since validation has no graph to read it from."""
    result = plain(*args, **kwargs)
    if not torch.compiler.is_compiling() and (step := _step()) and args[3:4] == (terms.MEAN,):
        _, target, weights, _, ignored = args[:5]
        if not target.is_floating_point():
            counts = (target != ignored).double()
            counts = counts if weights is None else counts * weights[target * counts.long()]
            step.means.append((result.detach(), counts.sum()))
    return result


@internals.not_compiled
def _note_update(optimizer: Any, *_: Any) -> None:
    trainees, step = _trainees_of(optimizer), _step()
    if trainees:
        trainees.unstepped.discard(place := _owners[optimizer][1])
        if step:
            step.trains = True
            step.stepped.add(place)
    elif step and any(
        isinstance(p, torch.nn.Parameter) for g in optimizer.param_groups for p in g["params"]
    ):
        raise ConfigError(_LEFT_OUT.format(type(optimizer).__name__))


def _require_given(helper: Any, optimizer: Any) -> None:
    trainees = _trainees_of(optimizer)
    if trainees and trainees.may_repeat and session.current_if_any():
        inner = (own for each in trainees.given for own in internals.inner_schedulers(each))
        if not any(each is helper for each in (*trainees.given, *inner)):
            raise ConfigError(_LEFT_OUT.format(type(helper).__name__))


def _schedule(plain: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    _require_given(scheduler, scheduler.optimizer)
    return plain(scheduler, *args, **kwargs)


def _step_scaled(plain: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if scaler.is_enabled() and _trainees_of(optimizer):
        _require_given(scaler, optimizer)
        _note_update(optimizer)  # Also if an overflow skips it.
    return plain(scaler, optimizer, *args, **kwargs)


def _normalize(plain: Any, layer: Any, input: Tensor) -> Tensor:
    uses_batch = layer.training or layer.running_mean is None
    if uses_batch and layer in _normalizing and _step() and session.has_peers():
        return normalization.joined(layer, input)
    return plain(layer, input)


def _forward(plain: Any, ddp: Any, *args: Any, **kwargs: Any) -> Any:
    """Goes past `DistributedDataParallel`, whose weights and buckets are for fixed workers."""
    first = next((p for p in ddp.module.parameters() if p.requires_grad), None)
    listed = (p for optimizer in list(_owners) for g in optimizer.param_groups for p in g["params"])
    if not _step() and not any(p is first for p in listed):
        return plain(ddp, *args, **kwargs)
    if internals.has_comm_hook(ddp):
        raise ConfigError(_NO_DDP_HOOK)
    if ddp.device_ids:
        leaves, rebuild = backend.flatten([args, kwargs])
        moved = [x.to(ddp.device_ids[0]) if torch.is_tensor(x) else x for x in leaves]
        args, kwargs = rebuild(moved)
    return ddp.module(*args, **kwargs)


hooks.patch(torch.autograd, "backward", _backward)
hooks.patch(torch.autograd, "grad", _grad)
internals.around_entropies(_entropy)
hooks.patch(_BatchNorm, "forward", _normalize)
hooks.patch(DistributedDataParallel, "forward", _forward)
hooks.patch(torch.amp.GradScaler, "step", _step_scaled)
for _kind in ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "CosineAnnealingWarmRestarts"):
    hooks.patch(getattr(lr_scheduler, _kind), "step", _schedule)
register_optimizer_step_pre_hook(_note_update)
