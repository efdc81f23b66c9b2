"""The start and wait ops, eagerly or in a graph."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kps.collectives.request import Request, Results, Tensor
from kps.engine.library import GATHERS
from kps.ops import arguments
from kps.ops.tensorflow import control_dependencies, devices, loader, order, specs


def start(requests: Sequence[Request]) -> list[Tensor]:
    """Returns a handle for each request."""
    if tf.executing_eagerly():
        return list(map(_start, requests))
    with tf.control_dependencies([order.variable().read_value()]):
        handles = list(map(_start, requests))
    # A start on the host waits for a copy from the GPU, whose queue must stay full meanwhile.
    if requests[0].on_gpu or not devices.gpu():
        control_dependencies.start_promptly([handle.op for handle in handles])
    order.variable().assign(handles[-1], read_value=False)
    return handles


def wait(requests: Sequence[Request], handles: Sequence[Tensor]) -> Results:
    """Uses only the dtypes and shapes of the requests, so they may be those of another graph."""
    tensors, flags = [], []
    for request, handle in zip(requests, handles, strict=True):
        with _placed(request):
            done, results = _op(request, "wait")(handle, T=[t.dtype for t in request.tensors])
        if not tf.executing_eagerly():
            for result, shape in zip(results, request.result_shapes(), strict=True):
                grows = request.op in GATHERS and shape.rank is not None
                result.set_shape([None, *shape[1:]] if grows else shape)
        tensors.append(list(results))
        flags.append(done)
    with tf.device("CPU"):  # A conditional on a GPU's flag would wait for its stream.
        return Results(tensors, functools.reduce(tf.logical_and, flags))


def _start(request: Request) -> Tensor:
    with _placed(request):
        return _op(request, "start")(
            arguments.operands(request), spec=arguments.text(request, specs.of)
        )


def _op(request: Request, name: str) -> Any:
    if request.on_gpu:
        return getattr(loader.load("gpu"), f"kps_gpu_{name}")
    return getattr(loader.load("kernels"), f"kps_{name}")


def _placed(request: Request) -> Any:
    gpu = request.on_gpu and devices.gpu()
    return tf.device(gpu.name) if gpu else contextlib.nullcontext()
