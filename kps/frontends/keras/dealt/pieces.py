"""A step under `micro_batch_size`: a fixed row of pieces, whose gradients are added up.

A piece has its own random draws and batch statistics, whichever worker computes it. The moving
statistics take the mean of what each piece would make of them.

The pieces are added up in float64, on a worker and between workers. Such a sum of a few float32
numbers is all but exact, so its bits do not depend on which worker had which pieces.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kps.collectives import arrays, tensors
from kps.collectives.gradients import scaled
from kps.collectives.request import IN_FULL, Tensor
from kps.engine.arrays import Array
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import internals, normalization
from kps.frontends.keras.backends import native as keras_native
from kps.frontends.keras.dealt.backends import native
from kps.frontends.keras.dealt.parts import ByRows, Call, Share
from kps.frontends.keras.optimizer import distributor_of
from kps.frontends.keras.step import Part, Step
from kps.replica import sync
from kps.replica.interface import Logs
from kps.runtime import encoding, session
from kps.training.strategies.synchronous import Synchronous

backend = keras_native.backend
_THAWED = (
    "A layer has been frozen or unfrozen within this fit, which micro_batch_size cannot follow.\n  "
    "Compile the model again after that."
)


class ByPieces(ByRows):
    """A `Part` with a batch is one piece, and a `Part` with none is the update.

    A loss of several terms needs each term's count in the whole batch before the first piece. That
    is guessed from the last step, and if masks or weights have changed it, the pieces run again.

    Args:
        numbers: The length of `Weighing.numbers`.
    """

    def __init__(self, step: Step, size: int, numbers: int) -> None:
        super().__init__(step)
        self.unit, self._per_row = size, np.ones(numbers, "float32")
        layers = self._region.batch_norms
        self._statistics = [
            w for layer in layers for w in layer.non_trainable_weights if layer.trainable
        ]
        self._weights = list(step.model.trainable_weights) if step.trains else []
        strategy = getattr(distributor_of(step.model.optimizer), "strategy", None)
        self._is_wide = type(strategy) is Synchronous and keras_native.WIDE == "float64"
        wide = "float64" if self._is_wide else None
        self._zeros = {
            "gradients": [native.zeros(v.shape, wide or v.dtype) for v in self._weights],
            "changes": [native.zeros(v.shape, wide or v.dtype) for v in self._statistics],
            "numbers": native.zeros((numbers,), "float32"),
            "count": native.zeros((), wide or "float32"),
        }
        # The traces tell these.
        self._is_used = [False] * len(self._weights)
        self._needs_totals = self._is_in_full = False
        if self._weights and not step.model.optimizer.built:
            step.model.optimizer.build(self._weights)

    def make(self, share: Share, call: Call) -> Logs:
        assert self.sums
        guess = self._per_row * share.batch.rows
        sums = self._add_up(share, call, guess)
        if self._needs_totals:
            own = np.asarray(encoding.to_array(sums["numbers"]), float)
            totals = arrays.exchange(Op.SUM, [own], title="the loss's counts")[0].astype("float32")
            self._per_row = totals / share.batch.rows
            if not np.allclose(totals, guess, rtol=1e-6, atol=0):
                self.sums.repeat_step()
                sums = self._add_up(share, call, totals)
        if self._weights:
            call(self._for_update(sums))
        return {}

    def examples(self, share: Share) -> Iterator[Part]:
        yield self.part(share)
        if any(self._is_used):
            yield self._for_update(self._zeros)

    def part(self, share: Share) -> Part:
        part = super().part(share._replace(stop=min(share.start + self.unit, share.stop)))
        return part._replace(more=(self._zeros, self._per_row)) if self._weights else part

    def run(self, part: Part) -> Any:
        if part.batch is None:
            return self._update(part.more)
        with self._region.drawing_apart(part.salt), contextlib.ExitStack() as stack:
            for layer in self._region.batch_norms:
                stack.enter_context(internals.moments.around(layer, _own_moments(layer)))
            if not self._weights:
                return self._step.weighed(part.batch)[0]
            return self._piece(part, stack)

    def _for_update(self, sums: Any) -> Part:
        pairs = zip(sums["gradients"], self._is_used, strict=True)
        return Part(
            None, None, more=sums | {"gradients": [g if used else None for g, used in pairs]}
        )

    def _add_up(self, share: Share, call: Call, totals: Array) -> Any:
        sums = self._zeros
        if share.start == share.stop:  # It only owns some state. A trial shows it the step's form.
            self._add_up(
                share._replace(start=0, stop=min(self.unit, share.batch.rows)), call, totals
            )
            assert self.sums
            self.sums.repeat_step()
        for start in range(share.start, share.stop, self.unit):
            part = self.part(share._replace(start=start))
            sums = call(part._replace(more=(sums, totals)) if self._weights else part)
            assert self.sums
            self.sums.count_call()
        return sums

    def _piece(self, part: Part, stack: contextlib.ExitStack) -> Any:
        sums, totals = part.more
        optimizer, found = self._model.optimizer, dict[str, Any]()
        distributor = distributor_of(optimizer)
        assert distributor

        def apply(gradients: Any, weights: Any = None) -> None:
            if weights is not None and list(map(id, weights)) != list(map(id, self._weights)):
                raise ConfigError(_THAWED)
            found.update(gradients=list(gradients), count=distributor.count)

        def stateless_apply(state: Any, gradients: Any, weights: Any) -> Any:
            apply(gradients)
            return weights, state

        stack.enter_context(hooks.replaced(optimizer, "apply", apply))
        stack.enter_context(hooks.replaced(optimizer, "stateless_apply", stateless_apply))
        before: list[Tensor] = list(map(backend.convert, self._statistics))
        weighing = self._step.weighed(part.batch, totals)[1]
        rows, count = weighing.numbers[0], found["count"]
        self._needs_totals, self._is_in_full = count is None, count is IN_FULL
        count = rows if count is None else 1.0 if count is IN_FULL else count
        changes = [
            backend.convert(v) - old for v, old in zip(self._statistics, before, strict=True)
        ]
        sync.restore(list(zip(self._statistics, before, strict=True)))
        gradients = list(sums["gradients"])
        for i, gradient in enumerate(found["gradients"]):
            if gradient is not None:
                self._is_used[i], like = True, self._weights[i]
                dense = backend.cast(gradient, like.dtype, like=like)
                gradients[i] = _added(gradients[i], backend.times(dense, count))
        pairs = zip(sums["changes"], changes, strict=True)
        numbers = keras.ops.stack([keras.ops.cast(x, "float32") for x in weighing.numbers])
        return {
            "gradients": gradients,
            "changes": [_added(total, backend.times(change, rows)) for total, change in pairs],
            "numbers": sums["numbers"] + numbers,
            "count": _added(sums["count"], count),
        }

    def _update(self, sums: Any) -> Any:
        optimizer, count = self._model.optimizer, sums["count"]
        distributor, joined = (
            distributor_of(optimizer),
            [*sums["changes"], sums["numbers"][0], count],
        )
        assert distributor
        if self._statistics or self._is_wide:
            joined = tensors.push_pull(joined, op="sum")
        *changes, rows, total = joined
        for variable, change in zip(self._statistics, changes, strict=True):
            change = backend.times(backend.cast(change, variable.dtype), 1 / rows)
            variable.assign(backend.convert(variable) + change)
        factor = (
            1.0
            if self._is_in_full
            else 1
            / keras.ops.maximum(backend.cast(total if self._is_wide else count, "float32"), 1e-30)
        )
        gradients, strategy = sums["gradients"], distributor.strategy
        with contextlib.ExitStack() as stack:
            if self._is_wide and not session.current().alone:
                options = dataclasses.replace(
                    strategy.options, op=Op.SUM, scale=factor, is_wide=True
                )
                stack.enter_context(hooks.replaced(strategy, "options", options))
            else:
                pairs = zip(gradients, self._weights, strict=True)
                gradients = [g if g is None else backend.cast(g, v.dtype) for g, v in pairs]
                gradients = scaled(backend, gradients, factor)
                weight = IN_FULL if self._is_in_full else count
                stack.enter_context(hooks.replaced(distributor, "count", weight))
            native.apply(optimizer, gradients, self._weights)
        return {"count": count}


def _added(total: Tensor, part: Tensor) -> Tensor:
    return total + backend.cast(part, backend.spec(total).dtype)


def _own_moments(layer: Any) -> Any:
    def moments(_: Any, *args: Any) -> Any:
        with hooks.replaced(layer, "synchronized", False):
            return plain(layer, *args)

    is_joined = isinstance(layer, normalization.SyncBatchNormalization)
    plain = internals.moments(keras.layers.BatchNormalization if is_joined else type(layer))
    return moments
