"""The start and wait calls inside a JAX computation."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kps.collectives.request import Request, Results, Tensor
from kps.engine.library import GPU_ROOM
from kps.ops import arguments
from kps.ops.jax import internals, loader
from kps.ops.numpy.backend import spec
from kps.runtime import job, session

_HANDLE_BYTES = 8
_DONE = jax.ShapeDtypeStruct((), bool)


def start(requests: Sequence[Request]) -> list[Tensor]:
    """Returns a handle for each request."""
    return list(map(_start, requests))


def wait(requests: Sequence[Request], handles: Sequence[Tensor]) -> Results:
    """Waits for the most urgent first, since that is done first and can be copied out meanwhile."""
    order = sorted(range(len(requests)), key=lambda i: requests[i].priority)
    waited = {i: _wait(requests[i], handles[i]) for i in order}
    outputs = [waited[i] for i in range(len(requests))]
    done = functools.reduce(jnp.logical_and, (own[0] for own in outputs))
    return Results([own[1:] for own in outputs], done)


def run_on_host(request: Request) -> Results:
    done, *tensors = _submit(request, "kps_exchange", results_of(request))
    return Results([tensors], done)


def prepare() -> None:
    """Before any call is traced."""
    loader.load()
    if _settle not in job.SETTLERS:
        job.SETTLERS.append(_settle)


def _start(request: Request) -> Tensor:
    if request.room is not None:
        _submit(request, "kps_gpu_start", (jax.ShapeDtypeStruct((1,), "uint8"),))
        return request.room
    size = sum(spec(tensor).nbytes for tensor in request.tensors) + GPU_ROOM
    room = jax.ShapeDtypeStruct((size if request.on_gpu else _HANDLE_BYTES,), "uint8")
    return _submit(request, "kps_gpu_start" if request.on_gpu else "kps_start", (room,))[0]


def _submit(request: Request, target: str, results: tuple[Any, ...]) -> list[Any]:
    prepare()
    count = [] if request.count is None else [jnp.asarray(request.count, "float32")]
    operands = jax.lax.stop_gradient([*request.tensors, *count])
    operands += [] if request.room is None else [request.room]
    text = arguments.text(request, spec)
    return internals.ordered_call(*operands, target=target, results=results, spec=text)


def _wait(request: Request, handle: Tensor) -> list[Any]:
    target = "kps_gpu_wait" if request.on_gpu else "kps_wait"
    return internals.ordered_call(handle, target=target, results=results_of(request))


def results_of(request: Request) -> tuple[Any, ...]:
    pairs = zip(request.result_shapes(), request.tensors, strict=True)
    return _DONE, *(jax.ShapeDtypeStruct(shape, tensor.dtype) for shape, tensor in pairs)


def _settle() -> None:
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        internals.forget_failed_calls()
        if not session.has_peers():  # It is leaving, which reports the job's error.
            return
        session.current().check()
        raise
