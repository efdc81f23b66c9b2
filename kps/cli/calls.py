"""A function and its outcome, on their way between `kps.launch` and its workers."""

import contextlib
import inspect
import linecache
import marshal
import operator
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import cloudpickle

COMMAND = [sys.executable, "-P", "-m", "kps.cli.launched"]
_KERAS_BASES = (
    "Layer Loss Metric Optimizer Initializer Regularizer constraints.Constraint "
    "optimizers.schedules.LearningRateSchedule"
)


class Outcome(NamedTuple):
    rank: int
    time: float
    pickled: bytes  # The result, or the exception.
    traceback: str = ""

    @classmethod
    def of_result(cls, rank: int, result: object) -> "Outcome":
        try:
            pickled = cloudpickle.dumps((_own_keras_classes(), cloudpickle.dumps(result)))
        except Exception as error:
            raise TypeError(
                f"kps.launch cannot bring back this {type(result).__name__}: {error}\n  Return "
                "numbers, arrays, a Keras model, or the name of a file."
            ) from error
        return cls(rank, time.monotonic(), pickled)

    @classmethod
    def of_error(cls, rank: int, error: BaseException) -> "Outcome":
        now, text = time.monotonic(), "".join(traceback.format_exception(error))
        for form in error, _WithoutConstructor(error):
            with contextlib.suppress(Exception):
                if str(pickle.loads(pickled := cloudpickle.dumps(form))) == str(error):
                    return cls(rank, now, pickled, text)
        return cls(rank, now, pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}")), text)

    def result(self) -> Any:
        """A Keras model is saved with only the names of its classes and functions."""
        classes, pickled = pickle.loads(self.pickled)
        known = {k: v for k, v in vars(sys.modules["__main__"]).items() if inspect.isfunction(v)}
        keras = sys.modules.get("keras")
        try:
            with (
                keras.saving.custom_object_scope(known | classes)
                if keras
                else contextlib.nullcontext()
            ):
                return pickle.loads(pickled)
        except Exception as error:
            with tempfile.NamedTemporaryFile(prefix="kps-result-", delete=False) as file:
                file.write(pickled)
            error.add_note(
                f"The result of worker {self.rank} is kept for pickle.load in {file.name}."
            )
            raise


class _WithoutConstructor:
    """For an exception whose constructor takes other arguments than it keeps."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self._error)
        return kind.__new__, (kind, *self._error.args), vars(self._error)


def _own_keras_classes() -> dict[str, type]:
    if not (keras := sys.modules.get("keras")):
        return {}
    found = [operator.attrgetter(name)(keras) for name in _KERAS_BASES.split()]
    for kind in found:
        found += kind.__subclasses__()
    return {kind.__name__: kind for kind in found if kind.__module__ == "__main__"}


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if inspect.iscode(value):  # cloudpickle drops the name of its file.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def outcome_in(file: IO[bytes]) -> Outcome | None:
    try:
        return Outcome(*pickle.load(file))
    except (EOFError, pickle.UnpicklingError):  # Its worker was killed.
        return None


def write(file: IO[bytes], function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """In three pickles, each of which the next one needs."""
    if not callable(function):
        raise TypeError(f"kps.launch takes a function, but got {function!r:.100}. Do not call it.")
    # A cell's source is in no file. Tracebacks show it, and AutoGraph reads it.
    cells = {name: e for name, e in linecache.cache.items() if len(e) == 4 and e[1] is None}
    pickle.dump((sys.path, sys.argv, cells), file)
    try:
        for each in _keras_state(), (function, args):
            _Pickler(file).dump(each)
    except Exception as error:
        culprit = next(_uncopyable(function, args, set()), "the function")
        raise TypeError(
            f"kps.launch cannot copy {culprit} to the workers: {error}\n  Make it inside the "
            "function."
        ) from error
    file.flush()


def read_surroundings(file: IO[bytes]) -> None:
    sys.path[:], sys.argv[:], cells = pickle.load(file)
    linecache.cache.update(cells)


def read_call(file: IO[bytes]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """This may start a framework."""
    if state := pickle.load(file):
        import keras

        keras.config.set_floatx(state["floatx"])
        keras.config.set_dtype_policy(state["policy"])
        for registered, each in state["objects"].items():
            package, _, name = registered.rpartition(">")
            keras.saving.register_keras_serializable(package, name)(each)
    function, args = pickle.load(file)
    return function, args


def _keras_state() -> dict[str, Any] | None:
    """What a cell may have set in Keras, and the function would not find by itself."""
    if not (keras := sys.modules.get("keras")):
        return None
    registered = keras.saving.get_custom_objects().items()
    return {
        "floatx": keras.config.floatx(),
        "policy": keras.config.dtype_policy().name,
        "objects": {
            name: x for name, x in registered if x.__module__ == "__main__" and ">" in name
        },
    }


def _uncopyable(function: Any, args: tuple[Any, ...], seen: set[int]) -> Iterator[str]:
    named = {f"argument {number}": value for number, value in enumerate(args, 1)}
    if inspect.isfunction(function) and id(function) not in seen:
        seen.add(id(function))
        found = inspect.getclosurevars(function)
        named |= {
            f"`{name}`": value for name, value in {**found.globals, **found.nonlocals}.items()
        }
    for name, value in named.items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            yield from _uncopyable(value, (), seen)
            yield f"{name}, a {type(value).__name__},"
