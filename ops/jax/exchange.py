"""Runs requests by the way that suits them: traced or at once, on the host or on a GPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from kps.collectives import counts
from kps.collectives.request import Request, Results, Tensor
from kps.engine import library
from kps.engine.arrays import Array
from kps.engine.library import Op
from kps.errors import ConfigError, KpsError
from kps.ops.jax import calls, internals
from kps.ops.jax.gpu_check import check
from kps.ops.numpy import backend as on_arrays
from kps.runtime import session


def run(requests: Sequence[Request]) -> Results:
    if session.current().alone:
        return Results([list(request.tensors) for request in requests], True)
    if not internals.is_tracing():
        return _run_now(requests)
    if requests[0].op == Op.GATHER:
        return Results([[_gathered(request)] for request in requests], True)
    if requests[0].needs_host and check.ordinal() is not None:
        return _run_in_callback(requests)
    if len(requests) == 1 and not _placed(requests)[0].on_gpu:
        return calls.run_on_host(requests[0])
    # Those with owners come last. They run one after the other, since copies would cost memory.
    plain = [request for request in requests if not request.owned]
    handles = start(plain)
    parts = list(map(calls.run_on_host, requests[len(plain) :]))
    return Results.joined([wait(plain, handles), *parts] if plain else parts)


def start(requests: Sequence[Request]) -> list[Tensor]:
    return calls.start([counts.multiplied(each, jnp.asarray) for each in _placed(requests)])


def wait(requests: Sequence[Request], handles: Sequence[Tensor]) -> Results:
    placed = _placed(requests)
    sent = [counts.as_sent(request, jnp.asarray) for request in placed]
    return counts.divided(placed, calls.wait(sent, handles))


def _run_now(requests: Sequence[Request]) -> Results:
    """On the CPU the engine reads the arrays where they lie."""
    with session.current().explaining(jax.errors.JaxRuntimeError):
        views = [dataclasses.replace(r, tensors=list(map(np.asarray, r.tensors))) for r in requests]
    tensors, done = on_arrays.run(views)
    return Results(jax.device_put(tensors), done)


def _run_in_callback(requests: Sequence[Request]) -> Results:
    """Takes requests from a GPU to the host, since only the host can make them."""
    session.current().refuse_child()
    calls.prepare()
    # JAX keeps the callback, which must hold no tracer.
    bare = [dataclasses.replace(request, tensors=(), count=None) for request in requests]
    shapes = [calls.results_of(request)[1:] for request in requests]

    def on_host(given: list[list[Array]], counts: list[Any]) -> tuple[list[list[Array]], np.bool_]:
        tensors, done = [[np.zeros(x.shape, x.dtype) for x in own] for own in shapes], True
        filled = [
            dataclasses.replace(request, tensors=list(map(np.asarray, own)), count=count)
            for request, own, count in zip(bare, given, counts, strict=True)
        ]
        for i, handle in enumerate(on_arrays.start(filled)):
            try:
                tensors[i] = list(handle.result().values())
                done &= not handle.was_cancelled
            except KpsError:
                if not library.load().kps_add_checkers(0):  # Else the caller checks the job.
                    raise
                tensors[i] = tensors[i] if filled[i].owned else list(filled[i].tensors)
                done = False
        return tensors, np.bool_(done)

    inputs = jax.lax.stop_gradient([list(request.tensors) for request in requests])
    results = list(map(list, shapes)), jax.ShapeDtypeStruct((), bool)
    weights = jax.lax.stop_gradient([request.count for request in requests])
    return Results(*jax.experimental.io_callback(on_host, results, inputs, weights, ordered=True))


def _gathered(request: Request) -> Tensor:
    """One broadcast from each worker, since the shape of every result is fixed in a trace."""
    if session.current().replay:
        raise ConfigError(
            "kps.allgather cannot run in jax.jit under KPS_MIN_WORKERS, since the size of its "
            "result changes with the number of workers. Call it outside."
        )
    label = "a shape (pad the tensor, or gather outside jax.jit)"
    parts = [
        dataclasses.replace(request, op=Op.BROADCAST, argument=root, labels=[label])
        for root in range(len(request.group))
    ]
    return jnp.concatenate([part for (part,) in wait(parts, start(parts)).tensors])


def _placed(requests: Sequence[Request]) -> list[Request]:
    session.current().refuse_child()
    ways = check.working_ways()
    if ways == 0 and check.ordinal() is not None:
        raise ConfigError(
            "kps cannot exchange inside jax.jit on this GPU, for the reason that it has warned of. "
            "Call the collective outside, which goes through the host."
        )
    return [dataclasses.replace(request, on_gpu=bool(ways)) for request in requests]
