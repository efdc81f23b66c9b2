"""One parameter, and what kps knows of its gradient."""

import weakref
from typing import Any, Protocol

import torch

from kps.collectives.identity import ByIdentity
from kps.collectives.request import Tensor
from kps.errors import ConfigError
from kps.frontends.torch import hook_check, internals, watching
from kps.frontends.torch.flight import Flight, gradient_of, put_gradient
from kps.frontends.torch.reports import ABSENT, DENSE, Base, Gradient, Own
from kps.frontends.torch.watching import Use
from kps.runtime import session

_UNSEEN = (
    "The model has used {} where Python cannot see it, as TorchScript does, before "
    'overlap="forward" had updated it.\n  Leave that argument out.'
)
_UNFINISHED = (
    "A backward pass has failed after it had sent the gradient of {}, and the other workers have "
    "that already.\n  Let the error end the job, or make the pass under optimizer.no_sync()."
)
_weights: ByIdentity["weakref.ref[Weight]"] = ByIdentity()


class Owner(Protocol):
    """What a weight needs of its `kps.frontends.torch.reducer.Group`."""

    watches: bool
    factor: int

    @property
    def is_active(self) -> bool: ...

    def before_gradient(self, weight: "Weight") -> None: ...

    def after_gradient(self, weight: "Weight") -> None: ...

    def before_use(self, weight: "Weight", use: Use) -> None: ...


def known(parameter: Tensor) -> "Weight | None":
    found = _weights.get(parameter)
    return found() if found else None


def weight_of(parameter: Tensor) -> "Weight":
    """Returns a parameter's `Weight`, which the parameter's hooks keep alive."""
    if not (weight := known(parameter)):
        _weights.setdefault(parameter, weakref.ref(weight := Weight(parameter)))
    return weight


