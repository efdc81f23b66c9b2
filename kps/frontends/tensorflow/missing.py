"""Puts zeros in place of a gradient that is None here, if another worker has it.

One that is None everywhere must stay so, since an optimizer skips it, and would apply weight decay
and momentum to zeros. So workers that lack a gradient ask who else does. The others need not
answer: that they wait in the next exchange says enough.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kps.collectives import objects
from kps.collectives.gradients import Options
from kps.collectives.request import Tensor
from kps.errors import PeerLostError
from kps.runtime import session
from kps.runtime.job import Job

_NONE, _SPARSE, _DENSE = "-sd"

# The answers that all workers gave together. One that traces again alone must get the same.
_answers: weakref.WeakKeyDictionary[Job, dict[str, list[str]]] = weakref.WeakKeyDictionary()
_positions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def filled(gradients: Sequence[Tensor], variables: Sequence[Any], options: Options) -> list[Tensor]:
    own, job, position = "".join(map(_form, gradients)), session.current(), _next_position()
    if _NONE not in own or not job.generation:
        return list(gradients)
    try:
        answers = _asked(own, position, options)
    except PeerLostError:
        if not job.replay:
            raise
        return list(gradients)  # The exchange that follows finds the loss, and recovers from it.
    if not tf.executing_eagerly():
        known, key = _answers.setdefault(job, {}), f"{own} {[tuple(v.shape) for v in variables]}"
        if all(answers):
            known[key] = answers
        answers = known.get(key, answers)

    def zeros(i: int, variable: Any) -> Tensor:
        guess = _SPARSE if getattr(variable, "name", "") == "embeddings" else _DENSE
        told = {theirs[i] for theirs in answers if len(theirs) == len(own)} - {_NONE}
        if not told and all(answers):
            return None
        if (told or {guess}) != {_SPARSE}:
            return tf.zeros_like(variable)
        rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
        return tf.IndexedSlices(rows, tf.zeros(0, tf.int32), tf.constant(list(variable.shape)))

    pairs = enumerate(zip(gradients, variables, strict=True))
    return [
        zeros(i, variable) if gradient is None else gradient for i, (gradient, variable) in pairs
    ]


def _next_position() -> int:
    """A trace may hold several exchanges of gradients, and waits for none of them."""
    if tf.executing_eagerly():
        return 0
    graph = tf.compat.v1.get_default_graph()
    while getattr(getattr(graph, "outer_graph", None), "building_function", False):
        graph = graph.outer_graph
    _positions[graph] = _positions.get(graph, 0) + 1
    return _positions[graph]


def _asked(own: str, position: int, options: Options) -> list[str]:
    """Each present worker's forms. They are empty for one that has gone on, and so lacks none."""
    while True:
        title = "the search for missing gradients"
        reports = objects.poll(title, f"{position} {own}", options.name, options.group)
        found = [report.partition(" ") for report in reports.values()]
        if all(int(theirs) >= position for theirs, _, _ in found if theirs):
            return [forms if theirs == str(position) else "" for theirs, _, forms in found]


def _form(gradient: Tensor) -> str:
    if gradient is None:
        return _NONE
    return _SPARSE if isinstance(gradient, tf.IndexedSlices) else _DENSE
