"""Finds out how the state of a metric merges, by trying its `update_state` on known states.

Keras's own metrics keep sums. Of any other, Keras's `aggregation="sum"` says nothing, since it is
the default. But a variable is a sum exactly if an update adds the same to it from any state, and
likewise for a maximum and a minimum.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kps.engine.arrays import Array
from kps.frontends import hooks
from kps.frontends.keras import doubts, internals
from kps.frontends.optional import is_tf, tf
from kps.log import logger

HOOK = "merge_workers"
# A rule is one of "sum", "max", "min", "mean" and "only_first_replica", or this.
UNKNOWN = ""
_FAR = 2000  # Beyond what the made-up batches give, and exact in float16.
_DRAWS = 4

_BY_BATCH = (
    "The metric %r is computed on each batch as a whole, in a way that kps cannot join. It is "
    "taken over the workers' own batches, and may differ from one process's. To make it exact, "
    "have it keep sums over rows, or return one value for each row."
)

State = list[Array]


def metrics_of(model: Any) -> list[Any]:
    compiled = internals.compiled_metrics(model)
    found = [each for m in model.metrics for each in (m.metrics if m is compiled else [m])]
    return list({id(metric): metric for metric in found}.values())


def own_functions(model: Any) -> list[Any]:
    """Returns the metrics that take the mean of one of the script's functions."""
    wrappers = (m for m in metrics_of(model) if isinstance(m, keras.metrics.MeanMetricWrapper))
    return [metric for metric in wrappers if not _is_keras(internals.metric_function(metric))]


def doubt(metric: Any) -> None:
    doubts.report(f"the metric {metric.name!r}", _BY_BATCH % metric.name)


def variables_of(metric: Any) -> list[Any]:
    """Returns a metric's variables, with those of TensorFlow that Keras does not list."""
    found = [*metric.variables, *(v for v in vars(metric).values() if is_tf(v, "Variable"))]
    return list({id(variable): variable for variable in found}.values())


def state_of(metric: Any) -> State:
    return [np.asarray(variable.numpy()) for variable in variables_of(metric)]


def assign(metric: Any, state: Sequence[Array]) -> None:
    for variable, value in zip(variables_of(metric), state, strict=True):
        variable.assign(value)


class MergeRules:
    """The rules by which one model's metrics merge."""

    def __init__(self) -> None:
        self._arguments: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._rules: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()

    def watch(self, model: Any, stack: contextlib.ExitStack) -> None:
        """Notes what kind of arguments each metric gets during a step."""

        def note(metric: Any, plain: Any, *args: Any, **kwargs: Any) -> Any:
            self._arguments[metric] = keras.tree.map_structure(_spec_of, (args, kwargs))
            return plain(*args, **kwargs)

        def watch_all() -> None:
            for metric in metrics_of(model):
                if not _is_keras(type(metric).update_state) and metric not in self._arguments:
                    handler = functools.partial(note, metric)
                    stack.enter_context(hooks.around(metric, "update_state", handler))

        watch_all()
        if (compiled := internals.compiled_metrics(model)) is not None:
            hooks.once_built(compiled, stack, watch_all)

    def of(self, metric: Any) -> list[str] | None:
        """Returns a rule for each variable, or None if no step here has updated the metric."""
        if hasattr(metric, HOOK):
            return []
        if _is_keras(type(metric).update_state):
            return ["sum"] * len(variables_of(metric))
        if metric in self._arguments and metric not in self._rules:
            stated = [getattr(variable, "aggregation", None) for variable in variables_of(metric)]
            self._rules[metric] = [
                told if told in ("mean", "only_first_replica") else rule
                for told, rule in zip(stated, _tried(metric, self._arguments[metric]), strict=True)
            ] or [UNKNOWN]
        return self._rules.get(metric)


