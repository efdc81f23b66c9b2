"""The two halves of a sharded update: gradients go to their owners, and weights come back."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kps.collectives import buckets, gradients
from kps.collectives.backend import Backend
from kps.collectives.gradients import Options
from kps.collectives.request import Owned, Request, Tensor
from kps.collectives.tensors import label_of
from kps.engine.library import OWNERS, Op
from kps.owners.division import Division, Range
from kps.owners.state import Shards

Tensors = dict[int, Tensor]  # By the place of their variable.
_MOST_BUCKETS = 8  # In XLA each waits for the last, and a large one keeps more links busy.


class Bucket(NamedTuple):
    places: list[int]
    request: Request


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
        self,
        given: Tensors,
        options: Options,
        count: Tensor,
        before: Sequence[Request] = (),
    ) -> tuple[Tensors, Tensor]:
        """Returns this worker's pieces of the mean, and whether they have all arrived.

        Args:
            before: Small requests that are to travel meanwhile.
        """
        found = self.sums(given, options, count)
        tensors, done = self._backend.run([*before, *(bucket.request for bucket in found)])
        pairs = zip(found, tensors[len(before) :], strict=True)
        return {i: x for pair in pairs for i, x in self.means(*pair, options).items()}, done

    def sums(self, given: Tensors, options: Options, count: Tensor) -> list[Bucket]:
        """With `options.in_place`, a piece of the mean overwrites the gradient where it can."""
        backend, places, found = self._backend, list(given), []
        plan = gradients.plan(backend, [self._variables[i] for i in places], options, _MOST_BUCKETS)
        # Those that have no owner come first, as the back ends need.
        for title, op, dtype, _, positions in sorted(plan, key=lambda each: each.op != Op.MAX):
            own = [places[n] for n in positions]
            tensors = [backend.cast(given[i], dtype, like=self._variables[i]) for i in own]
            in_place = options.in_place and op != Op.MAX
            request = Request(
                op,
                tensors,
                f"{title} {self._whose}",
                OWNERS,
                labels=[f"the gradient of {label_of(self._variables[i])}" for i in own],
                count=count if op == Op.MEAN else None,
                owned=None if op == Op.MAX else self._owned(own, tensors),
                outputs=list(map(self.piece_of, own, tensors)) if in_place else (),
            )
            found.append(Bucket(own, request))
        return found

    def means(self, bucket: Bucket, results: list[Tensor], options: Options) -> Tensors:
        backend, found = self._backend, []
        for i, mean in zip(bucket.places, results, strict=True):
            if self.division.count(i) and not self.division.is_cut(i):
                mean = backend.algebra.reshape(mean, self.division.items[i].shape)
            found.append(backend.cast(mean, backend.spec(self._variables[i]).dtype))
        return dict(
            zip(bucket.places, gradients.scaled(backend, found, options.scale), strict=True)
        )

    def from_owners(
        self, pieces: Tensors, outputs: Tensors | None = None
    ) -> Iterator[tuple[Tensors, Tensor]]:
        """Yields the whole tensors, of which each worker has given its pieces, and `done`.

        Args:
            outputs: As in `Request`. Without them, only one bucket takes memory at a time.
        """
        backend, places = self._backend, [i for i in pieces if self.division.spans[i]]
        chosen = [self._variables[i] for i in places]
        found = buckets.buckets(backend, chosen, lambda _: None, _MOST_BUCKETS)
        groups = [[places[n] for n in positions] for _, positions in reversed(found)]
        for some in [groups] if outputs and groups else [[each] for each in groups]:
            tensors, done = backend.run([self.spread(own, pieces, outputs) for own in some])
            yield dict(zip(itertools.chain(*some), itertools.chain(*tensors), strict=True)), done

    def spread(self, places: list[int], pieces: Tensors, outputs: Tensors | None) -> Request:
        tensors = [pieces[i] for i in places]
        return Request(
            Op.BROADCAST,
            tensors,
            f"weights {min(places)} to {max(places)} {self._whose}",
            OWNERS,
            labels=[label_of(self._variables[i]) for i in places],
            owned=self._owned(places, tensors),
            outputs=[outputs[i] for i in places] if outputs else (),
        )

    def reduced(self, op: Op, tensor: Tensor, title: str) -> Tensor:
        return self._backend.run([Request(op, [tensor], title, OWNERS)]).tensors[0][0]

    def piece_of(self, i: int, whole: Tensor) -> Tensor:
        """It shares the tensor's memory where that can be done."""
        if self.division.count(i) and not self.division.is_cut(i):
            return whole
        return self._joined(whole, self.division.held(i))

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
