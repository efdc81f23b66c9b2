"""`allgather` inside XLA, where the shape of every result is fixed when the call is traced.

It is one broadcast from each worker, which suits any dtype and device. Keras traces a step for
batches of any length once it has seen two, and XLA learns the length only later. Such a tensor
travels in blocks of one size.
"""

from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from kps.collectives.request import Request, Tensor
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.ops.tensorflow import exchange
from kps.runtime import session

_BLOCK_VALUES = 1 << 16
_FIX = "In XLA, allgather needs equal sizes on all workers. Otherwise pass jit_compile=False."


def gather(request: Request) -> Tensor:
    (tensor,), size = request.tensors, len(request.group)
    if session.current().replay:
        raise ConfigError(
            "kps.allgather cannot run in XLA under KPS_MIN_WORKERS, since the size of its result "
            "changes with the number of workers. Pass jit_compile=False."
        )

    def from_each(part: Tensor) -> Tensor:
        sent = replace(request, op=Op.BROADCAST, tensors=[part])
        requests = [replace(sent, argument=root) for root in range(size)]
        return tf.stack([result for (result,) in exchange.run(requests).tensors])

    shape = tf.shape(tensor)
    digits = tf.cast(tf.reshape(shape[:, None] // [10**6, 10**3, 1] % 10**3, [-1]), tf.float32)
    digits.set_shape([3 * tensor.shape.rank])  # Digits, because the comparison has a tolerance.
    title = "allgather's check of sizes"
    exchange.run([replace(request, op=Op.ALIKE, tensors=[digits], title=title, labels=[_FIX])])
    joined = tf.reshape(_in_blocks(from_each, tensor), tf.concat([shape[:1] * size, shape[1:]], 0))
    joined.set_shape([tensor.shape[0] and tensor.shape[0] * size, *tensor.shape[1:]])
    return joined


def reduce(request: Request) -> Tensor:
    (tensor,) = request.tensors

    def combine(part: Tensor) -> Tensor:
        return exchange.run([replace(request, tensors=[part])]).tensors[0][0][None]

    return tf.reshape(_in_blocks(combine, tensor), tf.shape(tensor))


@tf.autograph.experimental.do_not_convert
def _in_blocks(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`function` turns a vector into a stack of such. The result is that of the whole, flat."""
    flat = tf.reshape(tensor, [-1])
    if flat.shape.is_fully_defined():
        return function(flat)
    count = tf.size(flat)
    padded = tf.pad(flat, [[0, -count % _BLOCK_VALUES]])
    blocks = tf.map_fn(function, tf.reshape(padded, [-1, _BLOCK_VALUES]), parallel_iterations=1)
    return tf.reshape(tf.transpose(blocks, [1, 0, 2]), [blocks.shape[1], -1])[:, :count]
