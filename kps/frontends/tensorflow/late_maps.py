"""Puts off the maps before a `batch`, so that they run on only some of its rows."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from kps.frontends.tensorflow import datasets, reshuffling

# These have state, but give an example the same result whenever they run.
_REPEATABLE = {"ReadFile", "Assert", "ReadVariableOp", "ResourceGather", "LookupTableFindV2"}
_REPEATABLE |= {"If", "While", "Case", "StatefulPartitionedCall"}  # Their bodies are judged too.


class LateMaps:
    """A dataset's batches as they are before its maps, and a way to finish any rows of one.

    Attributes:
        size: The rows of a full batch.
        load: Takes such a batch, a first row and the row after the last.
    """

    def __init__(self, source: Any, maps: list[Any], batch: Any) -> None:
        self.size = int(batch._batch_size)
        self._early, self._maps = reshuffling.STEPS["Batch"](batch, source), maps
        self._wanted = tf.Variable([0, 0], trainable=False, dtype=tf.int64)
        self._rows, row = (0, 0), tf.TensorSpec([], tf.int64)
        self.load = tf.function(self._load, [self._early.element_spec, row, row], autograph=False)

    def want(self, start: int, stop: int) -> None:
        """Chooses the rows that `batches` finishes ahead."""
        if self._rows != (start, stop):
            self._rows = start, stop
            self._wanted.assign(self._rows)

    def batches(self) -> Any:
        """Returns a dataset of each unfinished batch, a start, a stop, and those rows finished."""

        def ahead(*element: Any) -> Any:
            early = element if type(self._early.element_spec) is tuple else element[0]
            rows = tf.shape(tf.nest.flatten(early)[0], tf.int64)[0]
            start, stop = tf.unstack(tf.minimum(self._wanted, [rows - 1, rows]))
            return early, start, stop, self._load(early, start, stop)

        return self._early.map(ahead).prefetch(2)

    def _load(self, early: Any, start: Any, stop: Any) -> Any:
        own = tf.nest.map_structure(lambda leaf: leaf[start:stop], early)
        rows = tf.data.Dataset.from_tensor_slices(own)
        for step in self._maps:
            rows = reshuffling.STEPS["Map"](step, rows)
        return rows.batch(self.size).get_single_element()


def of(dataset: Any) -> LateMaps | None:
    """Returns None unless it ends with a batch of examples that maps have just made."""
    batch, _ = _passing(dataset, lambda step: datasets.kind_of(step) in ("Options", "Prefetch"))
    if datasets.kind_of(batch) not in ("Batch", "ParallelBatch"):
        return None
    source, maps = _passing(batch._input_dataset, _is_repeatable_map)
    while maps and not _can_be_batched(source):
        source = maps.pop()
    return LateMaps(source, maps[::-1], batch) if maps else None


def _passing(step: Any, passes: Callable[[Any], bool]) -> tuple[Any, list[Any]]:
    """Returns the last step that does not pass, and those after it, the last one first."""
    passed = []
    while passes(step):
        passed.append(step)
        step = step._input_dataset
    return step, passed


def _is_repeatable_map(step: Any) -> bool:
    if datasets.kind_of(step) not in ("Map", "ParallelMap"):
        return False
    graph = step._map_func.function.graph.as_graph_def()
    nodes = [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
    ops = {node.op: op_def_registry.get(node.op) for node in nodes}
    return all(op and not op.is_stateful for name, op in ops.items() if name not in _REPEATABLE)


def _can_be_batched(step: Any) -> bool:
    specs = tf.nest.flatten(step.element_spec)
    return all(type(each) is tf.TensorSpec and each.shape.is_fully_defined() for each in specs)
