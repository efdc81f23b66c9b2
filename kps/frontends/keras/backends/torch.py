"""`Native` for torch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch

from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.backends import shaped
from kps.frontends.keras.backends.shaped import (  # noqa: F401
    build,
    drop_pieces,
    piece,
    rows_in,
    sample,
    signature,
    size,
    spec_of,
    watch_build,
)
from kps.frontends.torch import early, pending, recording
from kps.ops.torch import backend as backend
from kps.ops.torch.gpu_check import check
from kps.owners import memory

ERRORS: tuple[type[Exception], ...] = ()
WIDE = "float64"
gpu_check, filled = check, early.filled


def _isolate(model: Any, stack: contextlib.ExitStack) -> None:
    pending.wait_for_all()  # An update would become a part of the trial's record.
    shaped.isolate(model, stack)
    for parameter in model.parameters():
        stack.callback(setattr, parameter, "grad", parameter.grad)
    for buffer in model.buffers():
        stack.callback(buffer.data.copy_, buffer.clone())
    stack.enter_context(torch.random.fork_rng({p.device for p in model.parameters() if p.is_cuda}))
    if model.jit_compile:
        stack.enter_context(torch.compiler.set_stance("force_eager"))


class Analysis(shaped.Analysis):
    recording, isolate = recording, _isolate


class Runner:
    def __init__(self, model: Any) -> None:
        self._model = model

    def find_variables_again(self) -> None:
        pass

    def open(self, batches: Any) -> Iterator[Any]:
        return iter(batches)

    def call(self, function: Any, trains: bool, batches: Iterator[Any]) -> Any:
        if not (found := list(self.singles(batches))):
            raise StopIteration
        return function(found)

    def singles(self, batches: Iterator[Any]) -> Iterator[Any]:
        return itertools.islice(batches, self._model.steps_per_execution)


class Tape(torch.enable_grad):
    def watch(self, value: Tensor) -> Tensor:
        return value if value.requires_grad else value.detach().requires_grad_()

    def slopes(self, total: Tensor, values: list[Tensor], again: Any) -> list[Tensor]:
        if not values or not total.requires_grad:
            return list(map(torch.zeros_like, values))
        options = {"retain_graph": True, "allow_unused": True, "materialize_grads": True}
        return list(torch.autograd.grad(total, values, torch.ones_like(total), **options))


class Rows:
    def __init__(self, capacity: int, width: int) -> None:
        self._rows: list[list[Tensor]] = []
        self._capacity, self._width = capacity, width

    def append(self, numbers: Sequence[Tensor]) -> None:
        if len(self._rows) == self._capacity:  # Nobody is reading.
            self._rows.clear()
        self._rows.append([x.detach().float().mean() if torch.is_tensor(x) else x for x in numbers])

    def drain(self) -> Array:
        rows, self._rows = self._rows, []
        return np.array([list(map(float, row)) for row in rows], "float32").reshape(-1, self._width)


class _Counter:
    value = 0

    def assign(self, value: int) -> None:
        self.value = value

    def assign_add(self, amount: int) -> int:
        self.value += amount
        return self.value


class _Generator:
    """One of torch's own generators, from which dropout with no seed draws, as a seed variable."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def numpy(self) -> Array:
        return np.append(
            self._generator.initial_seed() % 2**31, self._generator.get_state().numpy()
        )

    def assign(self, value: Array) -> None:
        self._generator.set_state(torch.tensor(value[1:], dtype=torch.uint8, device="cpu"))
        if value[0] != self._generator.initial_seed() % 2**31:
            self._generator.manual_seed(int(value[0]))


counter = _Counter


def hooked_step(model: Any, trains: bool, wrap: Any, stack: contextlib.ExitStack) -> Any:
    step = wrap(model.train_step if trains else model.test_step)
    # The hooks must run in each step, so only the model is compiled, and not the whole step.
    call = torch.compile(model.call) if model.jit_compile and not model.run_eagerly else None
    stack.callback(setattr, model, "jit_compile", model.jit_compile)
    model.jit_compile = False

    def run(data: Any) -> Any:
        with hooks.replaced(model, "call", call) if call else contextlib.nullcontext():
            logs = step.run(data)
        return keras.tree.map_structure(lambda x: x.detach() if torch.is_tensor(x) else x, logs)

    return step, run


def refuse_replicas(model: Any) -> None:
    shaped.refuse_replicas(model)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise ConfigError(
            "torch.distributed is initialised, so Keras would also wrap this model in "
            "DistributedDataParallel.\n  Remove the call of init_process_group."
        )


def set_training(model: Any, training: bool) -> None:
    model.train(training)


def check_jit(model: Any, updates: bool) -> bool:
    check.working_ways()
    return False


def generators() -> list[Any]:
    cuda = torch.cuda
    on_gpu = [cuda.default_generators[cuda.current_device()]] if cuda.is_initialized() else []
    return [torch.default_generator, *on_gpu]


def seeds() -> list[Any]:
    return list(map(_Generator, generators()))


def copies(variables: list[Any]) -> list[Tensor]:
    return [variable.value.detach().clone() for variable in variables]


def is_constant(value: Any) -> bool:
    return torch.is_tensor(value) and not value.is_meta and value.grad_fn is None


def cond(condition: Tensor, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    return yes() if condition else no()


keeping_weights = contextlib.nullcontext


def is_due() -> bool:
    return True


def start_early(*arguments: Any) -> Any:
    return early.EarlyStart(*arguments)


outside_traces = torch.no_grad


def value_of(variable: Any) -> Tensor:
    return variable.value.detach()


def memory_of(variable: Any) -> Tensor | None:
    return value if (value := value_of(variable)).is_cpu and value.is_contiguous() else None


def fill_piece(variable: Any, value: Tensor) -> None:
    internals.held_value.set(variable, value)


give_back = memory.give_back


def owns_gradients(gradients: list[Tensor], variables: Sequence[Any]) -> bool:
    pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
    if not all(
        g is v.value.grad and not g.is_sparse and g.is_cpu and g.is_contiguous() for g, v in pairs
    ):
        return False
    for _, variable in pairs:
        variable.value.grad = None  # It is about to be neither this worker's nor the mean.
    return True


def apply_now(optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> None:
    with torch.no_grad():
        optimizer.apply(gradients, weights)


def watch_sums(model: Any, data: Any, variables: list[Any], keep: Any, _: Any) -> None:
    with contextlib.ExitStack() as trial:
        _isolate(model, trial)
        values = [variable.value.detach().clone().requires_grad_() for variable in variables]
        parts = Tape().slopes(shaped.updated(model, data, variables, values), values, None)
    for variable, part in zip(variables, parts, strict=True):
        keep(variable, part)
