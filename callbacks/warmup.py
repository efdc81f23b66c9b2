"""The callback that eases into a large learning rate."""

from typing import Any

from kps.callbacks.schedule import LearningRateScheduleCallback
from kps.frontends.keras.replica import replica_of
from kps.log import logger
from kps.runtime import session


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate in a line from `initial_lr / size()` to `initial_lr` (Goyal et al., 2017).

    Args:
        initial_lr: The rate after the warm-up, usually one worker's rate times `size()`.
        warmup_epochs: How long the warm-up lasts.
        momentum_correction: As in `LearningRateScheduleCallback`.
        steps_per_epoch: Needed where `fit` does not know it.
        verbose: Log a line when the warm-up ends.
    """

    def __init__(
        self,
        initial_lr: float,
        *,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            initial_lr,
            self._rise,
            end_epoch=warmup_epochs,
            staircase=False,
            momentum_correction=momentum_correction,
            steps_per_epoch=steps_per_epoch,
        )
        self.warmup_epochs = warmup_epochs
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch < self.warmup_epochs <= epoch + 1 and session.rank() == 0:
            logger.info("The warm-up has ended, at a learning rate of %g.", self.initial_lr)

    def _rise(self, epoch: float) -> float:
        # Counted to the end of the batch, so that the last batch has the full rate.
        done = min(1.0, (epoch + 1 / self._steps) / self.warmup_epochs)
        return done + (1 - done) / (replica_of(self.model).history.shards or session.size())