def _is_keras(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("keras.")


def _tried(metric: Any, specs: Any) -> list[str]:
    before, result = state_of(metric), _result_of(metric)
    random, trials, by_batch = np.random.default_rng(0), [], False
    try:
        for draw in range(_DRAWS):
            try:
                arguments = _made_up(specs, draw, random)
                trials.append(_trial(metric, arguments, random))
                by_batch |= _counts_batches(metric, arguments)
            except Exception:  # These values may be out of its range.
                logger.debug("%s refused a made-up batch.", metric.name, exc_info=True)
    finally:
        assign(metric, before)
    # A result that has changed all the same rests on something other than variables.
    if not trials or repr(_result_of(metric)) != repr(result):
        return [UNKNOWN] * len(before)
    order = ("sum", "max", "min")
    rules = [
        next((rule for rule in order if all(rule in trial[i] for trial in trials)), UNKNOWN)
        for i in range(len(before))
    ]
    if by_batch and UNKNOWN not in rules:
        doubt(metric)
    return rules


def _counts_batches(metric: Any, arguments: Any) -> bool:
    """Returns whether two equal batches leave another state than both joined into one."""

    def doubled(value: Any) -> Any:
        if is_tf(value, "Tensor", "RaggedTensor"):
            return tf.concat([value, value], 0) if value.shape.rank else value
        has_rows = keras.ops.is_tensor(value) and not is_tf(value, "SparseTensor") and value.ndim
        return keras.ops.concatenate([value, value]) if has_rows else value

    states = []
    for batches in ([arguments] * 2, [keras.tree.map_structure(doubled, arguments)]):
        assign(metric, [np.zeros_like(array) for array in state_of(metric)])
        for args, kwargs in batches:
            metric.update_state(*args, **kwargs)
        states.append([array.astype(float) for array in state_of(metric)])
    return not all(np.allclose(a, b, rtol=1e-2, atol=1e-4) for a, b in zip(*states, strict=True))


def _trial(metric: Any, arguments: Any, random: Any) -> list[set[str]]:
    """Returns, for each variable, the rules that fit what a batch does from several states."""
    like, (args, kwargs) = state_of(metric), arguments

    def after(sign: Callable[[int], Any]) -> tuple[State, State]:
        start = [_far(sign(i), array) for i, array in enumerate(like)]
        assign(metric, start)
        metric.update_state(*args, **kwargs)
        return start, state_of(metric)

    # One variable may follow another, as the place of a maximum does. Opposite signs show that.
    signs = [lambda _: -1, lambda _: 1, lambda i: random.choice([-1, 0.5, 1], like[i].shape)]
    signs += [functools.partial(lambda j, i: -1 if i == j else 1, j) for j in range(len(like))]
    runs = list(map(after, signs))
    return [
        _fitting([(start[i].astype(float), end[i].astype(float)) for start, end in runs], array)
        for i, array in enumerate(like)
    ]


def _fitting(runs: list[tuple[Array, Array]], like: Array) -> set[str]:
    (low, from_low), (_, from_high) = runs[:2]
    is_float = "float" in like.dtype.name
    precision = {2: 8e-3, 4: 1e-6}.get(like.itemsize, 1e-12) if is_float else 0
    expectations: dict[str, Callable[[Array], Array]] = {
        "sum": lambda start: start + (from_low - low),
        "max": lambda start: np.maximum(start, from_low),
        "min": lambda start: np.minimum(start, from_high),
    }
    return {
        rule
        for rule, expected in expectations.items()
        if all(
            np.allclose(end, expected(start), precision, precision * _FAR) for start, end in runs
        )
    }


def _far(sign: Any, like: Array) -> Array:
    values = np.broadcast_to(np.multiply(sign, _FAR if like.itemsize > 1 else 50), like.shape)
    return (np.maximum(values, 0) if like.dtype.kind in "bu" else values).astype(like.dtype)


def _result_of(metric: Any) -> Any:
    return keras.tree.map_structure(lambda x: _array(x).tobytes(), metric.result())


def _array(value: Any) -> Array:
    return np.asarray(keras.ops.convert_to_numpy(value))


def _spec_of(value: Any) -> Any:
    if internals.BACKEND == "tensorflow" and (tf.is_tensor(value) or isinstance(value, np.ndarray)):
        return tf.type_spec_from_value(value)
    is_tensor = keras.ops.is_tensor(value) or isinstance(value, np.ndarray)
    return keras.KerasTensor(tuple(value.shape), value.dtype) if is_tensor else value


def _is_spec(value: Any) -> bool:
    return isinstance(value, keras.KerasTensor) or is_tf(value, "TypeSpec")


def _made_up(arguments: Any, draw: int, random: Any) -> Any:
    shapes = [list(each.shape) for each in keras.tree.flatten(arguments) if _is_spec(each)]

    def lengths(axis: int) -> Iterator[int]:
        return (shape[axis] for shape in shapes if axis < len(shape) and shape[axis])

    def make(spec: Any) -> Any:
        if not _is_spec(spec):
            return spec
        shape = [size or next(lengths(axis), 4) for axis, size in enumerate(spec.shape)]
        # Zeros and ones suit labels, masks and probabilities alike.
        values, dtype = random.integers(2, size=shape), keras.backend.standardize_dtype(spec.dtype)
        if dtype == "string":
            dense = tf.constant(np.where(values, "a b c d e", "a b c d f"))
        else:
            fractions = draw % 2 and "float" in dtype
            dense = keras.ops.cast(np.asarray(random.random(shape) if fractions else values), dtype)
        if is_tf(spec, "RaggedTensorSpec"):
            return tf.RaggedTensor.from_tensor(dense, ragged_rank=spec.ragged_rank)
        return tf.sparse.from_dense(dense) if is_tf(spec, "SparseTensorSpec") else dense

    return keras.tree.map_structure(make, arguments)
