"""Has Keras's own ways to save and load an optimizer see its whole state, a few slots at a time."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kps.checkpoint.shards import StoredState
from kps.engine.arrays import Array
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.sharded.slots import KerasShards, part_of, refuse_part
from kps.owners import asking
from kps.runtime import session

_thread = threading.local()


@functools.cache
def install() -> None:
    for kind in (keras.optimizers.Optimizer, getattr(keras.optimizers, "MultiOptimizer", None)):
        if kind:
            hooks.patch(kind, "set_weights", _set_weights)
    hooks.patch(keras.optimizers.Optimizer, "save_own_variables", _save)
    hooks.patch(keras.optimizers.Optimizer, "load_own_variables", _load)
    if hasattr(keras.Model, "get_state_tree"):
        hooks.patch(keras.Model, "get_state_tree", _get_state_tree)
        internals.fits_in_memory.patch(_fits)


def without_slots() -> contextlib.AbstractContextManager[None]:
    """Keeps sharded slots out of a checkpoint's weights file, since their owners write them."""
    return hooks.replaced(_thread, "skips_slots", True)


@contextlib.contextmanager
def slots_from(
    stored: Mapping[int, StoredState], optimizers: Sequence[Any], shards: Mapping[int, KerasShards]
) -> Iterator[None]:
    """Surrounds the loading of such a file. The optimizers need not be sharded now."""
    if stored:
        install()
    with hooks.replaced(_thread, "skips_slots", bool(stored)):
        yield
    for place, state in stored.items():
        variables = optimizers[place].variables
        if own := shards.get(place):
            own.load(state.fitted_to(own.slots()), state.read, state.origin)
            continue
        for slot in state.slots:
            whole = state.read(slot, [(0, slot.nbytes)]).view(slot.dtype).reshape(slot.shape)
            variables[int(slot.name)].assign(whole)


def _save(plain: Any, optimizer: Any, store: Any) -> None:
    parts = {i: part for i, v in enumerate(optimizer.variables) if (part := part_of(v))}
    if not parts:
        return plain(optimizer, store)  # type: ignore[no-any-return]
    shards, slots = next(iter(parts.values())).shards, [part.slot for part in parts.values()]
    if getattr(_thread, "skips_slots", False):
        wholes: Iterator[Any] = (np.zeros(0, slot.dtype) for slot in slots)
    elif shards.is_fresh and not shards.followers:
        wholes = (keras.ops.convert_to_numpy(shards.first_value(s, s.shape)) for s in slots)
    else:
        found = asking.whole(shards, slots)
        wholes = (data.view(slot.dtype).reshape(slot.shape) for slot, data in found)
    for i, variable in enumerate(optimizer.variables):
        store[str(i)] = next(wholes) if i in parts else variable.numpy()


def _load(plain: Any, optimizer: Any, store: Any) -> None:
    variables = optimizer.variables
    is_ours = getattr(_thread, "skips_slots", False) or any(map(part_of, variables))
    if not is_ours or len(store.keys()) != len(variables):
        return plain(optimizer, store)  # type: ignore[no-any-return]
    _assign(variables, lambda i: np.asarray(store[str(i)]))


def _set_weights(plain: Any, optimizer: Any, weights: Any) -> None:
    if not any(map(part_of, optimizer.variables)):
        return plain(optimizer, weights)  # type: ignore[no-any-return]
    weights = list(weights)
    _assign(optimizer.variables[: len(weights)], lambda i: np.asarray(weights[i]))


def _assign(variables: list[Any], read: Callable[[int], Array]) -> None:
    for i, variable in enumerate(variables):
        value = read(i)
        if value.shape == (0,) and getattr(_thread, "skips_slots", False):
            continue
        if part := part_of(variable):
            part.shards.put_whole(part.slot, value)
        else:
            variable.assign(value)


def _get_state_tree(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(part_of, getattr(getattr(model, "optimizer", None), "variables", ()))):
        refuse_part("get_state_tree or OrbaxCheckpoint")
    return plain(model, *args, **kwargs)


def _fits(plain: Any, model: Any) -> bool:
    """Keras would else have the whole file in memory."""
    job = session.current_if_any()
    return not (job and job.attendant) and bool(plain(model))
