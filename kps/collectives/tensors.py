"""The collectives on tensors and arrays. Each answers in the kind that it was given."""

import contextlib
import dataclasses
import hashlib
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kps.collectives import groups
from kps.collectives.arrays import reduce_plain
from kps.collectives.backend import Backend, backend_for, flatten, is_tracing, not_rewritten
from kps.collectives.objects import checked_name
from kps.collectives.request import Request, Tensor
from kps.engine.codecs import codec_of, stream_named
from kps.engine.library import DTYPES, Op
from kps.runtime import session
from kps.runtime.groups import Group

_REDUCTIONS = {"mean": Op.MEAN, "sum": Op.SUM, "min": Op.MIN, "max": Op.MAX}
# Variables are sent in parts of about this size, which bounds the memory for their copies.
_PART_BYTES = 64 << 20
# Keras's name for the state of dropout and of the other random layers.
SEED_STATE = "seed_generator_state"
_thread = threading.local()


@not_rewritten
def push_pull(
    tensors: Any,
    *,
    op: str = "mean",
    compression: object = None,
    name: str | None = None,
    group: Group | None = None,
) -> Any:
    """Combines `tensors` over all workers. Every worker gets the same bits.

    Works eagerly, in `tf.function`, in XLA and in `jax.jit`. Mean and sum are differentiable.

    Args:
        tensors: A tensor of TensorFlow, JAX or PyTorch, an array, or a nest of them, in float16,
            bfloat16, float32, float64, int32 or int64. Shapes and dtypes must be the same on all
            workers.
        op: `"mean"`, `"sum"`, `"min"` or `"max"`. Integers have no mean.
        compression: One of `kps.compression`, for a mean or sum. Calls of equal name and shapes
            share what it keeps for later, so name those that exchange different things.
        name: Calls of one name match in their own order, apart from all other calls.
        group: From `kps.group`. Only its members then make the call.

    Returns:
        The same nest: of arrays if it held no tensor and the call is eager, else of tensors.
    """
    reduction = reduction_named(op)
    if reduction <= Op.MEAN and (job := session.current_if_any()):
        job.refuse_sum_of_parts()
        if reduction == Op.SUM:
            job.refuse_in_whole_step("a sum")
    if (
        type(tensors) is np.ndarray
        and compression is None
        and group is None
        and not (is_tracing() or is_pretending())
    ):
        result = reduce_plain(reduction, tensors, checked_name(name))
        if result is not None:
            return result
    codec = codec_of(compression)
    if codec.kind and op in ("min", "max"):
        raise ValueError(f"Only a mean or a sum can be compressed, but op is {op!r}.")
    if codec.is_low_rank:
        raise ValueError(
            "PowerSGD follows each variable's gradient from step to step, so it is only for "
            "DistributedOptimizer and DistributedGradientTape."
        )
    leaves, rebuild = flatten(tensors)
    backend, leaves = converted(leaves, "push_pull")
    for leaf in leaves:
        check_dtype("push_pull", backend.spec(leaf).dtype, reduction)
    title, among = _titled("push_pull", tensors), groups.checked(group)
    request = Request(reduction, leaves, title, checked_name(name), codec=codec, group=among)
    return rebuild(_unboxed(_reduce(backend, request)))


@not_rewritten
def broadcast(
    tensors: Any, root_rank: int = 0, *, name: str | None = None, group: Group | None = None
) -> Any:
    """Returns the root's `tensors` on every worker.

    Differentiable: the root's gradient is the sum of all workers', and the others' is zero.

    Args:
        tensors: As for `push_pull`, but of any numeric or boolean dtype.
        root_rank: The worker that sends, by its rank in the job.
        name: As for `push_pull`.
        group: As for `push_pull`.
    """
    return broadcast_with(tensors, root_rank, name, Op.SUM, group)


