"""`kps.Loop`: what `kps.distribute()` is to `fit`, for a loop of the script's own."""

import math
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any

from kps.errors import ConfigError
from kps.own_loop.backup import LoopBackup
from kps.own_loop.run import Run
from kps.own_loop.state import LoopState
from kps.runtime import session
from kps.runtime.own_step import OwnStep


class Loop:
    """Makes a single-process loop in PyTorch or JAX act as one process on all workers.

        loop = kps.Loop(model, optimizer, scheduler, backup="run", save_every=500)
        for epoch in loop.epochs(10):
            for inputs, targets in loop.batches(loader):
                ...  # The body is that of the single-process script.

    It calls `kps.init()`, and wraps torch optimizers in `kps.DistributedOptimizer`. Under
    `KPS_MIN_WORKERS`, a step that a lost worker interrupts is undone and comes again.

    Args:
        *state: All that training changes: objects with `state_dict` and `load_state_dict`, or
            dicts of arrays and numbers that the loop updates.
        backup: A path or a URL. The state is saved there after each epoch and on SIGTERM, and
            the next start resumes from it, on any number of workers.
        save_every: Also save after so many steps of training.
    """

    def __init__(
        self,
        *state: Any,
        backup: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
    ) -> None:
        is_path = isinstance(backup, str | os.PathLike) and os.fspath(backup).strip()
        if backup is not None and not is_path:
            raise ValueError(f"backup must be a path or a URL, but is {backup!r}.")
        if save_every is not None:
            _require_whole("save_every", save_every, 1)
            if backup is None:
                raise ValueError("save_every needs backup, the directory to save in.")
        session.init()
        session.current().refuse_child()
        self._state = LoopState(state, may_repeat=bool(backup or session.current().replay))
        self._backup = LoopBackup(os.fspath(backup), save_every) if backup else None
        self._run: Run | None = None
        self._runs = 0

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the numbers below `count`, from where a checkpoint or the running job has got."""
        _require_whole("The number of epochs", count, 0)
        return self._epochs(int(count))

    def batches(self, data: Iterable[Any]) -> "Batches":
        """Gives this worker's rows of each batch, for training or for validation.

        Args:
            data: That of the single-process script: a torch `DataLoader`, or any iterable of
                batches whose arrays have their rows in the first dimension.
        """
        if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            raise TypeError(f"loop.batches takes a loader or other batches, but got {data!r:.100}.")
        return Batches(self, data)

    def weigh(self, count: Any) -> None:
        """Says what this step's loss is a mean over, such as its tokens, if not over its rows."""
        step = self._step("weigh")
        number = _count("weigh", count)
        if step.trains and number != step.count:
            raise ConfigError("Call loop.weigh before the gradients are computed.")
        step.count, step.is_weighed = number, True

    def log(self, count: Any = None, /, **values: Any) -> None:
        """Notes numbers that are means over this worker's part, for `logs`.

        Args:
            count: What they are means over. By default that is what `weigh` was given, or else
                the loss's own count for a loss, and the rows for any other number.
            **values: Single numbers, by name.
        """
        self._step("log")
        assert self._run
        count = None if count is None else _count("log", count)
        self._run.values |= {name: (_number(name, value), count) for name, value in values.items()}

    @property
    def logs(self) -> dict[str, float]:
        """The means of what `log` was given, over all workers and the latest `batches` so far."""
        session.current().end_abandoned_fit()
        return self._state.progress.means(self._run.latest_pass if self._run else -1)

    @property
    def step(self) -> int:
        """How many batches have been trained on, since the first start of the job."""
        session.current().end_abandoned_fit()
        self._state.has_counter = True
        return self._state.progress.step

    @property
    def batch(self) -> int:
        """The number of the present batch in its data, from 0."""
        self._step("batch")
        assert self._run
        self._state.has_counter = True
        return self._run.at.step

    def _epochs(self, count: int) -> Iterator[int]:
        session.current().end_abandoned_fit()
        if self._run and not self._run.is_over:
            raise ConfigError("loop.epochs was called inside another of its loops.")
        self._run = run = Run(self._state, self._backup, self._runs)
        self._runs += 1
        yield from run.epochs(count)

    def _batches(self, data: Any) -> Iterator[Any]:
        session.current().end_abandoned_fit()
        for _ in self._epochs(1) if not self._run or self._run.is_over else [0]:
            assert self._run
            yield from self._run.batches(data)

    def _step(self, name: str) -> OwnStep:
        if not (step := session.current().own_step):
            raise ConfigError(f"loop.{name} belongs in the body of `for ... in loop.batches(...)`.")
        return step


class Batches:
    """Has the length of its data, if that has one."""

    def __init__(self, loop: Loop, data: Any) -> None:
        self._loop, self._data = loop, data

    def __iter__(self) -> Iterator[Any]:
        return self._loop._batches(self._data)

    def __len__(self) -> int:
        return len(self._data)


def _require_whole(what: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{what} must be a whole number from {least}, but is {value!r}.")


def _count(method: str, count: Any) -> float:
    try:
        number = float(count)
    except TypeError as error:
        raise TypeError(f"loop.{method} takes one number. Call it outside jax.jit.") from error
    if not 0 <= number < math.inf:
        raise ValueError(f"loop.{method} takes a count of 0 or more, but got {number}.")
    return number


def _number(name: str, value: Any) -> float:
    if math.prod(getattr(value, "shape", ())) != 1:
        raise ValueError(f"loop.log takes single numbers, but {name} has the shape {value.shape}.")
    return float(value.item() if hasattr(value, "item") else value)
