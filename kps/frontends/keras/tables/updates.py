"""The tables' part of an optimizer's update.

Their gradients are pushed before the other gradients are exchanged, and committed where Keras
applies those. So an update that is cancelled, or skipped for an overflow, changes no row.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kps.collectives.request import Tensor
from kps.engine.tables import LOOKUPS
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native
from kps.frontends.keras.tables import links, rules
from kps.frontends.keras.tables.links import KerasTable, backend
from kps.runtime import session
from kps.tables import calls

_NOT_DISTRIBUTED = (
    "The table %s is shared by all workers, so only a distributed optimizer can train it.\n  Use "
    "kps.DistributedOptimizer(optimizer), with a plain tape."
)
_thread = threading.local()


def install() -> None:
    def apply(plain: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if links.any_exists():
            given = trainable_variables
            trainable_variables = list(internals.built_for(optimizer) if given is None else given)
            if links.tables_among(trainable_variables) and len(grads) == len(trainable_variables):
                return plain(optimizer, *_committed(optimizer, list(grads), trainable_variables))
            trainable_variables = None if given is None else trainable_variables
        return plain(optimizer, grads, trainable_variables)

    hooks.patch(keras.optimizers.Optimizer, "apply", apply)


def refuse(variables: Sequence[Any], what: str, fix: str) -> None:
    for table in links.tables_among(variables):
        raise ConfigError(f"The table {table.label} cannot be trained with {what}.\n  {fix}")


def refuse_accumulation(optimizer: Any, variables: Sequence[Any]) -> None:
    if optimizer.gradient_accumulation_steps:
        refuse(variables, "gradient_accumulation_steps", "Use larger batches, or more workers.")


@contextlib.contextmanager
def pushed(grads: list[Tensor], variables: Sequence[Any], count: Tensor) -> Iterator[list[Tensor]]:
    """Gives the gradients to exchange and to apply, meanwhile."""
    with hooks.replaced(_thread, "has_pushed", True):
        yield _push(grads, variables, count) if links.any_exists() else grads


@backend.opaque
def _push(grads: list[Tensor], variables: Sequence[Any], count: Tensor) -> list[Tensor]:
    if not (found := _with_gradients(grads, variables)):
        return grads
    for table in found.values():
        table.prepare_to_train()
    weight = ops.cast(1.0 if count is None else count, "float32")
    call = calls.push([t.handle for t in found.values()], weight, _stacked(grads, found))
    probes = dict(
        zip(found, ops.unstack(ops.reshape(backend.run(call), (-1, LOOKUPS))), strict=True)
    )
    return [probes.get(i, gradient) for i, gradient in enumerate(grads)]


@backend.opaque
def _committed(optimizer: Any, grads: list[Tensor], variables: list[Any]) -> tuple[Any, Any]:
    """Returns what is left for Keras to apply."""
    refuse_accumulation(optimizer, variables)
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
        optimizer.built = True
    if not (found := _with_gradients(grads, variables)):
        return grads, variables
    tables, scale = list(found.values()), optimizer.loss_scale_factor
    chosen = [rules.rule_of(t.optimizer or optimizer, t.label, scale) for t in tables]
    if not getattr(_thread, "has_pushed", False):
        if session.has_peers():
            raise ConfigError(_NOT_DISTRIBUTED % tables[0].label)
        grads = _push(grads, variables, None)
    iteration = ops.convert_to_tensor(internals.batches_applied(optimizer))
    common = optimizer.learning_rate
    own = (
        common if t.rate is None else t.rate(iteration) if callable(t.rate) else t.rate
        for t in tables
    )
    rates = ops.stack([ops.reshape(ops.cast(rate, "float32"), ()) for rate in own])
    numbers = (ops.cast(number, "int32") for number in (iteration, native.is_due()))
    handles = [table.handle for table in tables]
    backend.run(calls.commit(handles, chosen, _stacked(grads, found), rates, *numbers))
    rest = [i for i in range(len(grads)) if i not in found]
    if all(grads[i] is None for i in rest):  # Keras refuses a step that has no gradient.
        return [ops.zeros(LOOKUPS, "float32")], [variables[next(iter(found))]]
    return [grads[i] for i in rest], [variables[i] for i in rest]


def _with_gradients(grads: list[Tensor], variables: Sequence[Any]) -> dict[int, KerasTable]:
    found = {i: links.table_of(variable) for i, variable in enumerate(variables)}
    return {i: table for i, table in found.items() if table and grads[i] is not None}


def _stacked(grads: list[Tensor], found: dict[int, KerasTable]) -> Tensor:
    return ops.cast(ops.stack([grads[i] for i in found]), "float32")