@not_rewritten
def broadcast_with(
    tensors: Any, root_rank: int, name: str | None, backward_op: Op, group: Group | None
) -> Any:
    """`backward_op` combines the workers' gradients."""
    among = groups.checked(group)
    root, name = among.place_of(root_rank), checked_name(name)
    leaves, rebuild = flatten(tensors)
    backend, leaves = converted(leaves, "broadcast")
    own_title = _titled("broadcast", tensors)

    def send(values: list[Tensor], title: str = own_title) -> list[Tensor]:
        return run(backend, Request(Op.BROADCAST, values, title, name, root, group=among))

    def backward(upstream: list[Tensor]) -> list[Tensor]:
        assert backend.autodiff
        # The root knows itself by its mark. A rank would not do: a trace outlasts ranks.
        title, digits = "the gradient of broadcast", np.frombuffer(secrets.token_bytes(8), "int32")
        mark = backend.cast(digits, "int32")
        same = send([mark], title)[0] == mark
        is_root = same[0] & same[1]
        floats = {i: each for i, each in enumerate(upstream) if backend.spec(each).is_float}
        totals = _reduce(
            backend, Request(backward_op, [*floats.values()], title, name, group=among)
        )
        kept = (backend.autodiff.zeros_unless(is_root, total) for total in totals)
        return [next(kept) if i in floats else None for i in range(len(upstream))]

    return rebuild(_unboxed(differentiably(backend, send, backward, leaves) if leaves else []))


@not_rewritten
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int = 0,
    *,
    name: str | None = None,
    group: Group | None = None,
) -> None:
    """Gives `variables` the root's values on every worker, but for seeds and sharded state."""
    among = groups.checked(group)
    root, name = among.place_of(root_rank), checked_name(name)
    for variable in (listed := list(variables)):
        if not hasattr(variable, "assign"):
            raise TypeError(f"broadcast_variables takes variables, but got {type(variable)}.")
    if session.current().alone:
        return
    shared = [v for v in listed if v.name != SEED_STATE and not getattr(v, "is_sharded", False)]
    parts = _in_parts(backend_for(listed), shared) or [[]]
    for number, part in enumerate(parts, 1):
        backend, values = converted(part or [np.zeros(0, "float32")], "broadcast_variables")
        title = "broadcast_variables" + (f" {number}/{len(parts)}" if len(parts) > 1 else "")
        labels = list(map(label_of, part))
        request = Request(Op.BROADCAST, values, title, name, root, labels=labels, group=among)
        for variable, value in zip(part, backend.run([request]).tensors[0], strict=False):
            variable.assign(value)


@not_rewritten
def allgather(tensor: Any, *, name: str | None = None, group: Group | None = None) -> Any:
    """Joins every worker's `tensor` along its first dimension, in rank order.

    Differentiable: each worker's gradient is its own rows of the sum of all workers'.

    Args:
        tensor: A tensor or an array. Its first dimension may differ between workers, except in
            XLA and `jax.jit`. A scalar counts as one row.
        name: As for `push_pull`.
        group: As for `push_pull`.
    """
    return allgather_with(tensor, name, Op.SUM, group)


@not_rewritten
def allgather_with(tensor: Any, name: str | None, backward_op: Op, group: Group | None) -> Any:
    """`backward_op` combines the workers' gradients."""
    name, among = checked_name(name), groups.checked(group)
    backend, (own,) = converted([tensor], "allgather")
    session.current().refuse_in_whole_step("allgather")
    own = own[None] if backend.spec(own).shape == () else own

    def gather(values: list[Tensor]) -> list[Tensor]:
        return run(backend, Request(Op.GATHER, values, "allgather", name, group=among))

    def backward(upstream: list[Tensor]) -> list[Tensor]:
        assert backend.autodiff
        request = Request(backward_op, upstream, "the gradient of allgather", name, group=among)
        return [backend.autodiff.reduce_scatter(request, own)]

    return differentiably(backend, gather, backward, [own])[0]


def reduction_named(op: str) -> Op:
    if op not in _REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(map(repr, _REDUCTIONS))}, but is {op!r}.")
    return _REDUCTIONS[op]


def check_dtype(function: str, dtype: str, op: Op) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{function} takes {', '.join(DTYPES)}, but got {dtype}. Cast it first.")
    if op == Op.MEAN and "int" in dtype:
        raise TypeError(f"{dtype} has no mean. Cast it to a float, or pass op='sum'.")


def crossings() -> int:
    """How many calls this thread has made through which gradients pass between workers."""
    return getattr(_thread, "crossings", 0)


