"""A list of gradients as exchanges, and their results as gradients again."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from kps.collectives import buckets
from kps.collectives.backend import Backend
from kps.collectives.request import Request, Results, Tensor
from kps.collectives.tensors import label_of
from kps.engine.codecs import UNCOMPRESSED, Codec
from kps.engine.library import Op
from kps.runtime.groups import EVERYONE, Group

# The averaged gradients, and whether they all arrived.
Averaged = tuple[list[Tensor], Tensor]
# Yields requests to start together, and is sent their results.
Phases = Generator[list[Request], Results, Averaged]

# A smaller table travels whole, inside its bucket.
_LEAST_SPARSE_BYTES = 256 << 10


class Local(Protocol):
    """Variables whose gradients stay on their worker."""

    divides: bool  # Whether they are divided by the number of workers.

    def __contains__(self, variable: object) -> bool: ...


@dataclass(frozen=True)
class Options:
    """How gradients travel.

    Attributes:
        name: The name of the exchanges.
        op: Mean, or sum for the compatibility modules.
        scale: A factor on the result.
        sparse_as_dense: Never send rows.
        weighs: Whether a worker counts by its part of a compiled loss, and not like any other.
        in_place: As in `Request`.
        is_wide: Whether they travel in float64.
        shards_state: Whether each goes only to the owners of its part of the optimizer's state.
    """

    name: str = ""
    op: Op = Op.MEAN
    scale: float = 1.0
    codec: Codec = UNCOMPRESSED
    sparse_as_dense: bool = False
    weighs: bool = False
    in_place: bool = False
    is_wide: bool = False
    shards_state: bool = False
    local: Local | None = None
    group: Group = EVERYONE


def rows_of(
    backend: Backend, gradient: Tensor, variable: Any, options: Options
) -> tuple[Tensor, Tensor] | None:
    """Its indices and rows, if it is to travel so."""
    if options.op != Op.MEAN or options.sparse_as_dense or not backend.autodiff:
        return None
    rows = backend.autodiff.rows_of(gradient)
    return rows if rows and backend.spec(variable).nbytes >= _LEAST_SPARSE_BYTES else None


def scaled(backend: Backend, gradients: Sequence[Tensor], factor: Tensor) -> list[Tensor]:
    if isinstance(factor, int | float) and factor == 1:
        return list(gradients)
    return [None if each is None else backend.times(each, factor) for each in gradients]


class Bucket(NamedTuple):
    title: str
    op: Op
    dtype: str
    compressed: bool
    positions: list[int]


def plan(
    backend: Backend, variables: Sequence[Any], options: Options, most: int = buckets.MOST
) -> list[Bucket]:
    """It depends on the variables alone, and so is the same on all workers."""

    def kind_of(variable: Any) -> tuple[Op, str, bool]:
        spec, dtype = backend.spec(variable), buckets.travelling_dtype(backend, variable)
        if getattr(variable, "overwrite_with_gradient", False):
            return Op.MAX, dtype, False  # Float8 training passes the largest magnitudes this way.
        if options.is_wide:
            return options.op, "float64", False
        lasts = hasattr(variable, "assign")  # A tape's source may be a tensor, new in each step.
        return options.op, dtype, lasts and options.codec.suits(spec.dtype, spec.size)

    groups = buckets.buckets(backend, variables, kind_of, most)
    return [
        Bucket(f"gradients {number}/{len(groups)}", *kind, positions)
        for number, (kind, positions) in enumerate(groups, 1)
    ]


class Packing:
    """A missing or sparse gradient leaves a note in its bucket, so that workers that differ in this
    get an error that names the variable.

    Args:
        count: As in `Request`.
        only: Some buckets of the `plan`, in place of all.
    """

    def __init__(
        self,
        backend: Backend,
        gradients: Sequence[Tensor],
        variables: Sequence[Any],
        options: Options,
        count: Tensor,
        only: list[Bucket] | None = None,
    ) -> None:
        self._backend, self._variables = backend, variables
        self._options, self._count = options, count
        chosen = only or plan(backend, variables, options)
        self._positions = [bucket.positions for bucket in chosen]
        own = sorted(i for positions in self._positions for i in positions)
        found = {i: rows_of(backend, gradients[i], variables[i], options) for i in own}
        rows = {i: each for i, each in found.items() if each}
        self._index_types = {i: backend.spec(indices).dtype for i, (indices, _) in rows.items()}
        self._notes = {i: "no gradient" for i in own if gradients[i] is None}
        self._notes |= dict.fromkeys(rows, "a sparse gradient")
        self.requests = [self._bucket(gradients, bucket) for bucket in chosen]
        self.requests += [self._rows(i, *each) for i, each in rows.items()]

    def unpack(self, results: Results) -> list[Tensor]:
        backend, variables = self._backend, self._variables
        averaged: list[Tensor] = [None] * len(variables)
        for positions, tensors in zip(self._positions, results.tensors, strict=False):
            for i, tensor in zip(positions, tensors, strict=True):
                if i not in self._notes:
                    averaged[i] = backend.cast(tensor, backend.spec(variables[i]).dtype)
        sparse = results.tensors[len(self._positions) :]
        for (i, dtype), (*indices, rows) in zip(self._index_types.items(), sparse, strict=True):
            averaged[i] = rows
            if indices and backend.autodiff:
                where = backend.cast(indices[0], dtype)
                averaged[i] = backend.autodiff.from_rows(where, rows, variables[i])
        return scaled(backend, averaged, self._options.scale)

    def _bucket(self, gradients: Sequence[Tensor], bucket: Bucket) -> Request:
        (title, op, dtype, compressed, own), cast = bucket, self._backend.cast
        tensors = [
            cast(np.zeros(0), dtype)
            if i in self._notes
            else cast(gradients[i], dtype, like=self._variables[i])
            for i in own
        ]
        return Request(
            op,
            tensors,
            title,
            self._options.name,
            priority=min(own),  # The next forward pass needs the first layers first.
            labels=[f"the gradient of {label_of(self._variables[i])}" for i in own],
            notes=[self._notes.get(i, "") for i in own],
            stream=buckets.stream_of([self._variables[i] for i in own]) if compressed else 0,
            codec=self._options.codec,
            count=self._count if op == Op.MEAN else None,
            in_place=self._options.in_place,
            group=self._options.group,
        )

    def _rows(self, i: int, indices: Tensor, rows: Tensor) -> Request:
        table, backend = self._variables[i], self._backend
        return Request(
            Op.ROWS,
            [backend.cast(indices, "int64"), backend.cast(rows, backend.spec(table).dtype)],
            "sparse gradients",
            self._options.name,
            argument=table.shape[0],
            priority=i,
            labels=["", label_of(table)],
            count=self._count,
            group=self._options.group,
        )
