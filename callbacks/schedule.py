"""The callback that sets the learning rate by epoch."""

from collections.abc import Callable
from typing import Any

import keras

from kps.collectives import objects
from kps.frontends.keras import internals
from kps.frontends.keras.optimizer import innermost
from kps.frontends.keras.replica import replica_of


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)` within a range of epochs.

    Pass it on every worker.

    Args:
        initial_lr: The rate that the multiplier applies to.
        multiplier: A function of the epoch. A number m stands for `m ** (epoch - start_epoch)`.
        start_epoch: The first epoch in which it acts.
        end_epoch: The first epoch in which it no longer does, or None.
        staircase: Change the rate once an epoch. Otherwise each batch has its fractional epoch.
        momentum_correction: Rescale the momentum of SGD and RMSprop along with the rate
            (Goyal et al., 2017).
        steps_per_epoch: For `staircase=False`, where `fit` does not know it.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        *,
        start_epoch: float = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr = float(initial_lr)
        self.multiplier = multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._steps = self._epoch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self.model.optimizer.learning_rate, "assign"):
            raise ValueError(
                f"{type(self).__name__} cannot set the rate of an optimizer that has a "
                "LearningRateSchedule. Use one or the other."
            )
        if self.staircase:
            return
        # The longest shard sets the pace, so that all workers use the same rate in every step.
        own = self.steps_per_epoch or (self.params or {}).get("steps") or 0
        self._steps = max(objects.survey("the length of an epoch", int(own)).values())
        if not self._steps:
            raise ValueError(
                f"{type(self).__name__} needs the length of an epoch, which this data does not "
                "tell. Pass steps_per_epoch to it or to fit."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or ended or (self.staircase and batch > 0):
            return
        longest = replica_of(self.model).history.longest_shard  # A resume may have changed it.
        self._steps = self.steps_per_epoch or longest or self._steps
        epoch = self._epoch + (0 if self.staircase else min(batch, self._steps - 1) / self._steps)
        optimizer = innermost(self.model.optimizer)
        old, new = float(optimizer.learning_rate.numpy()), self.initial_lr * self._factor(epoch)
        replica_of(self.model).finish_update()  # That still needs the last step's rate.
        optimizer.learning_rate = new
        momentum = getattr(optimizer, "momentum", 0)
        if self.momentum_correction and momentum and old not in (0, new):
            # Keras keeps the old rate inside the velocity, and fixes `momentum` when it traces.
            for velocity in getattr(
                optimizer, "momentums", internals.rmsprop_momentums.get(optimizer, ())
            ):
                if velocity is not None:
                    velocity.assign(velocity * (new / old))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate.numpy())

    def _factor(self, epoch: float) -> float:
        if callable(self.multiplier):
            return float(self.multiplier(epoch))
        return float(self.multiplier ** (epoch - self.start_epoch))
