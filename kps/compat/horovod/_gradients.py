"""Horovod's optimizers and tapes for TensorFlow and Keras.

Devices, groups and the predivide factor steer how Horovod gets a result, and do not change it.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from kps.compat import _shared
from kps.compat._shared import Compression
from kps.compat.horovod._job import Average, global_process_set, group_for_gradients
from kps.errors import ConfigError
from kps.frontends.keras import local_variables, tape
from kps.frontends.keras.local_variables import Unaveraged
from kps.frontends.keras.optimizer import distribute, distributor_of, innermost
from kps.runtime import session


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    *,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: object = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: object = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    group = group_for_gradients(process_set)
    if use_locking:
        raise _shared.refuse("use_locking", use_locking, "Keras 3 optimizers do not lock.")
    passes, inner = backward_passes_per_step, innermost(optimizer)
    if passes < 1:
        raise ValueError(f"backward_passes_per_step must be 1 or more, but is {passes}.")
    scale = 1 if average_aggregated_gradients else passes
    options = _shared.gradient_options(compression, sparse_as_dense, op, scale, group)
    if passes > 1:
        if inner.built or inner.gradient_accumulation_steps:
            advice = "The optimizer must be new, and have no gradient_accumulation_steps."
            raise _shared.refuse("backward_passes_per_step", passes, advice)
        inner.gradient_accumulation_steps = passes
    local = Unaveraged(scale_local_gradients)
    optimizer = distribute(optimizer, dataclasses.replace(options, local=local))

    def register_local_var(var: Any) -> None:
        distributor = distributor_of(optimizer)
        if not distributor or not distributor.strategy.is_synchronous:
            raise ConfigError("Local variables need synchronous training.")
        _register(local, var)

    vars(optimizer)["register_local_var"] = register_local_var
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Any, name: str | None = None, *, local_layers: Any = None, **options: Any
) -> Any:
    variables = _variables_of(local_layers)
    optimizer = DistributedOptimizer(optimizer, name, **options)
    for variable in variables:
        optimizer.register_local_var(variable)
    return optimizer


class _Tape(tape.DistributedGradientTape):
    _local: Unaveraged

    def register_local_source(self, source: Any) -> None:
        _register(self._local, source)

    def gradient(self, *args: Any, use_generic_names: bool = False, **kwargs: Any) -> Any:
        return super().gradient(*args, **kwargs)

    def get_local_and_global_gradients(self, target: Any, sources: Any, **options: Any) -> Any:
        """Two lists of pairs of a source and its gradient."""
        found = self.gradient(target, sources, **options)
        pairs = list(zip(tf.nest.flatten(sources), tf.nest.flatten(found), strict=True))
        return tuple(
            [p for p in pairs if (p[0] in self._local) == wanted] for wanted in (True, False)
        )


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    sparse_as_dense: bool = False,
    op: object = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: object = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    group = group_for_gradients(process_set)
    options = _shared.gradient_options(compression, sparse_as_dense, op, group=group)
    wrapped = _Tape(gradtape)
    wrapped._local = Unaveraged(scale_local_gradients)
    wrapped._options = dataclasses.replace(options, local=wrapped._local)
    return wrapped


def PartialDistributedGradientTape(
    gradtape: Any, *args: Any, local_layers: Any = None, **options: Any
) -> Any:
    wrapped = DistributedGradientTape(gradtape, *args, **options)
    for variable in _variables_of(local_layers):
        wrapped.register_local_source(variable)
    return wrapped


def _register(local: Unaveraged, variable: Any) -> None:
    local.add(variable)
    if (job := session.current_if_any()) and job.replay:
        local_variables.refuse([variable], "KPS_MIN_WORKERS")


def _variables_of(layers: Iterable[Any] | None) -> list[Any]:
    listed = [layers] if isinstance(layers, keras.Layer) else list(layers or ())
    for layer in listed:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"local_layers must be Keras layers, but has {layer!r}.")
        if not layer.built:
            raise ValueError(f"The local layer {layer.name} has no weights yet. Build it first.")
    return [weight for layer in listed for weight in layer.weights]
