"""Finds out how a number that the script computed adds up over the rows of a batch.

`add_loss`, and a loss function that returns a scalar, hand Keras a value that may be a mean, a sum
or a sum over some count. Only its graph tells which. The real trace will not do, since a known
batch size is there just a constant, so the step is traced once more, for batches of any length.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kps.collectives.request import IN_FULL, Tensor
from kps.frontends.reductions import Reached, positive
from kps.log import logger

_SAME = {"Identity", "IdentityN", "Cast", "Neg", "Reshape", "Squeeze", "ExpandDims", "StopGradient"}
_ADDS = {"Add", "AddV2", "Sub", "AddN", "Pack", "ConcatV2"}
_DIVIDES = {"RealDiv", "Div", "DivNoNan"}
_REDUCES = {"Sum", "Mean", "L2Loss"}
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
_MEASURES = {"Shape", "Size", "OnesLike", "ZerosLike"}
_SELECTS = {"Where", "Unique", "UniqueV2", "DynamicPartition", "RaggedTensorFromVariant"}


class Form(enum.Enum):
    FIXED = enum.auto()  # It does not depend on the batch.
    SUM = enum.auto()
    MEAN = enum.auto()
    UNKNOWN = enum.auto()


class Kind(NamedTuple):
    form: Form
    count: Tensor = None  # What a mean is over. None stands for the batch's rows.


_FIXED, _SUM, _UNKNOWN = Kind(Form.FIXED), Kind(Form.SUM), Kind(Form.UNKNOWN)


def specs_of(data: Any) -> list[Any]:
    """For the tensors in a batch, with any number of rows."""
    specs = [tf.type_spec_from_value(leaf) for leaf in _tensors_in(data)]
    return [spec._unbatch()._batch(None) if spec.shape.rank else spec for spec in specs]


class Analysis:
    """Of the `length` values that `step` hands to its second argument."""

    def __init__(self, step: Callable[..., None], data: Any, length: int, model: Any) -> None:
        self._kinds = [_UNKNOWN] * length
        specs = specs_of(data)
        dense = all(isinstance(spec, tf.TensorSpec) for spec in specs)

        def trace(*tensors: Tensor) -> list[Tensor]:
            given, graph = iter(tensors), tf.compat.v1.get_default_graph()
            try:
                batch = keras.tree.map_structure(lambda x: x if x is None else next(given), data)
                step(batch, _reach)
            except Reached as reached:
                kinds = map(_Reader(dense).kind_of, reached.values)
                usable = [
                    k if k.count is None or k.count.graph is graph else _UNKNOWN for k in kinds
                ]
                self._kinds = usable if len(usable) == length else self._kinds
            return [tf.cast(k.count, tf.float32) for k in self._kinds if k.count is not None]

        try:
            with tf.init_scope():
                whole = tf.compat.v1.wrap_function(trace, specs)
                inputs = whole.inputs[: len(tf.nest.flatten(specs, expand_composites=True))]
                self._counting = whole.outputs and whole.prune(inputs, whole.outputs)
        except Exception:  # The step needs its batch size, or runs only eagerly.
            logger.debug("The step cannot be traced for batches of any length.", exc_info=True)
            self._kinds, self._counting = [_UNKNOWN] * length, None

    def counts(self, data: Any, rows: Tensor) -> Iterator[tuple[Tensor, bool]]:
        """For each value: its count, as in `Term`, and whether that is more than a guess."""
        tensors = tf.nest.flatten(_tensors_in(data), expand_composites=True)
        found = iter(self._counting(*map(tf.convert_to_tensor, tensors)) if self._counting else ())
        for form, count in self._kinds:
            if form in (Form.FIXED, Form.SUM):
                yield (IN_FULL if form == Form.SUM else None), True
            else:
                yield positive(rows if count is None else next(found)), form == Form.MEAN


def _reach(values: Sequence[Tensor]) -> None:
    raise Reached(values)


def _tensors_in(data: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(data) if leaf is not None]


class _Reader:
    """Works back from a value to the ops that reduce over the batch. In doubt it says UNKNOWN."""

    def __init__(self, dense: bool) -> None:
        self._dense = dense
        self.kind_of = functools.partial(self._remembered, {})

    def _remembered(self, known: dict[Any, Kind], tensor: Tensor) -> Kind:
        if tensor.ref() not in known:
            known[tensor.ref()] = self._kind(tensor)
        return known[tensor.ref()]

    def _kind(self, tensor: Tensor) -> Kind:
        op, inputs = tensor.op, list(tensor.op.inputs)
        if not _depends_on_batch(tensor):
            return _FIXED
        if _has_rows(tensor):
            return _UNKNOWN
        if _is_reduction(op) and _has_rows(inputs[0]):
            return self._reduction(op)
        if op.type == "Size":
            return _SUM
        if op.type in ("StridedSlice", "Prod") and _peeled(inputs[0]).op.type == "Shape":
            return _dimensions(op)
        if op.type in _SAME or _is_reduction(op):
            return self.kind_of(inputs[tensor.value_index])
        if op.type in _ADDS:
            return self._added([x for x in inputs if x.dtype == tensor.dtype and not _is_zero(x)])
        if op.type == "Prod" and _peeled(inputs[0]).op.type == "Pack":
            return self._multiplied(_peeled(inputs[0]).op.inputs)
        if op.type == "Mul":
            return self._multiplied(inputs)
        if op.type in _DIVIDES:
            return self._divided(self.kind_of(inputs[0]), inputs[1])
        return _UNKNOWN

    def _reduction(self, op: Any) -> Kind:
        values = op.inputs[0]
        factors = list(_common_factors(values))
        if _uses_statistic(values, [factor for _, factor in factors]):
            return _UNKNOWN
        if op.type not in ("Sum", "L2Loss"):
            return _UNKNOWN if factors else self._mean_over(tf.size(values))
        # Gathered rows may be in every worker's sum, or in one.
        types = {each.type for each in _ancestors(values, _has_rows)} - {"KpsTables"}
        if any(name.startswith("Kps") for name in types):
            return _UNKNOWN
        if len(factors) == 1 and factors[0][0] and op.type == "Sum":
            return self._divided(_SUM, factors[0][1])
        return _UNKNOWN if factors else _SUM

    def _added(self, inputs: list[Tensor]) -> Kind:
        kinds = list(map(self.kind_of, inputs))
        varying = [kind for kind in kinds if kind.form != Form.FIXED]
        if not varying:
            return _FIXED
        first = varying[0]
        alike = all(kind.form == first.form and kind.count is first.count for kind in varying)
        # A constant within a sum would be counted once for each worker.
        return first if alike and (first.form != Form.SUM or varying == kinds) else _UNKNOWN

    def _multiplied(self, inputs: Sequence[Tensor]) -> Kind:
        varying = [kind for kind in map(self.kind_of, inputs) if kind.form != Form.FIXED]
        return (varying or [_FIXED])[0] if len(varying) <= 1 else _UNKNOWN

    def _divided(self, kind: Kind, divisor: Tensor) -> Kind:
        if self.kind_of(divisor).form == Form.FIXED:
            return kind
        count = _unguarded(divisor)
        sums = kind.form == self.kind_of(count).form == Form.SUM
        return self._mean_over(count) if sums and count.shape.num_elements() == 1 else _UNKNOWN

    def _mean_over(self, count: Tensor) -> Kind:
        by_value = {op.type for op in _ancestors(count, lambda x: x.op.type not in _MEASURES)}
        if by_value & _READS:  # Its own gradient would be a part of the loss's, as in Dice.
            return _UNKNOWN
        types = {op.type for op in _ancestors(count)}
        if self._dense and "Placeholder" not in by_value and not types & _SELECTS:
            return Kind(Form.MEAN)
        if any(name.startswith(("Kps", "Random")) for name in types):  # It cannot be run twice.
            return _UNKNOWN
        return Kind(Form.MEAN, tf.reshape(count, []))


def _has_rows(tensor: Tensor) -> bool:
    return not tensor.shape.is_fully_defined()


def _is_reduction(op: Any) -> bool:
    # Keras takes a mean of float16 in a function of its own.
    is_call = op.type == "PartitionedCall"
    return op.type in _REDUCES or (is_call and "xla_reduce_mean" in op.get_attr("f").name)


def _ancestors(tensor: Tensor, through: Callable[[Tensor], bool] = lambda _: True) -> set[Any]:
    found, stack = set(), [tensor]
    while stack:
        if through(tensor := stack.pop()) and tensor.op not in found:
            found.add(tensor.op)
            stack += tensor.op.inputs
    return found


def _depends_on_batch(tensor: Tensor) -> bool:
    # Variables and large constants are placeholders too, of a known shape.
    sources = (op.outputs[0] for op in _ancestors(tensor) if op.type == "Placeholder")
    return any(source.dtype != tf.resource and _has_rows(source) for source in sources)


def _dimensions(op: Any) -> Kind:
    """The kind of a slice, or of the product, of a tensor's shape."""
    if op.type == "Prod":
        return _SUM
    shape = _peeled(op.inputs[0]).op.inputs[0].shape
    begin = tf.get_static_value(op.inputs[1])
    if begin is None or not shape.rank or op.outputs[0].shape.num_elements() != 1:
        return _UNKNOWN
    axis = int(begin[0]) % shape.rank
    return _SUM if shape[axis] is None and axis == shape.as_list().index(None) else _FIXED


