"""Runs requests by the way that suits them: eagerly, in a graph or in XLA, on the host or a GPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kps.collectives import counts
from kps.collectives.request import Request, Results, Tensor
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.ops.tensorflow import devices, gpu_check, kernels, xla
from kps.runtime import session


def run(requests: Sequence[Request]) -> Results:
    """Starts all requests in order, and only then waits for them."""
    placed = _placed(requests)
    return counts.divided(placed, _run(list(map(_multiplied, placed))))


def _run(requests: Sequence[Request]) -> Results:
    if xla.is_tracing():
        return xla.run(requests)
    job = session.current()

    def once() -> Results:
        with job.explaining(tf.errors.OpError):
            return kernels.wait(requests, kernels.start(requests))

    if tf.executing_eagerly():
        job.end_abandoned_fit()
    if not job.replay or not tf.executing_eagerly():
        return once()
    first = requests[0]
    results: Results = job.together(first.title, once, first.root, first.group.key)
    return Results(*tf.nest.map_structure(tf.convert_to_tensor, tuple(results)))


def start(requests: Sequence[Request]) -> list[Tensor]:
    """Starts the exchanges. Together with `wait`, it does what `run` does."""
    begin = xla.start if xla.is_tracing() else kernels.start
    return begin(list(map(_multiplied, _placed(requests))))


def wait(requests: Sequence[Request], handles: Sequence[Tensor]) -> Results:
    placed = _placed(requests)
    shaped = [counts.as_sent(request, tf.cast) for request in placed]
    return counts.divided(placed, (xla if xla.is_tracing() else kernels).wait(shaped, handles))


def refuse_other_runtimes() -> None:
    """Refuses runtimes that lack one program order, by which exchanges find each other."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise ConfigError(
            "kps cannot exchange tensors in a TensorFlow 1 graph, since a Session runs its ops in "
            "no fixed order.\n  Leave eager execution on, and put the step in a tf.function. Or "
            "fetch the values with Session.run, and pass those arrays to kps."
        )
    refuse_replicas(tf.distribute.get_strategy())


def refuse_replicas(strategy: Any) -> None:
    if strategy.num_replicas_in_sync > 1:
        raise ConfigError(
            f"kps cannot work under a {type(strategy).__name__} with several replicas.\n  Remove "
            "the strategy, and start one process for each GPU, as `kps run -n N` does."
        )


def works_in_xla(updates: bool) -> bool:
    """Returns whether XLA can exchange on its device. A job's first call may be collective.

    Args:
        updates: Whether that includes requests that only the host can make.
    """
    support = gpu_check.support()
    return support.xla and ((support.kernels and not updates) or not devices.gpu())


def is_tracing_for_gpu() -> bool:
    """Returns whether XLA is tracing for a GPU, where every tensor has a fixed size."""
    return xla.is_tracing() and devices.gpu() is not None


def _placed(requests: Sequence[Request]) -> list[Request]:
    session.current().refuse_child()
    refuse_other_runtimes()
    if xla.is_tracing() and not works_in_xla(requests[0].needs_host):
        raise ConfigError(
            "kps cannot exchange inside XLA on a GPU in asynchronous mode or with shard_state, "
            "nor after a warning that XLA is off. Pass jit_compile=False."
        )
    everything = is_tracing_for_gpu()
    return [
        dataclasses.replace(request, on_gpu=True) if everything or _suits_gpu(request) else request
        for request in requests
    ]


def _suits_gpu(request: Request) -> bool:
    # TensorFlow keeps int32 in host memory, and the other operations are rare or merge there.
    is_gradient = request.op <= Op.MAX and request.tensors[0].dtype.is_floating
    return is_gradient and not request.needs_host and gpu_check.support().kernels


def _multiplied(request: Request) -> Request:
    return counts.multiplied(request, tf.cast)
