"""What the front end needs from each of Keras's back ends. `native` is the one in use."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from kps.collectives.backend import Backend
from kps.collectives.gpu_check import GpuCheck
from kps.collectives.gradients import Options
from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.frontends.keras import internals
from kps.replica.interface import Logs

StepFunction = Callable[[Any], Logs]  # Of a batch. It reads and writes the variables.


class Runner(Protocol):
    """Calls one model's train and test functions, whose arguments differ between back ends."""

    def open(self, given: Any) -> Iterator[Any]:
        """Returns the `batches` of one call, from what Keras's iterator has yielded for it."""

    def singles(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields the batches that `call` would use."""

    def call(self, function: Any, trains: bool, batches: Iterator[Any]) -> Logs:
        """Makes up to `steps_per_execution` steps. Raises StopIteration if there is no batch."""

    def find_variables_again(self) -> None:
        """Called before each pass over the data, since the script may have changed the model."""


class Tape(Protocol):
    """Entered around `compute_loss`."""

    def __enter__(self) -> object: ...

    def __exit__(self, *details: Any) -> None: ...

    def watch(self, value: Tensor) -> Tensor: ...

    def slopes(self, total: Tensor, values: list[Tensor], again: Any) -> list[Tensor]:
        """Differentiates the sum of `total`. `again` computes `total` from other values."""


class Rows(Protocol):
    """A ring of float32 rows that a traced step can write to."""

    def append(self, numbers: Sequence[Tensor]) -> None:
        """Adds a row. A tensor of several numbers counts as their mean."""

    def drain(self) -> Array: ...


class Native(Protocol):
    """The functions and classes of one back end's module.

    Attributes:
        ERRORS: What a step raises when an exchange in it fails.
        WIDE: The widest float.
    """

    backend: Backend
    gpu_check: GpuCheck
    ERRORS: tuple[type[Exception], ...]
    WIDE: str
    Runner: Callable[[Any], Runner]
    Tape: Callable[[], Tape]
    Rows: Callable[[int, int], Rows]  # Takes their number and width.
    Analysis: Any  # As in `kps.frontends.tensorflow.reductions`.

    def hooked_step(
        self, model: Any, trains: bool, wrap: Any, stack: contextlib.ExitStack
    ) -> tuple[Any, Any]:
        """Returns what `wrap` makes of the model's `StepFunction`, and a step that calls its `run`.

        Keras makes its function from that step, and `stack` is closed afterwards.
        """

    def set_training(self, model: Any, training: bool) -> None:
        """Tells the layers, on a back end whose modules keep such a flag."""

    def refuse_replicas(self, model: Any) -> None:
        """Raises if the model is under one of Keras's own ways to distribute."""

    def check_jit(self, model: Any, updates: bool) -> bool:
        """Turns XLA off if it cannot exchange, and returns whether it did.

        `updates` says whether the step sends changes of weights, as in asynchronous mode.
        """

    def spec_of(self, source: Any, x: Any) -> Any:
        """Fits every batch of every shard. None where steps need no trace in advance."""

    def build(self, model: Any, step: StepFunction, optimizers: list[Any], batch: Any) -> None:
        """Creates the variables that a step would, without running it. `batch` may be a spec."""

    def watch_build(self, optimizer: Any) -> None: ...

    def seeds(self) -> list[Any]:
        """Returns the random state that lies outside the model, as variables."""

    def copies(self, variables: list[Any]) -> list[Tensor]:
        """Returns values that the next step leaves alone. It runs often, so it is quick."""

    def is_constant(self, value: Any) -> bool:
        """Returns whether `value` is a tensor with a value, and not left over from a trace."""

    def signature(self, data: Any) -> Any:
        """Returns a key that is equal for batches that one `Analysis` serves."""

    def rows_in(self, batch: Any) -> Tensor:
        """Returns the length of the batch's first tensor, as a float."""

    def size(self, tensor: Tensor) -> Tensor:
        """Returns the number of the tensor's elements, as a float."""

    def cond(self, condition: Tensor, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """Runs one of two branches, which may exchange but must not assign."""

    def keeping_weights(self, model: Any) -> contextlib.AbstractContextManager[object]:
        """Surrounds `evaluate` or `predict`, so that the model is whole even if that fails."""

    def is_due(self) -> Tensor:
        """Returns False within a `run_if` whose action is computed only to be dropped."""

    def counter(self) -> Any:
        """Returns a variable outside the model's state, with `assign` and `assign_add`."""

    def sample(self, variables: list[Any], strides: list[int]) -> Tensor:
        """Returns some of the variables' values, for `kps.collectives.guard.comparison`."""

    def filled(
        self, gradients: Sequence[Tensor], variables: list[Any], options: Options
    ) -> list[Tensor]:
        """Puts zeros in place of each gradient that is None here but not on all workers."""

    def start_early(
        self, variables: list[Any], options: Options, count: Tensor, stack: contextlib.ExitStack
    ) -> Any:
        """Returns `Update.started` for the next pass, or None if a compiler overlaps."""

    def outside_traces(self) -> contextlib.AbstractContextManager[object]: ...

    def value_of(self, variable: Any) -> Tensor:
        """Returns its value with no copy, so that an update may change it."""

    def memory_of(self, variable: Any) -> Tensor | None:
        """Returns a tensor through which the engine can overwrite it, if there can be one."""

    def piece(self, weight: Any, count: int) -> Any:
        """Returns a variable for so many of a weight's values, which `fill_piece` gives it."""

    def fill_piece(self, variable: Any, value: Tensor) -> None: ...

    def drop_pieces(self, pieces: list[Any]) -> None:
        """Frees their memory until the next update, if that can be done."""

    def give_back(self, division: Any) -> None:
        """Returns freed memory to the system, where the framework has no pool of its own."""

    def owns_gradients(self, gradients: list[Tensor], variables: Sequence[Any]) -> bool | None:
        """Takes them from their variables, if their exchange can then work in their memory."""

    def apply_now(self, optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> None:
        """Makes an update between steps."""

    def watch_sums(
        self,
        model: Any,
        data: Any,
        variables: list[Any],
        keep: Callable[[Any, Tensor], None],
        stack: contextlib.ExitStack,
    ) -> None:
        """Tells `keep`, during a step, what part of a variable's old value an update keeps."""


native: Native = importlib.import_module(f"{__name__}.{internals.BACKEND}")