@contextlib.contextmanager
def pretending(stand_in: Callable[[Op, Tensor], Tensor]) -> Iterator[None]:
    """For a trial that this thread makes alone. Each tensor goes to `stand_in`, and no further."""
    _thread.stand_in = stand_in
    try:
        yield
    finally:
        _thread.stand_in = None


def is_pretending() -> bool:
    return getattr(_thread, "stand_in", None) is not None


def label_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or getattr(variable, "name", ""))


def _titled(function: str, nest: Any) -> str:
    """Workers compare titles. Dicts with other keys would else be paired by position."""
    if not (keys := ", ".join(_keys_in(nest))):
        return function
    digest = hashlib.sha256(keys.encode()).hexdigest()[:8]
    return f"{function} of {keys if len(keys) <= 200 else f'{keys[:200]}... ({digest})'}"


def _keys_in(nest: Any) -> Iterator[str]:
    if isinstance(nest, Mapping):
        for key in sorted(nest):
            yield repr(key)
            yield from _keys_in(nest[key])
    elif isinstance(nest, list | tuple):
        for item in nest:
            yield from _keys_in(item)


def _unboxed(results: list[Tensor]) -> list[Tensor]:
    """A number comes back as a number, and not as an array with no dimensions."""
    return [each[()] if isinstance(each, np.ndarray) else each for each in results]


def _in_parts(backend: Backend, variables: Sequence[Any]) -> list[list[Any]]:
    parts: list[list[Any]] = []
    room = -1
    for variable in variables:
        if (size := backend.spec(variable).nbytes) > room:
            parts.append([])
            room = _PART_BYTES
        parts[-1].append(variable)
        room -= size
    return parts


def run(backend: Backend, request: Request) -> list[Tensor]:
    if is_pretending():
        return [_thread.stand_in(request.op, tensor) for tensor in request.tensors]
    return backend.run([request]).tensors[0]


def _reduce(backend: Backend, request: Request) -> list[Tensor]:
    """One exchange for each dtype, and another for what is compressed."""
    leaves, op, codec = request.tensors, request.op, request.codec

    def forward(values: list[Tensor]) -> list[Tensor]:
        first, stream = backend.spec(values[0]), 0
        if codec.suits(first.dtype, first.size):
            shapes = (str(value.shape) for value in values)
            stream = stream_named(request.title, request.name + request.group.key, *shapes)
        return run(backend, dataclasses.replace(request, tensors=values, stream=stream))

    def backward(upstream: list[Tensor]) -> list[Tensor]:
        # Each input reaches every worker's loss, so the gradient is the same exchange.
        title = "the gradient of push_pull"
        return _reduce(backend, dataclasses.replace(request, tensors=upstream, title=title))

    kinds: dict[tuple[str, bool], list[int]] = {}
    for i, spec in enumerate(map(backend.spec, leaves)):
        kinds.setdefault((spec.dtype, codec.suits(spec.dtype, spec.size)), []).append(i)
    results, is_linear = list(leaves), op in (Op.SUM, Op.MEAN)
    for positions in kinds.values():
        own = [leaves[i] for i in positions]
        reduced = differentiably(backend, forward, backward, own) if is_linear else forward(own)
        for i, result in zip(positions, reduced, strict=True):
            results[i] = result
    return results


def differentiably(
    backend: Backend, forward: Callable[..., Any], backward: Callable[..., Any], inputs: list[Any]
) -> list[Tensor]:
    autodiff = None if session.current().alone or is_pretending() else backend.autodiff
    if not autodiff or not any(backend.spec(each).is_float for each in inputs):
        return list(forward(inputs))
    _thread.crossings = crossings() + 1
    return autodiff.with_gradient(forward, backward, inputs)


def converted(values: Sequence[Any], function: str) -> tuple[Backend, list[Tensor]]:
    backend = backend_for(values)
    tensors = list(map(backend.convert, values))
    for value, tensor in zip(values, tensors, strict=True):
        if tensor is None:
            raise TypeError(
                f"{function} takes dense numbers, but got {value!r:.100}. For other data there are "
                "kps.broadcast_object and kps.allgather_object."
            )
    return backend, tensors
