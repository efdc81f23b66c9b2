"""`kps.tables.calls.Backend` for TensorFlow."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from kps.collectives.backend import not_rewritten
from kps.collectives.request import Tensor
from kps.errors import ConfigError
from kps.ops.tensorflow import autodiff, devices, loader, order, xla
from kps.tables import calls
from kps.tables.calls import Call, Keys

_BLOCK_KEYS = 512

opaque = not_rewritten


def run(call: Call) -> Tensor:
    if tf.executing_eagerly():
        return tf.convert_to_tensor(calls.run_on_arrays(call))
    operands, token = list(map(tf.convert_to_tensor, call.operands)), order.variable().read_value()
    if xla.is_tracing():
        token, result = _in_xla(call, operands, token)
    else:
        size = tf.cast(call.size, tf.int64)
        token, result = loader.load("kernels").kps_tables(token, size, operands, text=call.text)
        result.set_shape([None if tf.is_tensor(call.size) else call.size])
    order.variable().assign(token, read_value=False)
    return result


def rows(keys: Keys, width: int, weight: Tensor) -> Tensor:
    def forward(given: list[Tensor]) -> list[Tensor]:
        return [_rows(keys, width, given[0])]

    def backward(upstream: list[Tensor]) -> list[Tensor]:
        return [run(calls.keep(keys, upstream[0]))]

    return autodiff.with_gradient(forward, backward, [tf.convert_to_tensor(weight)])[0]


def trace() -> object:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _rows(keys: Keys, width: int, weight: Tensor) -> Tensor:
    def look_up(vector: Tensor, count: Any) -> Tensor:
        call = calls.lookup(keys._replace(vector=vector), count * width, weight)
        return tf.reshape(run(call), [count, width])

    if (count := keys.vector.shape[0]) is not None:
        return look_up(keys.vector, count)
    count = tf.size(keys.vector)
    if not xla.is_tracing():
        return look_up(keys.vector, count)
    # A call's result must have a size that is known now, though XLA learns the batch's only later.
    places = tf.minimum(tf.range(count + -count % _BLOCK_KEYS), count - 1)
    blocks = tf.map_fn(
        not_rewritten(lambda block: look_up(block, _BLOCK_KEYS)),
        tf.reshape(tf.gather(keys.vector, places), [-1, _BLOCK_KEYS]),
        parallel_iterations=1,
        fn_output_signature=tf.TensorSpec([_BLOCK_KEYS, width], tf.float32),
    )
    return tf.reshape(blocks, [-1, width])[:count]


def _in_xla(call: Call, operands: list[Tensor], token: Tensor) -> list[Tensor]:
    if devices.gpu():
        raise ConfigError(
            "A ShardedEmbedding's rows reach a GPU through the host, which TensorFlow's XLA cannot "
            "call. Pass jit_compile=False."
        )
    loader.load("xla")
    sizes = (tf.size(each, tf.int64) * each.dtype.size for each in operands)
    given = [token, tf.stack([len(operands), 4 * call.size, *sizes]), *operands]
    types, shapes = [tf.int64, tf.float32], [(), (call.size,)]
    return list(
        gen_xla_ops.xla_custom_call_v2(given, "kps_xla_tables", call.text, True, types, shapes)
    )
