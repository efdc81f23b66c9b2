"""`Native` for TensorFlow."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kps.collectives.request import Tensor
from kps.dealing import chance
from kps.engine.arrays import Array
from kps.frontends import hooks
from kps.runtime import encoding, session

concretely = tf.init_scope
_OPS_FOR_A_CALL = 16  # So many eager ops take as long as one call of a tf.function.


def converted(leaf: Any) -> Tensor:
    if hasattr(leaf, "tocoo"):
        found = leaf.tocoo()
        indices = np.column_stack([found.row, found.col])
        return tf.sparse.reorder(tf.SparseTensor(indices, found.data, found.shape))
    is_own = not isinstance(leaf, np.ndarray) and tf.is_tensor(leaf)
    return leaf if is_own else tf.constant(encoding.to_array(leaf))


def concatenated(tensors: list[Tensor]) -> Tensor:
    is_sparse = isinstance(tensors[0], tf.SparseTensor)
    return tf.sparse.concat(0, tensors) if is_sparse else tf.concat(tensors, 0)


def zeros(shape: tuple[int, ...], dtype: str) -> Tensor:
    return tf.zeros(shape, dtype)


def copier(variables: list[Any]) -> Any:
    held = [(each.handle, each.dtype) for each in map(_held, variables)]

    def read() -> list[Tensor]:
        return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) for handle, dtype in held]

    is_few = len(held) <= _OPS_FOR_A_CALL
    return read if is_few else tf.function(read, autograph=False).get_concrete_function()


def assigner(variables: list[Any]) -> Any:
    held = [(v.handle, v.dtype.as_numpy_dtype, tuple(v.shape)) for v in map(_held, variables)]
    ends = np.cumsum([math.prod(shape) for _, _, shape in held]).tolist()

    def assign(vector: Array) -> None:
        for (handle, dtype, shape), start, end in zip(held, [0, *ends], ends, strict=False):
            value = vector[start:end].reshape(shape).astype(dtype)
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    return assign


def _held(variable: Any) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable


def apply(optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> None:
    optimizer.apply(gradients, weights)


def spec_of(part: Any) -> Any:
    def of_any_length(leaf: Any) -> Any:
        if not isinstance(leaf, tf.Tensor) or not leaf.shape.rank:
            return leaf
        return tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype)

    if part.place is not None:  # The script's step may need the number of rows as a constant.
        return part._replace(place=tf.TensorSpec([None] * 4 + [0], part.place.dtype))
    return part._replace(batch=keras.tree.map_structure(of_any_length, part.batch))


@contextlib.contextmanager
def drawing_apart(salt: Tensor) -> Iterator[None]:
    """The seeds of `tf.random` are fixed in a trace, which outlasts ranks and rows."""
    graph = tf.compat.v1.get_default_graph()
    if not tf.inside_function() or (seed := graph.seed) is None:
        yield
        return
    graph.seed = chance.derived(seed, session.current().name)
    try:
        yield
    finally:
        graph.seed = seed


def averaging_in_step(variables: list[Any], average: Any) -> Any:
    known = {id(each): variable for variable in variables for each in (variable, variable.value)}
    plain = tf.GradientTape.gradient

    def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        found = tf.nest.flatten(plain(tape, target, sources, *args, **kwargs))
        flat = [known.get(id(source), source) for source in tf.nest.flatten(sources)]
        # A layer may have been built within this step.
        own = [i for i, x in enumerate(flat) if isinstance(x, keras.Variable | tf.Variable)]
        own = [i for i in own if found[i] is not None]
        means = average([found[i] for i in own], [flat[i] for i in own]) if own else []
        for i, mean in zip(own, means, strict=True):
            found[i] = mean
        return tf.nest.pack_sequence_as(sources, found)

    return hooks.set_for_a_while(tf.GradientTape, "gradient", gradient)


def averaging_in_call(*_: Any) -> Any:
    return contextlib.nullcontext()
