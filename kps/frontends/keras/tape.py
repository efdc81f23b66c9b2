"""The distributed gradient tape."""

from typing import Any

import tensorflow as tf

from kps.collectives import gradients
from kps.collectives.gradients import Options
from kps.collectives.guard import require_worker
from kps.collectives.objects import checked_name
from kps.engine.codecs import codec_of
from kps.frontends import guard
from kps.frontends.keras import local_variables, weighing
from kps.frontends.keras.backends import tensorflow as native
from kps.frontends.keras.tables import updates
from kps.frontends.tensorflow import missing
from kps.ops.tensorflow import backend
from kps.runtime import session
from kps.training import strategies


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, so that `gradient` returns the mean over all workers.

    Use it with a plain optimizer. Wrap the tape before or after its `with` block.

    Args:
        tape: The tape to wrap. All its other methods pass through.
        compression: As in `DistributedOptimizer`.
        name: Needed only where threads train several models at once.
    """

    def __init__(self, tape: Any, *, compression: object = None, name: str | None = None) -> None:
        if not isinstance(tape, tf.GradientTape):
            raise TypeError(f"DistributedGradientTape takes a tf.GradientTape, but got {tape!r}.")
        self._tape = tape
        self._options = Options(checked_name(name), codec=codec_of(compression), weighs=True)

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._tape.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    @tf.autograph.experimental.do_not_convert
    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        """As `tf.GradientTape.gradient`, averaged. Every worker must call it."""
        require_worker()
        with weighing.by_tape(self._options):
            own = tf.nest.flatten(self._tape.gradient(target, sources, *args, **kwargs))
        flat = tf.nest.flatten(sources)
        if session.current().alone or not flat:
            return tf.nest.pack_sequence_as(
                sources, gradients.scaled(backend, own, self._options.scale)
            )
        updates.refuse(flat, "a distributed tape", "Use a plain one, and kps.DistributedOptimizer.")
        own = missing.filled(own, flat, self._options)
        shared = [v for v in flat if hasattr(v, "assign") and not local_variables.is_apart(v)]
        guard.count_update(native, shared, "tape", self._options)
        # A tape cannot stop the update of a cancelled step. The kps callback undoes it.
        averaged, _ = strategies.averaging(backend, self._options).average(own, flat)
        return tf.nest.pack_sequence_as(sources, averaged)
