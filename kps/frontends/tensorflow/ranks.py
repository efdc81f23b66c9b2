"""The rank and size for a graph, which outlasts a change of membership."""

import functools
from typing import Any

import tensorflow as tf

from kps.runtime import session
from kps.runtime.job import Job


def when_run(what: str) -> Any:
    """`what` is "rank" or "size". The result is an int64 tensor."""
    job = session.current()
    if not job.replay:
        return tf.constant(getattr(job, what), tf.int64)
    return _variable(job)[("rank", "size").index(what)]


@functools.lru_cache(maxsize=1)
def _variable(job: Job) -> Any:
    """It holds both."""
    with tf.init_scope(), tf.device("CPU"):
        both = tf.Variable([job.rank, job.size], dtype=tf.int64, trainable=False)
    job.on_change.append(lambda: both.assign([job.rank, job.size]))
    return both
