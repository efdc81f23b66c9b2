"""Each bucket is updated by a call of its own, when one of its weights is next used."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras

from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.optimizer import distributor_of
from kps.frontends.torch import early, pending
from kps.training.strategies import Update
from kps.training.strategies.overlapped import Overlapped

# A weight's update depends on no other weight's gradient.
_NAMES = "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Muon Nadam RMSprop SGD"
SEPARABLE = _NAMES.split()


def obstacles(model: Any) -> dict[str, Any]:
    kind = type(model.optimizer)
    is_separable = kind.__name__ in SEPARABLE and kind.__module__.startswith("keras.")
    return {
        "torch.compile reads all weights at once": model.jit_compile and not model.run_eagerly,
        f"on torch, {kind.__name__} may need all gradients at once": not is_separable,
        "on torch, use_ema needs all weights at once": model.optimizer.use_ema,
    }


class Steps:
    def __init__(self, model: Any, strategy: Overlapped) -> None:
        self._function, self._strategy = model.train_function, strategy
        self._optimizer, self._distributor = model.optimizer, distributor_of(model.optimizer)
        self._left: dict[int, Callable[[], None]] = {}  # By the bucket's first weight.

    def __call__(self, batches: list[Any]) -> Any:
        with hooks.replaced(self._strategy, "defer", self._leave):
            return self._function(batches)

    def finish(self) -> None:
        while self._left:
            self._left[min(self._left)]()

    def _leave(self, update: Update) -> None:
        self.finish()
        with contextlib.ExitStack() as stack:
            arguments = list(update.variables), self._strategy.options, update.count, stack
            buckets = (update.started or early.EarlyStart(*arguments)).start_all(update.gradients)
        # Such as the count of updates, which each call advances.
        shared = [v for v in vars(self._optimizer).values() if isinstance(v, keras.Variable)]
        before = [(variable, variable.value.clone()) for variable in shared]
        for positions, wait in buckets:
            variables = [update.variables[i] for i in positions]
            self._left[min(positions)] = land = functools.partial(
                self._land, min(positions), variables, wait, before, internals.scopes()
            )
            if not all(pending.can_hold(variable.value) for variable in variables):
                land()
                continue
            for variable in variables:
                pending.hold(variable.value, land)

    def _land(self, key: int, variables: list[Any], wait: Any, before: Any, scopes: Any) -> None:
        """Waits for one bucket and updates its weights, perhaps in the middle of a layer."""
        del self._left[key]
        with internals.in_scopes(scopes), pending.as_between_steps():
            for variable in variables:
                pending.release(variable.value)
            means, done = wait()
            pairs = [pair for pair in zip(means, variables, strict=True) if pair[0] is not None]
            if done and pairs and self._distributor:
                for variable, value in before:
                    variable.assign(value)
                self._distributor.plain_apply(*map(list, zip(*pairs, strict=True)))
