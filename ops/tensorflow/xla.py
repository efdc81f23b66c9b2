"""The start and wait calls inside an XLA computation.

XLA orders calls by their data alone. Left free, it may put one wait before another start, which
deadlocks. So a token runs through all calls. It comes from the order variable and returns there,
which also keeps a call whose result is unused from being pruned.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from kps.collectives.request import Request, Results, Tensor
from kps.engine.library import GPU_ROOM, Op
from kps.ops import arguments
from kps.ops.tensorflow import loader, order, specs

_TOKEN, _FLAG = (tf.int64, ()), (tf.bool, ())


def is_tracing() -> bool:
    return tf.inside_function() and tf.__internal__.get_enclosing_xla_context() is not None


def run(requests: Sequence[Request]) -> Results:
    """Those with owners come last, and run one after the other while the rest are under way."""
    plain = [request for request in requests if not request.owned]
    handles = start(plain) if plain else []
    parts = [_exchange(request) for request in requests[len(plain) :]]
    return Results.joined([wait(plain, handles), *parts] if plain else parts)


def start(requests: Sequence[Request]) -> list[Tensor]:
    """The requests are all on the GPU, or none is. Returns a handle for each."""
    for request in requests:
        _check(request)
    loader.load("gpu" if requests[0].on_gpu else "xla")
    token, handles = order.variable().read_value(), []
    for request in requests:
        handle, token = (_start_on_gpu if request.on_gpu else _start)(request, token)
        handles.append(handle)
    order.variable().assign(token, read_value=False)
    return handles


def wait(requests: Sequence[Request], handles: Sequence[Tensor]) -> Results:
    token, tensors, flags = order.variable().read_value(), [], []
    for request, handle in zip(requests, handles, strict=True):
        token, done, *results = (_wait_on_gpu if request.on_gpu else _wait)(request, handle, token)
        tensors.append(results)
        flags.append(done)
    order.variable().assign(token, read_value=False)
    return Results(tensors, functools.reduce(tf.logical_and, flags))


def _exchange(request: Request) -> Results:
    loader.load("xla")
    operands = [order.variable().read_value(), *arguments.operands(request)]
    outputs = zip((each.dtype for each in request.tensors), request.result_shapes(), strict=True)
    text = arguments.text(request, specs.of)
    token, done, *tensors = _call("kps_xla_exchange", operands, text, [_TOKEN, _FLAG, *outputs])
    order.variable().assign(token, read_value=False)
    return Results([tensors], done)


def _start(request: Request, token: Tensor) -> list[Tensor]:
    shapes = [tf.shape(tensor, tf.int64) for tensor in request.tensors]
    operands = [token, tf.concat([*shapes, [0]], 0), *arguments.operands(request)]
    return _call("kps_xla_start", operands, arguments.text(request, specs.of), [_TOKEN, _TOKEN])


def _wait(request: Request, handle: Tensor, token: Tensor) -> list[Tensor]:
    outputs = [(tensor.dtype, tensor.shape) for tensor in request.tensors]
    if request.op == Op.ROWS:
        outputs = [(outputs[1][0], [request.argument, *outputs[1][1][1:]])]
    return _call("kps_xla_wait", [handle, token], "", [_TOKEN, _FLAG, *outputs])


# Tensors pass as vectors, because XLA:GPU is free to choose the layout of anything else.
def _start_on_gpu(request: Request, token: Tensor) -> list[Tensor]:
    vectors = [tf.reshape(tensor, [-1]) for tensor in request.tensors]
    text = arguments.text(request, specs.of)
    if request.room is not None:
        _, token = _call("kps_gpu_start", [token, *vectors, request.room], text, [_FLAG, _TOKEN])
        return [request.room, token]
    size = sum(vector.shape[0] * vector.dtype.size for vector in vectors) + GPU_ROOM
    return _call("kps_gpu_start", [token, *vectors], text, [(tf.uint8, [size]), _TOKEN])


def _wait_on_gpu(request: Request, handle: Tensor, token: Tensor) -> list[Tensor]:
    outputs = [(tensor.dtype, [tensor.shape.num_elements()]) for tensor in request.tensors]
    token, done, *vectors = _call("kps_gpu_wait", [handle, token], "", [_TOKEN, _FLAG, *outputs])
    return [token, done, *map(tf.reshape, vectors, (t.shape for t in request.tensors))]


def _call(
    target: str, operands: list[Tensor], config: str, results: Sequence[tuple[Any, Any]]
) -> list[Tensor]:
    dtypes, shapes = zip(*results, strict=True)
    return list(gen_xla_ops.xla_custom_call_v2(operands, target, config, True, dtypes, shapes))


def _check(request: Request) -> None:
    for tensor in request.tensors:
        if not (tensor.shape[1:] if request.op == Op.ROWS else tensor.shape).is_fully_defined():
            raise TypeError(
                f"Inside XLA, {request.title} needs shapes that are known when it is traced, but "
                f"got {tensor.shape}. Use tf.ensure_shape, or pass jit_compile=False."
            )
