"""The two halves of a sharded update: gradients go to their owners, and weights come back."""

from collections.abc import Mapping, Sequence
from typing import Any

from kps.collectives import buckets, gradients
from kps.collectives.backend import Backend
from kps.collectives.gradients import Options
from kps.collectives.request import Owned, Request, Tensor
from kps.collectives.tensors import label_of
from kps.engine.library import OWNERS, Op
from kps.owners.division import Division, Range
from kps.owners.state import Shards

Tensors = dict[int, Tensor]  # By the place of their variable.
_MOST_BUCKETS = 4  # In XLA each waits for the last, and a large one keeps more links busy.


class Exchanges:
    """Those of one optimizer. A *piece* is the values of one tensor that this worker holds.

    Args:
        variables: One for each item of the division.
    """

    def __init__(self, backend: Backend, shards: Shards, variables: Sequence[Any]) -> None:
        self._backend, self._variables = backend, variables
        self.division: Division = shards.division
        # Workers compare titles, and so notice a trace or a file that is not the others'.
        loaded = f", as loaded from file {shards.origin}" if shards.origin else ""
        self._whose = f"for the owners {self.division.members}{loaded}"

    def to_owners(
        self, given: Tensors, options: Options, count: Tensor, before: Sequence[Request] = ()
    ) -> tuple[Tensors, Tensor]:
        """Returns this worker's pieces of the mean, and whether they have all arrived.

        Args:
            before: Small requests that are to travel meanwhile.
        """
        backend, requests, places = self._backend, [], list(given)
        chosen = [self._variables[i] for i in places]
        # Those that have no owner come first, as the back ends need.
        plan = gradients.plan(backend, chosen, options, _MOST_BUCKETS)
        plan.sort(key=lambda bucket: bucket.op != Op.MAX)
        groups = [[places[n] for n in bucket.positions] for bucket in plan]
        for (title, op, dtype, *_), own in zip(plan, groups, strict=True):
            tensors = [backend.cast(given[i], dtype, like=self._variables[i]) for i in own]
            requests.append(
                Request(
                    op,
                    tensors,
                    f"{title} {self._whose}",
                    OWNERS,
                    labels=[f"the gradient of {label_of(self._variables[i])}" for i in own],
                    count=count if op == Op.MEAN else None,
                    owned=None if op == Op.MAX else self._owned(own, tensors),
                )
            )
        results, pieces = backend.run([*before, *requests]), {}
        for request, own, means in zip(
            requests, groups, results.tensors[len(before) :], strict=True
        ):
            for i, mean in zip(own, means, strict=True):
                if request.owned:
                    mean = self.shaped(i, mean)
                pieces[i] = backend.cast(mean, backend.spec(self._variables[i]).dtype)
        factors = gradients.scaled(backend, list(pieces.values()), options.scale)
        return dict(zip(pieces, factors, strict=True)), results.done

    def from_owners(
        self, pieces: Tensors, outputs: Mapping[int, Tensor] | None = None
    ) -> tuple[Tensors, Tensor]:
        """Returns the whole tensors, of which each worker has given its pieces.

        Args:
            outputs: As in `Request`.
        """
        backend, places = self._backend, [i for i in pieces if self.division.spans[i]]
        chosen = [self._variables[i] for i in places]
        found = buckets.buckets(backend, chosen, lambda _: None, _MOST_BUCKETS)
        groups = [[places[n] for n in positions] for _, positions in reversed(found)]
        requests = [
            Request(
                Op.BROADCAST,
                [pieces[i] for i in own],
                f"weights {number}/{len(groups)} {self._whose}",
                OWNERS,
                labels=[label_of(self._variables[i]) for i in own],
                owned=self._owned(own, [pieces[i] for i in own]),
                outputs=[outputs[i] for i in own] if outputs else (),
            )
            for number, own in enumerate(groups, 1)
        ]
        if not requests:
            return {}, True
        results = backend.run(requests)
        pairs = (zip(*each, strict=True) for each in zip(groups, results.tensors, strict=True))
        return {i: whole for pair in pairs for i, whole in pair}, results.done

    def reduced(self, op: Op, tensor: Tensor, title: str) -> Tensor:
        return self._backend.run([Request(op, [tensor], title, OWNERS)]).tensors[0][0]

    def piece_of(self, i: int, whole: Tensor) -> Tensor:
        """It shares the tensor's memory where that can be done."""
        if self.division.count(i) and not self.division.is_cut(i):
            return whole
        return self._joined(whole, self.division.held(i))

    def shaped(self, i: int, flat: Tensor) -> Tensor:
        is_whole = self.division.count(i) and not self.division.is_cut(i)
        return (
            self._backend.algebra.reshape(flat, self.division.items[i].shape) if is_whole else flat
        )

    def owned_part(self, i: int, piece: Tensor) -> Tensor:
        """Leaves out what this worker holds as a second owner, so that a sum counts it once."""
        return self._joined(piece, self.division.owned(i))

    def _joined(self, tensor: Tensor, ranges: list[Range]) -> Tensor:
        flat = self._backend.algebra.reshape(tensor, (-1,))
        parts = [flat[start:stop] for start, stop in ranges or [(0, 0)]]
        return parts[0] if len(parts) == 1 else self._backend.algebra.concatenate(parts, 0)

    def _owned(self, places: list[int], tensors: list[Tensor]) -> Owned:
        division, sizes = self.division, (self._backend.spec(each).itemsize for each in tensors)
        spans = tuple(
            number
            for i, itemsize in zip(places, sizes, strict=True)
            for start, stop, owner, second in division.spans[i]
            for number in ((stop - start) * itemsize, owner, second)
        )
        shapes = [division.items[i].shape for i in places]
        return Owned(spans, shapes, list(map(division.count, places)))
