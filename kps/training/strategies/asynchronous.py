"""`mode="async"`: a worker updates its own weights, pushes the change, and pulls the servers'."""

import functools

from kps.collectives import buckets
from kps.collectives.backend import Backend
from kps.collectives.gradients import Options, scaled
from kps.collectives.request import Request, Tensor
from kps.collectives.tensors import label_of
from kps.engine.library import Op
from kps.replica.interface import Variable
from kps.replica.mode import Mode
from kps.runtime import session
from kps.training.strategies.base import Strategy, Update

Bucket = list[Variable]
_NO_OVERLAP = 'overlap="forward" is off: in asynchronous mode the weights travel after the update.'


class Asynchronous(Strategy):
    in_step = False

    def __init__(
        self, backend: Backend, options: Options, max_staleness: int | None, wants_overlap: bool
    ) -> None:
        super().__init__(backend, options)
        self._staleness = -1 if max_staleness is None else max_staleness
        self._wants_overlap = wants_overlap
        self._dtype_of = functools.partial(buckets.travelling_dtype, backend)
        self._buckets: dict[int, Bucket] = {}  # All that it has updated, by stream.

    def apply(self, update: Update) -> None:
        if self._wants_overlap:
            session.warn_once(_NO_OVERLAP)
        found = buckets.buckets(self.backend, update.variables, self._dtype_of)
        groups = [[update.variables[i] for i in positions] for _, positions in found]
        self._buckets |= {buckets.stream_of(group): group for group in groups}
        gradients = scaled(self.backend, update.gradients, self.options.scale)

        def update_and_exchange() -> None:
            before = list(map(self._values, groups))
            update.apply(gradients)
            tensors = [
                [*after, *(new - old for new, old in zip(after, earlier, strict=True))]
                for after, earlier in zip(map(self._values, groups), before, strict=True)
            ]
            self._exchange(Op.UPDATE, groups, tensors)

        if not update.accumulation:
            return update_and_exchange()
        due = update.accumulation.is_due()
        self.backend.run_if(due, update_and_exchange, lambda: update.apply(gradients))

    def pull(self) -> None:
        """Takes the weights that the servers hold, once all workers have made their steps."""
        for group in self._buckets.values():
            self._exchange(Op.PULL, [group], [self._values(group)])

    def catch_up(self) -> None:
        """Takes them in mid-epoch, by an update that changes nothing."""
        for group in self._buckets.values():
            values = self._values(group)
            self._exchange(Op.UPDATE, [group], [[*values, *(each - each for each in values)]])

    def _values(self, group: Bucket) -> list[Tensor]:
        return [self.backend.cast(variable, self._dtype_of(variable)) for variable in group]

    def _exchange(self, op: Op, groups: list[Bucket], tensors: list[list[Tensor]]) -> None:
        requests = [
            Request(
                op,
                own,
                f"weight changes {number}/{len(groups)}",
                self.options.name,
                self._staleness,
                labels=[label_of(variable) for variable in group] * 2,
                stream=buckets.stream_of(group),
            )
            for number, (group, own) in enumerate(zip(groups, tensors, strict=True), 1)
        ]
        results = self.backend.run(requests)

        def assign() -> None:
            for group, weights in zip(groups, results.tensors, strict=True):
                for variable, value in zip(group, weights, strict=False):
                    variable.assign(self.backend.cast(value, self.backend.spec(variable).dtype))

        self.backend.run_if(results.done, assign)


class AsynchronousMode(Mode):
    in_step, servers_hold_weights = False, True

    def __init__(self, strategies: list[Asynchronous]) -> None:
        self._strategies = strategies

    def catch_up(self) -> None:
        for strategy in self._strategies:
            strategy.catch_up()

    def pull(self) -> None:
        for strategy in self._strategies:
            strategy.pull()
