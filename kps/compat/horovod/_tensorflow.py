"""Horovod's names for TensorFlow and Keras.

Devices and name scopes steer how Horovod gets a result, and do not change it.
"""

import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from kps import callbacks as _callbacks
from kps import layers as _layers
from kps.collectives import scattering as _scattering
from kps.collectives import tensors as _collectives
from kps.compat import _keras, _shared
from kps.compat._keras import broadcast_global_variables, load_model
from kps.compat._reduction import Reduction
from kps.compat._shared import Compression
from kps.compat.horovod import _job
from kps.compat.horovod._gradients import (
    DistributedGradientTape,
    DistributedOptimizer,
    PartialDistributedGradientTape,
    PartialDistributedOptimizer,
)
from kps.compat.horovod._job import *  # noqa: F403
from kps.compat.horovod._job import Average, global_process_set, group_of
from kps.engine.library import Op
from kps.frontends.keras import spreading as _spreading
from kps.frontends.tensorflow import ranks as _ranks

SyncBatchNormalization = _layers.SyncBatchNormalization

__all__ = [
    *_job.__all__,
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "PartialDistributedOptimizer",
    "SyncBatchNormalization",
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object_fn",
    "broadcast_variables",
    "callbacks",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "load_model",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]


def allreduce(
    tensor: Any,
    average: bool | None = None,
    *,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    op: object = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: object = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    return grouped_allreduce(
        [tensor],
        average,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        name=name,
        process_set=process_set,
    )[0]


def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    *,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    op: object = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: object = global_process_set,
    ignore_name_scope: bool = False,
) -> list[Any]:
    group = group_of(process_set)
    if isinstance(average, str):  # horovod.keras has the name in this place.
        average, name = None, average
    chosen = _shared.chosen_op(op, average)
    how = Reduction(chosen, compression, prescale_factor, postscale_factor, group)
    return _keras.reduce(tensors, how, name)


def reducescatter(
    tensor: Any,
    *,
    device_dense: str = "",
    compression: object = Compression.none,
    op: object = Average,
    name: str | None = None,
    process_set: object = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    group = group_of(process_set)
    chosen = _shared.chosen_op(op, None, "mean sum min max")
    how = Reduction(chosen, compression, prescale_factor, postscale_factor, group)
    return how.reducescatter(tf.convert_to_tensor(tensor), name)


def grouped_reducescatter(tensors: Iterable[Any], **options: Any) -> list[Any]:
    return [reducescatter(tensor, **options) for tensor in tensors]


def allgather(
    tensor: Any,
    name: str | None = None,
    *,
    ignore_name_scope: bool = False,
    process_set: object = global_process_set,
) -> Any:
    group = group_of(process_set)
    # Horovod averages the gradients of this and of broadcast.
    return _collectives.allgather_with(tf.convert_to_tensor(tensor), name, Op.MEAN, group)


def grouped_allgather(tensors: Iterable[Any], name: str | None = None, **options: Any) -> list[Any]:
    return [allgather(tensor, name, **options) for tensor in tensors]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    *,
    ignore_name_scope: bool = False,
    process_set: object = global_process_set,
) -> Any:
    group = group_of(process_set)
    both = _scattering.alltoall_with_splits(tf.convert_to_tensor(tensor), splits, name, group)
    return both[0] if splits is None else both


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    *,
    ignore_name_scope: bool = False,
    process_set: object = global_process_set,
) -> Any:
    group = group_of(process_set)
    return _collectives.broadcast_with(
        tf.convert_to_tensor(tensor), root_rank, name, Op.MEAN, group
    )


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: object = global_process_set,
) -> list[Any]:
    group = group_of(process_set)
    _collectives.broadcast_variables(listed := list(variables), root_rank, name=name, group=group)
    return list(map(tf.convert_to_tensor, listed))


def broadcast_variables(
    variables: Any, root_rank: int, process_set: object = global_process_set, inplace: bool = False
) -> None:
    group = group_of(process_set)
    _spreading.broadcast_variables(variables, root_rank, group=group)


def broadcast_object_fn(root_rank: int = 0, **options: Any) -> Callable[[Any], Any]:
    return functools.partial(_job.broadcast_object, root_rank=root_rank, **options)


def join() -> Any:  # type: ignore[no-redef]
    return tf.constant(_job.join())


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    if process_set_id:
        return tf.constant(_job.process_sets()[process_set_id].size())
    return tf.cast(_ranks.when_run("size"), tf.int32)


def rank_op(name: str | None = None) -> Any:
    return tf.cast(_ranks.when_run("rank"), tf.int32)


def local_size_op(name: str | None = None) -> Any:
    return tf.constant(_job.local_size())


def local_rank_op(name: str | None = None) -> Any:
    return tf.constant(_job.local_rank())


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    if process_set_id not in (known := _job.process_sets()):
        return tf.constant(-2)  # Horovod's number for an unknown set.
    return tf.constant(int(bool(known[process_set_id].included())))


class _Schedule(_callbacks.LearningRateScheduleCallback):
    def __init__(
        self,
        initial_lr: float,
        multiplier: Any,
        start_epoch: float = 0,
        end_epoch: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            initial_lr, multiplier, start_epoch=start_epoch, end_epoch=end_epoch, **options
        )


class _Warmup(_callbacks.LearningRateWarmupCallback):
    def __init__(self, initial_lr: float, warmup_epochs: float = 5, **options: Any) -> None:
        super().__init__(initial_lr, warmup_epochs=warmup_epochs, **options)


callbacks = SimpleNamespace(
    BroadcastGlobalVariablesCallback=_keras.BroadcastGlobalVariablesCallback,
    MetricAverageCallback=_keras.MetricAverageCallback,
    LearningRateScheduleCallback=_Schedule,
    LearningRateWarmupCallback=_Warmup,
)
