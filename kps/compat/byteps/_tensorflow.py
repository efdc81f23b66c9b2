"""BytePS's names for TensorFlow and Keras."""

from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from kps import callbacks as _callbacks
from kps.collectives import tensors as _collectives
from kps.compat import _keras, _shared
from kps.compat._keras import broadcast_global_variables, load_model
from kps.compat._reduction import Reduction
from kps.compat._shared import Compression
from kps.frontends.keras import spreading as _spreading
from kps.frontends.keras.optimizer import distribute
from kps.runtime import session as _session
from kps.runtime.asking import size
from kps.runtime.session import local_rank, local_size, rank, shutdown

Average, Sum, Adasum = _shared.ReduceOp.Average, _shared.ReduceOp.Sum, _shared.ReduceOp.Adasum

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Sum",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_variables",
    "callbacks",
    "init",
    "load_model",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "shutdown",
    "size",
]


def init(lazy: bool = True) -> None:
    _session.init()


# Devices and scopes steer how BytePS gets a result, and do not change it.
def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    *,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: object = Average,
) -> Any:
    if use_locking:
        raise _shared.refuse("use_locking", use_locking, "Keras 3 optimizers do not lock.")
    if backward_passes_per_step != 1:
        advice = "Give the Keras optimizer gradient_accumulation_steps."
        raise _shared.refuse("backward_passes_per_step", backward_passes_per_step, advice)
    return distribute(optimizer, _shared.gradient_options(compression, sparse_as_dense, op))


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    sparse_as_dense: bool = False,
) -> Any:
    options = _shared.gradient_options(compression, sparse_as_dense, Average)
    return _keras.distributed_tape(gradtape, options)


def push_pull(
    tensor: Any,
    scope: str = "",
    average: bool | None = None,
    *,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    op: object = None,
    enable_async: bool = False,
    name: str | None = None,
) -> Any:
    if enable_async:
        raise _shared.refuse(
            "enable_async",
            enable_async,
            "For asynchronous training, set BYTEPS_ENABLE_ASYNC=1 and use DistributedOptimizer.",
        )
    return _keras.reduce([tensor], Reduction(_shared.chosen_op(op, average), compression), name)[0]


def broadcast(tensor: Any, root_rank: int, scope: str = "", name: str | None = None) -> Any:
    return _collectives.broadcast(tf.convert_to_tensor(tensor), root_rank, name=name)


def broadcast_variables(variables: Any, root_rank: int, scope: str = "") -> None:
    _spreading.broadcast_variables(variables, root_rank)


class _FromOptimizer(_callbacks.LearningRateScheduleCallback):
    """In BytePS `initial_lr` may be left out, and is then the optimizer's rate."""

    given_lr: float | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        if self.given_lr is None:
            self.given_lr = float(self.model.optimizer.learning_rate.numpy())
        self.initial_lr = self.given_lr


class _Schedule(_FromOptimizer):
    def __init__(
        self,
        multiplier: Any,
        start_epoch: float = 0,
        end_epoch: float | None = None,
        *,
        initial_lr: float | None = None,
        **options: Any,
    ) -> None:
        # A number is a constant here, and a rate of decay in Horovod.
        function = multiplier if callable(multiplier) else lambda epoch: multiplier
        options |= {} if callable(multiplier) else {"staircase": True}
        super().__init__(0, function, start_epoch=start_epoch, end_epoch=end_epoch, **options)
        self.given_lr = initial_lr


class _Warmup(_FromOptimizer, _callbacks.LearningRateWarmupCallback):
    def __init__(
        self, warmup_epochs: float = 5, *, initial_lr: float | None = None, **options: Any
    ) -> None:
        super().__init__(0, warmup_epochs=warmup_epochs, **options)
        self.given_lr = initial_lr


callbacks = SimpleNamespace(
    BroadcastGlobalVariablesCallback=_keras.BroadcastGlobalVariablesCallback,
    MetricAverageCallback=_keras.MetricAverageCallback,
    LearningRateScheduleCallback=_Schedule,
    LearningRateWarmupCallback=_Warmup,
)
