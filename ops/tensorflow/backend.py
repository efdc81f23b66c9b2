"""`kps.collectives.backend.Backend` for TensorFlow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kps.collectives.backend import Autodiff, Rebuild
from kps.collectives.request import Request, Results, Tensor
from kps.engine.library import Op
from kps.ops.tensorflow import algebra as algebra
from kps.ops.tensorflow import autodiff as _autodiff
from kps.ops.tensorflow import exchange, gathering, specs, xla
from kps.runtime import session

start, wait, spec = exchange.start, exchange.wait, specs.of
has_fixed_shapes = xla.is_tracing
autodiff: Autodiff = _autodiff


def is_tracing() -> bool:
    return bool(tf.inside_function())


def claims(values: Sequence[Any]) -> bool:
    return is_tracing() or any(tf.is_tensor(v) or hasattr(v, "__tf_tensor__") for v in values)


def flatten(nest: Any) -> tuple[list[Any], Rebuild]:
    return tf.nest.flatten(nest), functools.partial(tf.nest.pack_sequence_as, nest)


def convert(value: Any) -> Tensor | None:
    if value is None or isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        return None
    tensor = tf.convert_to_tensor(value)
    return None if tensor.dtype in (tf.string, tf.resource, tf.variant) else tensor


def length(tensor: Tensor) -> Tensor:
    known = (spec(tensor).shape or [None])[0]
    return tf.shape(tensor)[0] if known is None else known


def cast(value: Any, dtype: str, like: Any = None) -> Tensor:
    if isinstance(value, tf.IndexedSlices) and like is not None and spec(like).size is not None:
        value = tf.math.unsorted_segment_sum(value.values, value.indices, like.shape[0])
    dense = tf.cast(tf.convert_to_tensor(value), dtype)
    if like is not None and not tf.executing_eagerly():
        dense.set_shape(like.shape)
    return dense


def times(gradient: Tensor, factor: Tensor) -> Tensor:
    factor = tf.cast(factor, gradient.dtype) if tf.is_tensor(factor) else factor
    return tf.scalar_mul(factor, gradient)


def fingerprint(variable: Any) -> bytes:
    return bytes(tf.fingerprint(tf.reshape(variable, [1, -1])).numpy().tobytes())


def run(requests: Sequence[Request]) -> Results:
    first = requests[0]
    if session.current().alone:
        results = Results([list(request.tensors) for request in requests], True)
    elif first.op == Op.GATHER and xla.is_tracing():
        results = Results([[gathering.gather(r)] for r in requests], True)
    else:
        results = exchange.run(requests)
    if first.op not in (Op.MIN, Op.MAX):
        return results
    return results._replace(tensors=tf.nest.map_structure(tf.stop_gradient, results.tensors))


def run_if(
    condition: Tensor, action: Callable[[], object], otherwise: Callable[[], object] = lambda: None
) -> None:
    def branch(chosen: Callable[[], object]) -> None:
        chosen()

    tf.cond(condition, lambda: branch(action), lambda: branch(otherwise))
