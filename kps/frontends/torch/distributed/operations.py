"""The collectives of `torch.distributed`, each as exchanges of the engine.

Tensors travel as vectors, since torch asks only that they have equally many values.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kps.collectives.request import Request, Tensor
from kps.engine.library import DTYPES, EVEN, SCATTER, Op
from kps.errors import MismatchError
from kps.frontends.torch.distributed.work import Operation
from kps.ops.torch.started import name_of
from kps.runtime import session

_IN_THE_ENGINE = {"SUM": Op.SUM, "AVG": Op.MEAN, "MIN": Op.MIN, "MAX": Op.MAX, "PREMUL_SUM": Op.SUM}
_AFTER_A_GATHER = {
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


@dataclass(frozen=True)
class Call:
    """One call of a process group.

    Attributes:
        request: What all of its exchanges have in common.
        places: By rank in the process group, the number that the engine has for that member. They
            differ only where its ranks are not sorted.
    """

    request: Request
    places: Sequence[int]
    rank: int

    def reduce(self, tensors: Sequence[Tensor], how: Any, keeps: bool = False) -> list[Operation]:
        """Overwrites the tensors, unless this worker `keeps` them."""
        kinds: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        return [
            operation
            for alike in kinds.values()
            for operation in self._reduce(alike, [] if keeps else alike, how, in_place=not keeps)
        ]

    def reduce_scatter(self, output: Tensor, whole: Tensor, how: Any) -> list[Operation]:
        self._require(whole.numel() == len(self.places) * output.numel(), output, whole)
        own = self.places[self.rank] * output.numel()
        part = slice(own, own + output.numel())
        return self._reduce([self._in_engine_order(whole)], [output], how, part=part)

    def reduce_sparse(self, tensor: Tensor, how: Any) -> list[Operation]:
        if how.op.name != "SUM":
            raise ValueError("A sparse tensor can only be summed.")
        merged, indices = tensor.detach().coalesce(), list[Tensor]()

        def finish(values: list[Tensor]) -> None:
            parts = indices[0].T, values[0], tensor.shape
            tensor.copy_(torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce())

        return [
            Operation(self._of(Op.GATHER, [merged.indices().T]), indices.extend),
            Operation(self._of(Op.GATHER, [merged.values()]), finish),
        ]

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> list[Operation]:
        if not 0 <= root < len(self.places):
            raise ValueError(f"The root is {root}, but the group has {len(self.places)} ranks.")
        sent = list(map(_flat, tensors))
        request = self._of(Op.BROADCAST, sent, argument=self.places[root], in_place=True)
        return [Operation(request, functools.partial(_fill, [] if root == self.rank else tensors))]

    def gather(self, outputs: Sequence[Tensor], own: Tensor) -> list[Operation]:
        """`outputs` is one tensor for all ranks, or one for each."""
        size, sizes = len(self.places), [each.numel() for each in outputs]
        is_even = sizes in ([size * own.numel()], [own.numel()] * size)
        self._require(
            is_even or (len(sizes) == size and sizes[self.rank] == own.numel()), own, *outputs
        )
        self._require(all(each.dtype == own.dtype for each in outputs), own, *outputs)
        request = self._of(Op.GATHER, [_flat(own)])
        if is_even and not session.current().replay:
            is_direct = len(outputs) == 1 and outputs[0].is_cpu and outputs[0].is_contiguous()
            whole = _flat(outputs[0]) if is_direct else own.new_empty(sum(sizes), device="cpu")
            request = replace(request, argument=EVEN, outputs=[whole])
        lengths = [own.numel()] * size if is_even else sizes
        return [Operation(request, lambda found: self._share_out(found[0], lengths, outputs))]

    def all_to_all(
        self, outputs: Sequence[Tensor], taken: Sequence[int], whole: Tensor, given: Sequence[int]
    ) -> list[Operation]:
        """`taken` and `given` count the values from and for each rank."""
        self._require(len(taken) == len(given) == len(self.places), whole, *outputs)
        counts = torch.tensor(self._by_place(given), dtype=torch.int32, device="cpu")
        request = self._of(Op.ALLTOALLV, [counts, self._in_engine_order(whole, given)])

        def finish(found: list[Tensor]) -> None:
            came = [int(found[0][place]) for place in self.places]
            if came != list(taken):
                raise MismatchError(
                    f"In {request.title}, rank {self.rank} of the group has room for {list(taken)} "
                    f"values from the ranks, but was sent {came}."
                )
            self._share_out(found[1], taken, outputs)

        return [Operation(request, finish)]

    def barrier(self) -> list[Operation]:
        return [Operation(self._of(Op.SUM, [torch.zeros(0, dtype=torch.int32, device="cpu")]), len)]

    def _of(self, op: Op, tensors: list[Tensor], **options: Any) -> Request:
        return replace(self.request, op=op, tensors=tensors, **options)

    def _reduce(
        self,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        how: Any,
        in_place: bool = False,
        part: slice | None = None,
    ) -> list[Operation]:
        name, size, sent = how.op.name, len(self.places), list(map(_flat, tensors))
        if name == "PREMUL_SUM":
            sent = [each * how.factor for each in sent]

        def fill(results: Sequence[Tensor], targets: Sequence[Tensor] = outputs) -> None:
            _fill(targets, [each[part] for each in results] if part else results)

        if combine := _AFTER_A_GATHER.get(name):

            def finish(i: int, found: list[Tensor]) -> None:
                parts = found[0].view(size, len(sent[i]))
                fill([functools.reduce(combine, parts)], outputs[i : i + 1])

            requests = (self._of(Op.GATHER, [each]) for each in sent)
            return [Operation(r, functools.partial(finish, i)) for i, r in enumerate(requests)]
        op, sent, restore = _for_the_engine(_IN_THE_ENGINE[name], sent, size)
        request = self._of(op, sent, in_place=in_place, argument=SCATTER if part else 0)
        return [Operation(request, lambda results: fill(list(map(restore, results))))]

    def _by_place(self, by_rank: Sequence[Any]) -> list[Any]:
        return [by_rank[rank] for rank in sorted(range(len(by_rank)), key=self.places.__getitem__)]

    def _is_sorted(self) -> bool:
        return isinstance(self.places, range)

    def _in_engine_order(self, whole: Tensor, lengths: Sequence[int] = ()) -> Tensor:
        if self._is_sorted():
            return _flat(whole)
        lengths = lengths or [whole.numel() // len(self.places)] * len(self.places)
        return torch.cat(self._by_place(_flat(whole).split(list(lengths))))

    def _share_out(self, whole: Tensor, lengths: Sequence[int], outputs: Sequence[Tensor]) -> None:
        if len(whole) != sum(lengths):
            raise MismatchError(
                f"{self.request.title} has room for {sum(lengths)} values, but the workers that "
                f"take part have given {len(whole)}."
            )
        if len(outputs) == 1 and self._is_sorted():
            return _fill(outputs, [whole])
        by_place = whole.split(self._by_place(lengths))
        parts = [by_place[place] for place in self.places]
        _fill(outputs, [torch.cat(parts)] if len(outputs) == 1 else parts)

    def _require(self, holds: bool, *tensors: Tensor) -> None:
        if not holds:
            forms = ", ".join(f"{name_of(each.dtype)} {tuple(each.shape)}" for each in tensors)
            raise ValueError(
                f"The tensors of {self.request.title} do not fit each other in a group of "
                f"{len(self.places)}: {forms}."
            )


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(map(_flat, tensors)))


def _for_the_engine(
    op: Op, vectors: list[Tensor], size: int
) -> tuple[Op, list[Tensor], Callable[[Tensor], Tensor]]:
    """Returns an operation and tensors that it has, and what makes the result of theirs."""
    dtype = vectors[0].dtype
    if dtype.is_complex:
        parts = [torch.view_as_real(each) for each in vectors]
        return op, parts, torch.view_as_complex
    if name_of(dtype) not in DTYPES:  # A sum of narrow integers wraps around to the same low bits.
        wide = torch.float32 if dtype.is_floating_point else torch.int64
        vectors = [each.to(wide) for each in vectors]
    if op == Op.MEAN and not dtype.is_floating_point:
        return Op.SUM, vectors, lambda total: total.div(size, rounding_mode="trunc")
    return op, vectors, lambda result: result


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)


def _fill(outputs: Sequence[Tensor], vectors: Sequence[Tensor]) -> None:
    for output, vector in zip(outputs, vectors, strict=False):
        if output.data_ptr() != vector.data_ptr() or not output.is_contiguous():
            output.data.copy_(vector.view(output.shape))
