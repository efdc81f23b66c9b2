"""`kps.collectives.backend.Backend` for NumPy arrays."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kps.collectives.backend import Rebuild, Spec
from kps.collectives.request import Request, Results
from kps.engine.arrays import Array, ArrayExchange
from kps.engine.library import Op
from kps.errors import KpsError
from kps.ops.numpy import algebra as algebra
from kps.runtime import session

autodiff = None


def is_tracing() -> bool:
    return False


has_fixed_shapes, length = is_tracing, len


def claims(values: Sequence[Any]) -> bool:
    return True


def flatten(nest: Any) -> tuple[list[Any], Rebuild]:
    def rebuild(node: Any, leaf: Callable[[Any], Any]) -> Any:
        if isinstance(node, Mapping):
            made = copy.copy(node) if isinstance(node, dict) else dict(node)
            made.update({key: rebuild(node[key], leaf) for key in sorted(node)})
            return made
        if isinstance(node, list | tuple):
            return getattr(node, "_make", type(node))([rebuild(item, leaf) for item in node])
        return leaf(node)

    def filled(values: Iterator[Any]) -> Any:
        return rebuild(nest, lambda _: next(values))

    leaves: list[Any] = []
    rebuild(nest, leaves.append)
    return leaves, lambda values: filled(iter(values))


def convert(value: Any) -> Array | None:
    array = np.asarray(value)
    if array.dtype.kind in "OSUT" or array.dtype.names:
        return None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def spec(value: Any) -> Spec:
    return Spec(value.dtype.name, value.dtype.itemsize, value.shape)


def cast(value: Any, dtype: str, like: Any = None) -> Array:
    return np.asarray(value, dtype)


def times(gradient: Array, factor: Any) -> Array:
    return np.multiply(gradient, factor, dtype=gradient.dtype)  # type: ignore[no-any-return]


def fingerprint(variable: Any) -> bytes:
    return hashlib.sha256(np.asarray(variable).tobytes()).digest()


def start(requests: Sequence[Request]) -> list[ArrayExchange]:
    engine = session.current().engine
    return [
        ArrayExchange(engine, each.op, each.tensors, outputs=_room(each), **each.options())
        for each in requests
    ]


def _room(request: Request) -> list[Array] | None:
    if not request.owned:
        return None
    return list(map(np.empty, request.result_shapes(), (each.dtype for each in request.tensors)))


def wait(requests: Sequence[Request], handles: Sequence[ArrayExchange]) -> Results:
    with session.current().explaining(KpsError):
        tensors = list(map(_result, requests, handles))
    return Results(tensors, not any(handle.was_cancelled for handle in handles))


def _result(request: Request, handle: ArrayExchange) -> list[Array]:
    if request.op not in (Op.GATHER, Op.ALLTOALLV):
        return list(handle.result().values())
    whole, counts = handle.joined()
    return [whole] if request.op == Op.GATHER else [np.array([*counts.values()], "int32"), whole]


def run(requests: Sequence[Request]) -> Results:
    job, first = session.current(), requests[0]
    if job.alone:
        return Results([[array.copy() for array in each.tensors] for each in requests], True)
    return job.together(
        first.title, lambda: wait(requests, start(requests)), first.root, first.group.key
    )


def run_if(
    condition: bool, action: Callable[[], object], otherwise: Callable[[], object] = lambda: None
) -> None:
    (action if condition else otherwise)()
