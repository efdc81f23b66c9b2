"""`kps.collectives.backend.Algebra` for TensorFlow."""

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from kps.collectives.request import Tensor
from kps.engine.arrays import Array

reshape, where, amax, sum = tf.reshape, tf.where, tf.reduce_max, tf.reduce_sum
prod, concatenate, transposed = tf.reduce_prod, tf.concat, tf.transpose


class _Cell:
    def __init__(self, first: Array, like: Tensor) -> None:
        with tf.init_scope():  # A tf.Variable would have the step traced twice.
            self._variable = ResourceVariable(first, False)

    def read(self) -> Tensor:
        return self._variable.read_value()

    def write(self, value: Tensor) -> None:
        self._variable.assign(value, read_value=False)


cell = _Cell


def orthonormal(matrix: Tensor) -> Tensor:
    return tf.linalg.qr(matrix)[0]


def constant(array: Array, like: Tensor) -> Tensor:
    return tf.constant(array)