class Weight:
    """Its methods must be called under `internals.as_plain_tensors`.

    Attributes:
        owner: The group that averages its gradient: that which asked last.
        base: What the gradient holds that all workers have too.
        own: What has added to the gradient since then.
        flight: The exchange of its gradient, until that has landed.
        is_reported: False from the start of that exchange until a report has told of it.
        is_exposed: Whether the script may hold its gradient's memory in a tensor that is not
            watched, such as a slice or a flat buffer.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.name = parameter, "a parameter"
        self.owner: Any = None
        self.base, self.own = Base.NOTHING, Own.NOTHING
        self._changes = 0
        self.flight: Flight | None = None
        self.is_reported, self.is_exposed, self._is_set_aside = True, False, False
        self._tensors: list[Tensor] = []  # The gradient, and then its aliases.
        self._version, self._hooks_seen = 0, 1
        self._is_summed = self._has_stepped = False  # The former means times `Owner.factor`.
        trains = parameter.requires_grad
        parameter.requires_grad_(True)  # One that is frozen now may be trained later.
        self._hook = parameter.register_hook(_hook(self._before_gradient))
        # The collector does not see through this kind of hook, which must not close a cycle.
        itself = weakref.proxy(self)
        internals.register_first(parameter, _hook(lambda: itself._after_gradient()))
        parameter.requires_grad_(trains)

    @property
    def is_active(self) -> bool:
        return bool(self.owner and self.owner.is_active)

    @property
    def has_more(self) -> bool:
        """Whether the gradient has grown since its bucket left, within the same pass."""
        return self._is_set_aside

    def follow_assignments(self) -> None:
        """Makes `parameter.grad = ...` tell this weight. Reading stays torch's, if it can."""
        kind = (
            torch.nn.Parameter if isinstance(self.parameter, torch.nn.Parameter) else torch.Tensor
        )
        wanted = _GRAD_IF_SHARDED if self.owner.is_sharded else _GRAD
        if kind.grad not in (wanted, _GRAD_IF_SHARDED):
            kind.grad = wanted

    def look(self) -> None:
        """Notices a change that no hook has told of, as through a tensor that shares its memory."""
        if not self.is_reported or self._is_set_aside:
            return
        gradient = gradient_of(self.parameter)
        if gradient is not (self._tensors[0] if self._tensors else None):
            self.assigned(gradient)
        elif gradient is not None and internals.version(gradient) != self._version:
            self.own = self.own or Own.ASSIGNMENT
            self._is_summed &= not self._has_stepped

    def described(self, offers: bool) -> Gradient:
        gradient = self._tensors[0] if self._tensors else None
        if not self.is_reported:
            return Gradient(DENSE, self.base, self.own, self._changes)
        form = (
            ABSENT if gradient is None else gradient.sparse_dim() if gradient.is_sparse else DENSE
        )
        return Gradient(form, self.base, self.own if offers else Own.NOTHING, self._changes)

    def sent(self, is_late: bool) -> None:
        """Records that all workers know of its flight, so that its gradient counts as the mean."""
        self.base = Base.LATE_MEAN if is_late else Base.MEAN
        self.own = Own.BACKWARD if self._is_set_aside else Own.NOTHING
        self.is_reported, self._changes = True, 0

    def resume(self) -> None:
        """Takes up the watch again after a step, whose optimizer may have used the gradient."""
        self.base, self._changes, self._has_stepped = min(self.base, Base.MEAN), 0, True
        self.keep(gradient_of(self.parameter))

    def forget(self) -> None:
        """Lets go of its gradient, so that the memory is free once the parameter does too."""
        self.base, self.own, self.is_reported = Base.NOTHING, Own.NOTHING, True
        self.keep(None)

    def restart(self) -> None:
        self.forget()
        self.keep(gradient := gradient_of(self.parameter))
        self.base, self._changes = Base.NOTHING if gradient is None else Base.MEAN, 0

    def landed(self, mean: Tensor) -> None:
        """Puts back a gradient that was set aside in flight, with what has come since."""
        if self._is_set_aside:
            self._is_set_aside, more = False, gradient_of(self.parameter)
            put_gradient(self.parameter, mean if more is None else mean.add_(more))
        elif self.owner.factor != 1:
            mean.mul_(self.owner.factor)
            self._is_summed, self._has_stepped = True, False
        if self._tensors and mean is self._tensors[0]:
            self._version = internals.version(mean)

    def undo_sum(self) -> None:
        """Turns a sum back into the mean, to which workers can add and which can travel again."""
        if self._is_summed and (gradient := gradient_of(self.parameter)) is not None:
            self._version = internals.version(gradient.div_(self.owner.factor))
        self._is_summed = False

    def assigned(self, gradient: Tensor) -> None:
        self._require_reported()
        # Until the step, what takes the place of a sum has been computed from it.
        self._is_summed &= gradient is not None and not self._has_stepped
        self.base, self.own = Base.NOTHING, Own.NOTHING if gradient is None else Own.ASSIGNMENT
        self._changes = 0
        earlier = list(self._tensors) if self.flight and self.owner.watches else []
        self.keep(gradient)
        self.is_exposed = gradient is not None
        for tensor in earlier:
            if self.flight and tensor is not gradient:
                self.flight.watch(tensor)

    def keep(self, gradient: Tensor) -> None:
        """Takes `gradient` as the one that it has seen, in its present version."""
        if not (self._tensors and gradient is self._tensors[0]):
            self.release()
            self._tensors, self.is_exposed = [] if gradient is None else [gradient], False
        if gradient is not None:
            self._version = internals.version(gradient)
            if self.owner.watches:
                watching.watch(gradient, self)

    def watch(self, alias: Tensor) -> None:
        self._tensors.append(alias)
        watching.watch(alias, self)

    def release(self) -> None:
        """Makes its gradient a plain tensor until the next call of `keep`."""
        for tensor in self._tensors:
            watching.release(tensor)
        del self._tensors[1:]

    def before_use(self, use: Use) -> None:
        if use is not Use.VIEWS and self.is_active:
            if use is Use.CLEARS:
                self._require_reported()
            self.look()
            self.is_exposed |= use in (Use.READS, Use.REPLACES)
            self.owner.before_use(self, use)
            if use is Use.ADDS and self._has_stepped:
                self.undo_sum()

    def after_use(self, use: Use) -> None:
        if use in (Use.VIEWS, Use.READS):
            return
        if use in (Use.CLEARS, Use.REPLACES):
            self.base, self.own, self._changes = Base.NOTHING, Own.NOTHING, 0
            self._is_summed &= use is Use.REPLACES and not self._has_stepped
        if use in (Use.REPLACES, Use.ADDS):
            self.own = Own.ADDITION if use is Use.ADDS else Own.ASSIGNMENT
        elif use is not Use.CLEARS and (self.base or self.own):
            self._changes += 1
            self.base = Base.CHANGED_MEAN if self.base else Base.NOTHING
        self._version = internals.version(self._tensors[0])

    def _before_gradient(self) -> None:
        if not self.is_active:
            return
        if (count := len(hooks := internals.gradient_hooks(self.parameter))) > self._hooks_seen:
            self._hooks_seen = count
            hook_check.install(hooks, self._hook.id, self.name)
        if self.flight and self.flight.has_update:
            raise session.current().fail(ConfigError(_UNSEEN.format(self.name)))
        self.owner.before_gradient(self)
        self.look()
        if self.flight and self.is_reported:
            self.flight.land()  # The engine is writing to what torch is about to add to.
        elif self.flight and not self._is_set_aside:
            # Waiting could be for ever, since others may send it only at the end of their pass. So
            # the rest is gathered apart, and is added when the flight lands.
            self._is_set_aside = True
            put_gradient(self.parameter, None)
        self.undo_sum()

    def _after_gradient(self) -> None:
        if self.is_active:
            self.own = self.own or Own.BACKWARD
            if self.is_reported:
                self.keep(gradient_of(self.parameter))
            self.owner.after_gradient(self)

    def _require_reported(self) -> None:
        if not self.is_reported:
            raise session.current().fail(ConfigError(_UNFINISHED.format(self.name)))


def _hook(action: Any) -> Any:
    @internals.not_compiled
    def hook(_: Tensor) -> None:
        with internals.as_plain_tensors():
            action()

    return torch.utils.hooks.unserializable_hook(hook)


@internals.not_compiled
def _assign(parameter: Tensor, gradient: Tensor) -> None:
    weight = known(parameter)
    if not (weight and weight.is_active and weight.owner.watches):
        put_gradient(parameter, gradient)
        return
    with internals.as_plain_tensors():
        if gradient is not gradient_of(parameter):  # `grad += ...` assigns the same tensor.
            watching.announce_read(gradient)
            put_gradient(parameter, gradient)
            weight.assigned(gradient)


@internals.not_compiled
def _read(parameter: Tensor) -> Tensor:
    """Where a pass leaves the gradients each worker's own, no read may go past the subclass."""
    weight = known(parameter)
    owner = weight.owner if weight and weight.is_active else None
    if owner and owner.is_sharded and not internals.is_in_backward():
        with internals.as_plain_tensors():
            owner.before_lookup(weight)
    return gradient_of(parameter)


_GRAD = property(internals.GRAD.__get__, _assign, lambda parameter: _assign(parameter, None))
_GRAD_IF_SHARDED = _GRAD.getter(_read)
