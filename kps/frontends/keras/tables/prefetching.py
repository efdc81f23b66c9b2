"""Lets all the lookups in one call of a model share one pull.

Their keys are computed inside the model, one lookup after another. So the model is first run as a
trial, in which each lookup only notes its keys, and which ends at the last. Compilers drop the rest
of that trial. It is only a forecast: a lookup pulls whatever rows it then lacks.
"""

import contextlib
import functools
import threading
import weakref
from collections import Counter
from typing import Any

import keras
from keras import ops

from kps.collectives import tensors
from kps.collectives.request import Tensor
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.backends import shaped
from kps.frontends.keras.tables import links
from kps.frontends.keras.tables.links import backend
from kps.log import logger
from kps.tables import calls
from kps.tables.calls import Keys

_thread = threading.local()
# For each model: how often its last call looked up each table.
_expected: weakref.WeakKeyDictionary[Any, Counter[int]] = weakref.WeakKeyDictionary()


class _Complete(BaseException):
    """Ends a trial. It is no `Exception`, so that it passes whatever catches those."""


class _Pass:
    def __init__(self, expected: Counter[int] | None = None) -> None:
        self.expected, self.trace = expected, backend.trace()  # Only a trial expects.
        self.lookups: Counter[int] = Counter()
        self.keys: list[Keys] = []


def call(stateless: bool, plain: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes the trial, and then the real call of `plain(model, *args, **kwargs)`."""
    is_inner = getattr(_thread, "current", None) or tensors.is_pretending()
    if is_inner or not links.any_exists() or _expected.get(model) == {}:
        return plain(model, *args, **kwargs)
    leaves = keras.tree.flatten([args[2:] if stateless else args, kwargs])
    if any(isinstance(leaf, keras.KerasTensor) for leaf in leaves):
        return plain(model, *args, **kwargs)
    real = _Pass()
    # Without training, nothing is drawn at random and no statistic moves.
    quiet = kwargs | {name: False for name in ("training", "return_losses") if name in kwargs}
    real.keys = _prefetch(model, functools.partial(plain, model, *args, **quiet))
    with hooks.replaced(_thread, "current", real):
        outputs = plain(model, *args, **kwargs)
    if real.lookups or not links.tables_in(model):
        _expected[model] = real.lookups
    return outputs


def rows_for(keys: Keys, width: int, weight: Tensor) -> Tensor:
    current: _Pass | None = getattr(_thread, "current", None)
    if current:
        current.lookups[keys.handle] += 1
    if current and current.expected and current.trace == backend.trace():
        current.keys.append(keys)
        if current.lookups >= current.expected:
            raise _Complete
    if tensors.is_pretending():
        return ops.cast(keys.vector, "float32")[:, None] * weight[0] + ops.ones(width, "float32")
    if not (current and any(pulled.handle == keys.handle for pulled in current.keys)):
        backend.run(calls.prefetch([keys]))
    return backend.rows(keys, width, weight)


@backend.opaque
def _prefetch(model: Any, call: Any) -> list[Keys]:
    if (expected := _expected.get(model)) is None:
        expected = Counter({table.handle: table.calls or 1 for table in links.tables_in(model)})
    if expected.total() < 2 or not model.built:
        return []
    with contextlib.ExitStack() as stack:
        stack.enter_context(hooks.replaced(_thread, "current", trial := _Pass(expected)))
        stack.enter_context(tensors.pretending(lambda _, tensor: tensor))
        stack.enter_context(internals.in_scopes(internals.scopes()))
        stack.enter_context(shaped.scratch()).collect_losses = False
        try:
            call()
        except _Complete:
            pass
        except Exception:  # If the real call fails too, it says why.
            logger.debug("A trial of %s has failed.", model.name, exc_info=True)
    if trial.keys:
        backend.run(calls.prefetch(trial.keys))
    return trial.keys
