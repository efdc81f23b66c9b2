"""The distributed optimizer."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import keras

from kps.collectives import gradients
from kps.collectives.backend import not_rewritten
from kps.collectives.gradients import Options
from kps.collectives.guard import require_worker
from kps.collectives.request import Request, Tensor
from kps.dealing import setting
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.frontends import guard, hooks
from kps.frontends.keras import internals, local_variables
from kps.frontends.keras.accumulation import Accumulation
from kps.frontends.keras.backends import native
from kps.frontends.keras.sharded import files
from kps.frontends.keras.sharded.slots import KerasShards
from kps.frontends.keras.sharded.update import Updater
from kps.frontends.keras.tables import updates
from kps.runtime import session
from kps.training import strategies
from kps.training.strategies import Strategy, Update
from kps.training.strategies.local import UNATTENDED

backend = native.backend
_NEEDS_FIT = (
    "Under KPS_MIN_WORKERS, shard_state cannot be used outside fit, since a step that loses a "
    "worker must be undone.\n  Train with fit and a kps callback, or unset KPS_MIN_WORKERS."
)


def distribute(optimizer: Any, options: Options, *choices: Any) -> Any:
    """Wraps the optimizer in place. `choices` are those of `strategies.choose`."""
    if isinstance(optimizer, str):
        optimizer = keras.optimizers.get(optimizer)
    refuse_legacy(optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            "DistributedOptimizer takes a Keras 3 optimizer, such as keras.optimizers.Adam(), "
            f"or a torch.optim.Optimizer, but got {optimizer!r}."
        )
    if (distributor := distributor_of(optimizer)) and distributor.updater:
        options = dataclasses.replace(options, shards_state=True)  # The other parts are gone.
    strategy = strategies.choose(backend, options, *choices)
    if strategy.method:
        _guard_train_on_batch()
    distributor = distributor or Distributor(innermost(optimizer), strategy)
    if options.shards_state:
        distributor.shard_state()
    distributor.strategy.finish()
    distributor.strategy, distributor.applied = strategy, False
    return optimizer


def install() -> None:
    def scaled_apply(plain: Any, scaler: Any, grads: Any, trainable_variables: Any = None) -> None:
        # The exchange goes before this check of the gradients. A worker that overflowed alone would
        # otherwise skip the step and stall the rest.
        found, apply = distributor_of(scaler), functools.partial(plain, scaler)
        exchanges = found and not found.is_averaged and found.strategy.is_synchronous
        if found and exchanges and not session.current().alone:
            return found.apply_scaled(scaler, apply, list(grads), trainable_variables)
        apply(grads, trainable_variables)

    def stateless_apply(plain: Any, scaler: Any, state: Any, grads: Any, weights: Any) -> Any:
        if not scaler.built:  # It says so.
            return plain(scaler, state, grads, weights)
        groups = internals.built_for(scaler), scaler.variables
        variables = [*groups[0], *groups[1]]

        def apply(_: Any, given: Any, __: Any) -> None:
            now = groups[0], scaler.variables  # A sharded update adds some.
            weights, state = ([variable.value for variable in group] for group in now)
            weights, state = plain(scaler, state, given, weights)
            for pair in zip([*now[0], *now[1]], [*weights, *state], strict=True):
                internals.stateless_scope().add_update(pair)

        with keras.StatelessScope(list(zip(variables, [*weights, *state], strict=True))):
            scaled_apply(apply, scaler, grads)
            return tuple([variable.value for variable in group] for group in groups)

    internals.scaled_apply.patch(scaled_apply)
    hooks.patch(keras.optimizers.LossScaleOptimizer, "stateless_apply", stateless_apply)


def refuse_legacy(given: Any) -> None:
    if any(kind.__module__.partition(".")[0] == "tf_keras" for kind in type(given).__mro__):
        raise ConfigError(
            f"kps trains Keras 3 models, but this {type(given).__name__} is from tf_keras, which "
            "is Keras 2.\n  Use `import keras` in place of tf_keras and tf.keras, and unset "
            "TF_USE_LEGACY_KERAS. Or write a loop with kps.DistributedGradientTape."
        )


def innermost(optimizer: Any) -> Any:
    scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if scales else optimizer


def steps_gathered_alone(optimizer: Any) -> int | None:
    """Returns how many batches' gradients a worker adds up before it exchanges them, if several.

    Dealt batches are exchanged one by one, so that a lost worker takes no gradient with it. So are
    those whose sum is sharded.
    """
    is_sharded = (found := distributor_of(optimizer)) and found.updater
    return None if setting.is_on() or is_sharded else optimizer.gradient_accumulation_steps


def distributor_of(optimizer: Any) -> "Distributor | None":
    return hooks.linked(innermost(optimizer))  # type: ignore[no-any-return]


def refuse_local_mode(model: Any) -> None:
    """Called outside kps's loop, where a step that is traced already would train hosts apart."""
    found = distributor_of(getattr(model, "optimizer", None))
    if found and found.strategy.method and session.has_peers():
        raise ConfigError(UNATTENDED)