def _common_factors(values: Tensor) -> Iterator[tuple[bool, Tensor]]:
    """What of the whole batch each row was just scaled by, and whether it was divided by that."""
    op = values.op
    if op.type in _SAME or (_is_reduction(op) and op.inputs[0].shape[0] is None):
        if _is_reduction(op) and _reduces_first_axis(op):  # What is left are not rows.
            yield False, values
        elif _has_rows(op.inputs[values.value_index]):
            yield from _common_factors(op.inputs[values.value_index])
    elif op.type == "Mul" or op.type in _DIVIDES:
        for i, operand in enumerate(op.inputs):
            divides = i == 1 and op.type != "Mul"
            if _has_rows(operand):
                yield from ((d and not divides, factor) for d, factor in _common_factors(operand))
            elif _depends_on_batch(operand) and not _is_length(operand):
                yield divides, operand


def _uses_statistic(values: Tensor, factors: list[Tensor]) -> bool:
    """Whether the rows rest on a statistic of this worker's batch, as those of a variance do."""
    by_rows = _ancestors(values, _has_rows)
    if any(op.type.startswith("Kps") and op.type != "KpsTables" for op in by_rows):
        return False
    operands = (x for op in by_rows for x in op.inputs if x.dtype.is_floating and not _has_rows(x))
    for operand in (x for x in operands if not any(x is factor for factor in factors)):
        sources = _ancestors(operand, lambda x: not _has_rows(x))
        reductions = (op for op in sources if _is_reduction(op) or op.type in ("Max", "Min"))
        is_shared = any(op.type.startswith("Kps") for op in sources)
        if not is_shared and any(_has_rows(op.inputs[0]) for op in reductions):
            return True
    return False


def _is_length(tensor: Tensor) -> bool:
    return _Reader(True).kind_of(tensor).form == Form.FIXED


def _reduces_first_axis(op: Any) -> bool:
    axes = tf.get_static_value(op.inputs[1]) if len(op.inputs) > 1 else None
    return axes is None or 0 in np.ravel(axes) % op.inputs[0].shape.rank


def _peeled(tensor: Tensor) -> Tensor:
    while tensor.op.type in ("Cast", "Identity"):
        tensor = tensor.op.inputs[0]
    return tensor


def _unguarded(divisor: Tensor) -> Tensor:
    """Without the `+ epsilon` or `maximum(..., 1)` that only keeps it from being zero."""
    op = _peeled(divisor).op
    if limit := {"Add": 1e-4, "AddV2": 1e-4, "Maximum": 1}.get(op.type):
        for guard, count in (op.inputs, reversed(op.inputs)):
            value = tf.get_static_value(guard)
            if value is not None and np.all(np.abs(value) <= limit):
                return count
    return divisor


def _is_zero(tensor: Tensor) -> bool:
    value = tf.get_static_value(tensor)
    return value is not None and not np.any(value)
