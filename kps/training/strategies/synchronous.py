"""Every update uses the mean of all workers' gradients."""

from collections.abc import Sequence

from kps.collectives import averaging
from kps.collectives.gradients import Averaged, scaled
from kps.collectives.request import Tensor
from kps.errors import ConfigError
from kps.replica.interface import Variable
from kps.training.strategies.base import Strategy, Update

_OF_A_GROUP = (
    "A kps callback keeps all workers' weights the same, but this optimizer averages over a "
    "process set.\n  Leave the callback out, and call hvd.broadcast_variables with that set."
)


class Synchronous(Strategy):
    def attend(self, attends: bool = True) -> None:
        if attends and self.options.group.key:
            raise ConfigError(_OF_A_GROUP)
        self.is_attended = attends

    def apply(self, update: Update) -> None:
        if update.accumulation:
            averaged, done = update.accumulation.when_due(
                lambda totals: self.average(totals, update.variables)
            )
        elif update.started:
            averaged, done = update.started.average(update.gradients)
        else:
            averaged, done = self._average_scaled(update)
        self.backend.run_if(done, lambda: update.apply(averaged))

    def average(
        self, gradients: Sequence[Tensor], variables: Sequence[Variable], count: Tensor = None
    ) -> Averaged:
        backend, options, local = self.backend, self.options, self.options.local
        shared = [i for i, variable in enumerate(variables) if not (local and variable in local)]
        means, done = list[Tensor](), True
        if shared:
            sent = [gradients[i] for i in shared], [variables[i] for i in shared]
            means, done = averaging.run(backend, averaging.phases(backend, *sent, options, count))
        if not local or len(shared) == len(variables):
            return means, done
        factor = options.scale / len(options.group) if local.divides else options.scale
        own = {i: gradient for i, gradient in enumerate(gradients) if variables[i] in local}
        found = dict(
            zip([*shared, *own], means + scaled(backend, [*own.values()], factor), strict=True)
        )
        return [found[i] for i in range(len(variables))], done

    def _average_scaled(self, update: Update) -> Averaged:
        return self.average(update.gradients, update.variables, update.count)


class Compressed(Synchronous):
    """What compression leaves out for later must not depend on the loss scale."""

    is_exact = False

    def _average_scaled(self, update: Update) -> Averaged:
        if update.loss_scale is None or not self.options.codec.has_feedback:
            return super()._average_scaled(update)
        scale = self.backend.cast(update.loss_scale, "float32")
        unscaled = scaled(self.backend, update.gradients, 1 / scale)
        averaged, done = self.average(unscaled, update.variables, update.count)
        return scaled(self.backend, averaged, scale), done
