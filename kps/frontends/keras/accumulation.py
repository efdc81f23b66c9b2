"""Under `gradient_accumulation_steps`, workers gather on their own and exchange only the total."""

from collections.abc import Callable
from typing import Any

from keras import ops

from kps.collectives.gradients import Averaged, Options, rows_of
from kps.collectives.request import Tensor
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native

backend = native.backend


class Accumulation:
    """The `Accumulation` of `kps.training.strategies.base`, for one batch's gradients."""

    def __init__(
        self, optimizer: Any, grads: list[Tensor], variables: list[Any], options: Options
    ) -> None:
        self._optimizer, self._options = optimizer, options
        self._grads, self._weights = grads, variables

    def is_due(self) -> Tensor:
        batches: Tensor = backend.convert(internals.batches_applied(self._optimizer))
        return (batches + 1) % self._optimizer.gradient_accumulation_steps == 0

    def when_due(self, average: Callable[[list[Tensor]], Averaged]) -> Averaged:
        optimizer, variables = self._optimizer, self._weights
        internals.check_variables(optimizer)(variables)
        own = {i: _dense(g, variables[i]) for i, g in enumerate(self._grads) if g is not None}
        index = internals.variable_index(optimizer)
        stores = {i: internals.accumulators(optimizer)[index(variables[i])] for i in own}

        def average_totals() -> tuple[dict[int, Tensor], Tensor]:
            totals = {i: self._total(i, own[i], stores[i]) for i in own}
            averaged, done = average([totals.get(i) for i in range(len(variables))])
            return {i: _dense(averaged[i], variables[i]) for i in own}, done

        def empty() -> None:
            for store in stores.values():
                store.assign(ops.zeros(store.shape, store.dtype))

        due = self.is_due()
        chosen, done = native.cond(due, average_totals, lambda: (own, True))
        backend.run_if(due & done, empty)
        return [chosen.get(i) for i in range(len(variables))], done

    def _total(self, i: int, gradient: Tensor, store: Any) -> Tensor:
        variable = self._weights[i]
        if getattr(variable, "overwrite_with_gradient", False):
            return ops.maximum(gradient, store)
        # Keras unscales what it is given, and the store is unscaled already.
        total = gradient + _dense(store, variable) * (self._optimizer.loss_scale_factor or 1)
        if not rows_of(backend, self._grads[i], variable, self._options):
            return total
        # The engine leaves out the rows that are zero.
        assert backend.autodiff
        return backend.autodiff.from_rows(ops.arange(variable.shape[0]), total, variable)


def _dense(value: Any, variable: Any) -> Tensor:
    return backend.cast(value, variable.dtype)
