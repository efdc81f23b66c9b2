"""Keeps traced exchanges in program order.

`tf.function` orders stateful ops only within one graph, and XLA orders calls by their data alone.
Both do order the uses of a variable, across conditionals, loops and nested functions. So every
collective reads this one before it starts, and writes it afterwards.
"""

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from kps.ops.tensorflow import devices


@functools.cache
def variable() -> Any:
    gpu = devices.gpu()  # XLA reads only the variables of the device that it compiles for.
    with tf.init_scope(), tf.device(gpu.name if gpu else "CPU"):
        # A tf.Variable may be made only in a function's first trace.
        return ResourceVariable(0, False, dtype=tf.int64, name="kps_order")
