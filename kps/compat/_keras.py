"""What the adapters for TensorFlow and Keras have in common."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from kps import callbacks
from kps.collectives import tensors as collectives
from kps.collectives.gradients import Options
from kps.compat._reduction import Reduction
from kps.compat._shared import Compression, compressor, refuse
from kps.engine.codecs import codec_of
from kps.errors import ConfigError
from kps.frontends.keras import local_variables, saving, tape
from kps.frontends.keras.optimizer import distribute
from kps.frontends.keras.replica import replica_of


def distributed_tape(plain: Any, options: Options) -> tape.DistributedGradientTape:
    wrapped = tape.DistributedGradientTape(plain)
    wrapped._options = options
    return wrapped


def reduce(given: Iterable[Any], how: Reduction, name: str | None) -> list[Any]:
    """Some may be sparse."""
    listed = [t if isinstance(t, tf.IndexedSlices) else tf.convert_to_tensor(t) for t in given]
    dense = iter(how.allreduce([t for t in listed if not isinstance(t, tf.IndexedSlices)], name))
    return [
        _sparse(t, how, name) if isinstance(t, tf.IndexedSlices) else next(dense) for t in listed
    ]


def _sparse(tensor: Any, how: Reduction, name: str | None) -> Any:
    if how.op not in ("mean", "sum"):
        raise refuse("op", how.op, "Sparse tensors can only be summed or averaged.")
    both = tensor.values, tensor.indices
    values, indices = (collectives.allgather(t, name=name, group=how.group) for t in both)
    if (factor := how.prescale * how.postscale) != 1:
        values = tf.scalar_mul(factor, values)
    if how.op == "mean":
        size = len(how.group)
        values = values / size if values.dtype.is_floating else values // size
    return tf.IndexedSlices(values, indices, tensor.dense_shape)


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: object = Compression.none,
) -> Any:
    """Loads a `.keras` file, with its optimizer distributed again."""
    objects = {kind.__name__: kind for kind in custom_optimizers or ()} | (custom_objects or {})
    model = saving.load_plain(filepath, custom_objects=objects)
    for optimizer in replica_of(model).optimizers():
        distribute(optimizer, Options(codec=codec_of(compressor(compression))))
    return model


def broadcast_global_variables(root_rank: int) -> None:
    raise ConfigError(
        "TensorFlow 2 has no global variables. Call broadcast_variables(model.variables, "
        f"{root_rank}), or use callbacks.BroadcastGlobalVariablesCallback."
    )


# `device` only said where the exchange should run, which kps decides itself.
class BroadcastGlobalVariablesCallback(callbacks.BroadcastGlobalVariablesCallback):
    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__(root_rank)
        for variable in local_variables or ():
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        local_variables.set_apart(var)


class MetricAverageCallback(callbacks.MetricAverageCallback):
    def __init__(self, device: str = "") -> None:
        super().__init__()
