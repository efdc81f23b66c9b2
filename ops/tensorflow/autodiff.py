"""`kps.collectives.backend.Autodiff` for TensorFlow."""

import dataclasses
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kps.collectives.request import Request, Tensor
from kps.engine.library import Op
from kps.ops.tensorflow import exchange, gathering, xla


def with_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], inputs: Sequence[Tensor]
) -> list[Tensor]:
    @tf.custom_gradient
    def function(*given: Tensor) -> Any:
        outputs = forward(list(given))
        return outputs, _held_by_graph(lambda *up: backward(list(map(_dense, up, outputs))))

    return list(function(*inputs))


def _held_by_graph(gradient: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow keeps a traced gradient for ever, and with it the model that it refers to."""
    if tf.executing_eagerly():
        return gradient
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:  # An outer one may outlive the graph of a branch or a loop.
        graph._kps_gradients = [*getattr(graph, "_kps_gradients", ()), gradient]
        graph = getattr(graph, "outer_graph", None)
        graph = graph if graph is not None and graph.building_function else None
    weak = weakref.proxy(gradient)
    return lambda *upstream: weak(*upstream)


def zeros_unless(condition: Tensor, tensor: Tensor) -> Tensor:
    return tf.where(condition, tensor, tf.zeros_like(tensor))


def reduce_scatter(request: Request, like: Tensor) -> Tensor:
    def run(op: Op, own: Tensor) -> Tensor:
        return exchange.run([dataclasses.replace(request, op=op, tensors=[own])]).tensors[0][0]

    rows = tf.shape(like, tf.int64)[0]
    if xla.is_tracing():
        total, first = gathering.reduce(request), rows * request.group.rank()
    else:
        mark = tf.constant(secrets.randbits(63), tf.int64)  # A trace outlasts ranks.
        marks, lengths = tf.unstack(run(Op.GATHER, tf.stack([mark, rows])[None]), 2, axis=1)
        first = tf.cumsum(lengths, exclusive=True)[tf.argmax(tf.equal(marks, mark))]
        total = run(request.op, *request.tensors)
    return tf.reshape(total[first : first + rows], tf.shape(like))


def rows_of(gradient: Tensor) -> tuple[Tensor, Tensor] | None:
    sparse = isinstance(gradient, tf.IndexedSlices) and not exchange.is_tracing_for_gpu()
    return (gradient.indices, gradient.values) if sparse else None


def from_rows(indices: Tensor, rows: Tensor, variable: Any) -> Tensor:
    return tf.IndexedSlices(rows, indices, tf.constant(list(variable.shape), indices.dtype))


def _dense(gradient: Tensor, output: Tensor) -> Tensor:
    return tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
