"""What Keras's callbacks remember from epoch to epoch, as plain data for another process."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kps.frontends.keras import internals
from kps.log import logger
from kps.replica.interface import BestWeights, CallbackStates

_NUMBERS = ("best", "best_epoch", "wait", "cooldown_counter")


def read(callbacks: Iterable[Any]) -> CallbackStates:
    states = {}
    for name, callback, _ in _named(callbacks):
        held = vars(callback)
        if isinstance(callback, keras.callbacks.History):
            history = {key: list(map(_plain, values)) for key, values in held["history"].items()}
            states[name] = {"history": history, "epoch": list(held.get("epoch", ()))}
        elif numbers := {
            key: _plain(held[key])
            for key in _NUMBERS
            if isinstance(held.get(key), int | float | np.number)
        }:
            states[name] = numbers
    return states


def write(callbacks: Iterable[Any], states: Mapping[str, Any], idle_only: bool = False) -> None:
    """Sets the callbacks' state. `idle_only` picks those that `OnRankZero` does not run here."""
    for name, callback, idle in _named(callbacks):
        if name in states and (idle or not idle_only):
            if vars(callback).get("monitor_op", True) is None and callback.model:
                # It would otherwise do this in the next epoch, and reset `best` with it.
                with contextlib.suppress(ValueError):
                    internals.set_monitor_op.get(callback, lambda: None)()
            for key, value in states[name].items():
                # The script may have its own reference to a list.
                if isinstance(own := vars(callback).get(key), list) and isinstance(value, list):
                    own[:] = value
                else:
                    vars(callback)[key] = value


def running(callbacks: Iterable[Any]) -> Iterator[Any]:
    """Yields the callbacks, and those that an `OnRankZero` among them runs on this worker."""
    for callback in callbacks:
        yield callback
        yield from running(getattr(callback, "active_callbacks", ()))


def read_batch_logs(given: Any) -> bool:
    """Returns whether any of these callbacks, on any worker, needs each batch's own logs."""
    found = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given
    harmless = keras.callbacks.Callback, keras.callbacks.ProgbarLogger
    for _, callback, _ in _named(keras.tree.flatten(found) if found else ()):
        is_ours = type(callback).__module__.startswith("kps.")
        if is_ours or (
            type(callback) is keras.callbacks.ModelCheckpoint and callback.save_freq == "epoch"
        ):
            continue
        for hook in ("on_batch_end", "on_train_batch_end", "on_test_batch_end"):
            function = getattr(getattr(callback, hook), "__func__", None)
            if not any(function is getattr(kind, hook) for kind in harmless):
                return True
    return False


class KerasCallbacks:
    """The `Callbacks` of `kps.replica.interface`, for a `CallbackList`."""

    def __init__(self, owner: Any) -> None:
        self._list = owner
        self._at_start: dict[str, dict[str, Any]] = {}
        self._changed: set[tuple[str, str]] = set()  # One may change back, as a counter does.

    def note_start(self) -> None:
        """From now on, their state includes each plain attribute that has changed since."""
        own = ((name, each) for name, each, _ in _named(self) if _is_the_scripts(each))
        self._at_start = {name: _plain_attributes(each) for name, each in own}

    def __iter__(self) -> Iterator[Any]:
        return iter(self._list.callbacks)

    def states(self) -> CallbackStates:
        states = read(self)
        for name, callback, _ in _named(self):
            if (before := self._at_start.get(name)) is not None:
                now = _plain_attributes(callback).items()
                changed = {key: v for key, v in now if key not in before or before[key] != v}
                self._changed |= {(name, key) for key in changed}
                states[name] = states.get(name, {}) | {
                    k: v for k, v in now if (name, k) in self._changed
                }
        return states

    def set_states(self, states: Mapping[str, Any], idle_only: bool = False) -> None:
        write(self, states, idle_only)

    def best_weights(self) -> BestWeights:
        kept = ((name, getattr(each, "best_weights", None)) for name, each, _ in _named(self))
        return {name: list(weights) for name, weights in kept if weights}

    def set_best_weights(self, best: BestWeights) -> None:
        for name, callback, _ in self._restoring():
            callback.best_weights = best.get(name)

    def make_up_best_weights(self, epochs_done: int) -> None:
        for _, callback, _ in self._restoring():
            value = getattr(callback, "best", None)
            if callback.best_weights or value is None or not np.isfinite(value):
                continue
            if callback.best_epoch + 1 == epochs_done:
                callback.best_weights = self._list.model.get_weights()
                continue
            logger.warning(
                "This checkpoint lacks the weights of the best epoch so far, so %s will restore "
                "the best of the epochs from here on.",
                type(callback).__name__,
            )
            callback.best = float("inf") if callback.monitor_op(0, 1) else float("-inf")

    def batch_saves(self) -> list[tuple[int, int]]:
        count = internals.batches_since_saving
        return [(each.save_freq, count.get(each, 0)) for each in self._saving_by_batches()]

    def keep_to(self, saves: set[tuple[int, int]], batches: int) -> None:
        count, latest = internals.batches_since_saving, internals.last_batch_seen
        self.take_over()  # That resets them.
        for each in self._saving_by_batches():
            right = [(seen + batches) % every for every, seen in saves if every == each.save_freq]
            if right and count.get(each) not in (None, *right):
                count.set(each, min(right))
            if hasattr(each, latest.name):
                latest.set(each, max(batches - 1, 0))

    def end_epoch(self, epoch: int) -> None:
        for _, callback, idle in self._restoring():
            if idle and callback.best_epoch == epoch:  # Its turn may come.
                callback.best_weights = self._list.model.get_weights()
        for callback in self:
            getattr(callback, "forget_epoch", lambda: None)()

    def take_over(self) -> None:
        for callback in self:
            getattr(callback, "take_over", lambda: None)()

    def _saving_by_batches(self) -> Iterator[Any]:
        return (each for each in running(self) if isinstance(getattr(each, "save_freq", None), int))

    def _restoring(self) -> Iterator[tuple[str, Any, bool]]:
        return (each for each in _named(self) if getattr(each[1], "restore_best_weights", False))


def _named(callbacks: Iterable[Any]) -> Iterator[tuple[str, Any, bool]]:
    # Not by position, since rank 0's list may be longer than the others'.
    seen: Counter[str] = Counter()
    for outer in callbacks:
        wraps = hasattr(outer, "active_callbacks")
        for callback in outer.callbacks if wraps else [outer]:
            kind = type(callback).__name__
            seen[kind] += 1
            yield f"{kind} {seen[kind]}", callback, wraps and not outer.active_callbacks


def _is_the_scripts(callback: Any) -> bool:
    return not type(callback).__module__.startswith(("keras.", "kps."))


def _plain_attributes(callback: Any) -> dict[str, Any]:
    """Returns copies of those that JSON gives back as they are."""

    def copied(value: Any) -> Any:
        if isinstance(value, np.number):
            return value.item()
        if type(value) is list:
            return list(map(copied, value))
        if type(value) is dict and all(type(key) is str for key in value):
            return {key: copied(each) for key, each in value.items()}
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise TypeError

    found = {}
    for key, value in vars(callback).items():
        with contextlib.suppress(TypeError):
            if key != "params":
                found[key] = copied(value)
    return found


def _plain(value: Any) -> Any:
    return np.asarray(value).tolist()