@functools.cache
def _guard_train_on_batch() -> None:
    def train_on_batch(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_local_mode(model)
        return plain(model, *args, **kwargs)

    hooks.patch(keras.Model, "train_on_batch", train_on_batch)


class Distributor:
    """Stands in for `apply` on one optimizer instance.

    Attributes:
        applied: Whether an update has been traced or run with this strategy.
        count: What this worker's gradients count for, as in `Request`, within one step.
        started: As in `Update`, within one step.
        is_averaged: Whether the gradients that it is given are the workers' mean already.
        plain_apply: Keras's own.
        calls: How often `apply` and `apply_scaled` have been called.
        updater: Only if the state is sharded.
    """

    def __init__(self, optimizer: Any, strategy: Strategy) -> None:
        self.strategy, self.applied = strategy, False
        self.count: Tensor = None
        self.started: Any = None
        self.calls: Counter[str] = Counter()
        self._optimizer, self.is_averaged = optimizer, False
        self.updater: Updater | None = None
        self.plain_apply, vars(optimizer)["apply"] = optimizer.apply, self.apply
        native.watch_build(optimizer)
        hooks.link(optimizer, self)

    def shard_state(self) -> None:
        optimizer = self._optimizer

        def unwrap() -> None:
            del vars(optimizer)["apply"], vars(optimizer)["finalize_variable_values"]
            hooks.link(optimizer, None)

        def finalize(plain: Any, variables: Any) -> None:
            is_divided = self.updater and self.updater.shards.is_divided
            self.updater.take_averages() if self.updater and is_divided else plain(variables)

        if not self.updater:
            files.install()
            self.updater = Updater(KerasShards(optimizer, unwrap))
            plain = optimizer.finalize_variable_values
            vars(optimizer)["finalize_variable_values"] = functools.partial(finalize, plain)

    @not_rewritten
    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> Any:
        require_worker()
        optimizer, grads, self.applied = self._optimizer, list(grads), True
        self.calls["apply"] += 1
        if self.is_averaged and (not self.updater or self.updater.is_running):
            return self.plain_apply(grads, trainable_variables)
        variables = self._variables_for(trainable_variables)
        if session.current().alone or not grads or not variables:
            if self.updater and self.updater.shards.is_divided:
                self.updater.shards.require_job()
            own = gradients.scaled(backend, grads, self.strategy.options.scale)
            return self.plain_apply(own, variables or None)
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        if not optimizer.built:  # Now, since variables cannot be made inside a conditional.
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
            optimizer.built = True
        self._update(grads, variables, lambda averaged: self.plain_apply(averaged, variables))

    def apply_scaled(self, scaler: Any, plain: Any, grads: list[Tensor], given: Any) -> None:
        """Stands in for `plain`, with which a `LossScaleOptimizer` checks and applies."""
        self.calls["scaled"] += 1
        self.strategy.cannot_overlap("loss scaling must see every gradient before any update")
        variables = self._variables_for(given or None)

        def apply(averaged: list[Tensor]) -> None:
            with hooks.replaced(self, "is_averaged", True), contextlib.ExitStack() as stack:
                if self.updater:
                    stack.enter_context(
                        hooks.around(scaler, "check_finite", self.updater.are_finite)
                    )
                plain(averaged, variables)

        if steps_gathered_alone(self._optimizer):
            return self._apply_if_all_finite(scaler, plain, grads, variables)
        self._update(grads, variables, apply, scaler.dynamic_scale)

    def _variables_for(self, given: Any) -> list[Any]:
        return list(internals.built_for(self._optimizer) if given is None else given)

    def _update(
        self, grads: list[Tensor], variables: list[Any], apply: Any, scale: Any = None
    ) -> None:
        options, accumulation = self.strategy.options, None
        if self.updater and (self.is_averaged or self.updater.stands_in):
            return self._update_sharded(self.updater, Update(grads, variables, apply))
        if self.strategy.in_step:
            grads = grads if self.started else native.filled(grads, variables, options)
            shared = [each for each in variables if not local_variables.is_apart(each)]
            guard.count_update(native, shared, "optimizer", options)
        else:
            mode = "local" if self.strategy.method else "async"
            updates.refuse(variables, f'mode="{mode}"', "Leave the mode at its default.")
        if self.updater:
            return self._update_sharded(self.updater, Update(grads, variables, apply, self.count))
        if self._optimizer.gradient_accumulation_steps:
            updates.refuse_accumulation(self._optimizer, variables)
        if steps_gathered_alone(self._optimizer):
            accumulation = Accumulation(self._optimizer, grads, variables, options)
        with updates.pushed(grads, variables, self.count) as grads:
            self.strategy.apply(
                Update(grads, variables, apply, self.count, scale, accumulation, self.started)
            )

    def _update_sharded(self, updater: Updater, update: Update) -> None:
        if session.current().replay and not self.strategy.is_attended:
            raise ConfigError(_NEEDS_FIT)
        updater.shards.divide_if_built()
        options = None if self.is_averaged else self.strategy.options
        updater.apply(update, options, may_lack_workers=not setting.is_on())

    def _apply_if_all_finite(
        self, scaler: Any, plain: Any, grads: list[Tensor], variables: Any
    ) -> None:
        # Gradients do not travel in most batches, but a skipped one would shift the update steps.
        options = self.strategy.options
        grads = native.filled(grads, variables, options) if self.strategy.in_step else grads
        finite = backend.cast(scaler.check_finite(grads), "int32")
        request = Request(Op.MIN, [finite], "the finite check", options.name, group=options.group)
        results = backend.run([request])
        factor = 1 / backend.cast(results.tensors[0][0], "float32")  # Infinite after an overflow.
        spoilt = gradients.scaled(backend, grads, factor)
        backend.run_if(results.done, lambda: plain(spoilt, variables))
