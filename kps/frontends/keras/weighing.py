"""Makes the mean of the workers' gradients that of the loss on their joined batch.

One process divides each term of a loss by that term's count: rows, unmasked positions or the sum of
weights. So a worker's term must count in proportion to its own part of that. With one term, the
count travels with the gradients. Otherwise the counts are exchanged first, and each term's gradient
is scaled where it arises. Values are left alone, so a batch's logs stay the worker's own.
"""

import contextlib
import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kps.collectives import tensors
from kps.collectives.backend import not_rewritten
from kps.collectives.gradients import Options
from kps.collectives.request import IN_FULL, Request, Tensor
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import doubts, internals, normalization
from kps.frontends.keras.backends import native
from kps.frontends.keras.loss_log import LossLog
from kps.frontends.keras.optimizer import distributor_of, innermost, steps_gathered_alone
from kps.frontends.keras.replica import has_plain_step, replica_of
from kps.frontends.optional import tf
from kps.frontends.reductions import positive
from kps.runtime import session

_UNKNOWN = (
    "kps cannot tell how %s adds up over the rows of a batch, so each worker computes it on its "
    "own batch, and counts by its rows. That may differ from one process. A mean, a sum and a sum "
    "over a count are exact. So is a statistic of the whole batch, with inputs from kps.allgather."
)
_UNREDUCED = (
    "compute_loss gave a custom step values that are not reduced, so kps cannot tell how much each "
    'worker should count.\n  Give the loss a reduction, such as "sum_over_batch_size" or "sum".'
)
_thread = threading.local()
backend = native.backend


@dataclasses.dataclass
class Term:
    """One term of a loss.

    Attributes:
        source: What to call it in a message.
        opaque: Whether the script has reduced it, so that `count` must be found from its graph.
        count: A float32 scalar, `IN_FULL` for a sum, or None if it does not depend on the batch.
    """

    source: str
    value: Tensor
    opaque: bool
    count: Tensor = None


@dataclasses.dataclass
class _Taker:
    """Whatever is to exchange the gradients. It has options if it waits for the other workers."""

    options: Options | None


@contextlib.contextmanager
def by_tape(options: Options) -> Iterator[None]:
    """Surrounds a distributed tape's gradient, which counts in place of the model's optimizer."""
    if weighing := getattr(_thread, "weighing", None):
        weighing.is_synchronous = True
        with hooks.replaced(weighing.taker, "options", options):
            yield
        weighing.log.is_on &= options.weighs
    else:
        yield


class Weighing:
    """Acts during one run or trace of a step.

    Attributes:
        is_synchronous: Whether the workers make this step together.
        numbers: The batch's rows, the size of the last loss, and the count of each of its terms.
        totals: If the batch is one piece of many, the sums of their `numbers`.
    """

    def __init__(
        self,
        model: Any,
        step: Callable[[Any], Any],
        data: Any,
        rows: Tensor,
        trains: bool,
        log: LossLog,
        analyses: dict[str, Any],
    ) -> None:
        self._model, self._step, self._data, self._rows = model, step, data, rows
        self.log, self._analyses = log, analyses
        own = distributor_of(model.optimizer)
        self._distributor = own if trains else None
        self._applied = Counter(own.calls if own else ())
        found = [own.strategy] if own else []
        found = found + replica_of(model).strategies() if trains else []
        waiting = [strategy.options for strategy in found if strategy.is_synchronous]
        self._seen: set[str] = set()  # The hooks that have run.
        self._name = "train_step" if trains else "test_step"
        self.taker, self.is_synchronous = _Taker(next(iter(waiting), None)), bool(waiting)
        self._crossings = tensors.crossings()
        self._call: _Call | None = None
        self._calls: Counter[Any] = Counter()  # By trace: a step's own tf.function may trace twice.
        self._wanted: int | None = None  # The call at which a trace for analysis is to end,
        self._reach: Any = None  # and what ends it.
        self._given: Iterator[Tensor] | None = None  # Values in place of the terms.
        self._in_plain_step = self._has_added_losses = False
        self._layers = internals.layers_of(model)
        self.numbers: list[Tensor] = []
        self.totals: Tensor = None
        log.is_on = not own or own.strategy.options.weighs

    def attach(self, stack: contextlib.ExitStack) -> None:
        model, compiled = self._model, internals.compiled_loss(self._model)

        def watch_losses() -> None:
            entries = [
                entry._replace(loss=functools.partial(self._compiled_term, entry.loss))
                for entry in internals.loss_terms(compiled)
            ]
            stack.enter_context(hooks.replaced(compiled, internals.loss_terms.name, entries))

        if compiled is not None:
            hooks.once_built(compiled, stack, watch_losses)
        stack.enter_context(internals.compute_loss.around(model, self._from_plain_step))
        stack.enter_context(hooks.around(model, "compute_loss", self._weighed_loss))
        stack.enter_context(internals.aggregate_added_loss.around(model, self._added_term))
        stack.enter_context(hooks.replaced(_thread, "weighing", self))
        if self._distributor:
            stack.enter_context(hooks.replaced(self._distributor, "count", None))

    def confirm(self) -> None:
        """Raises if Keras's own step has gone past a hook that it should have passed through."""
        model, distributor = self._model, self._distributor
        if not has_plain_step(model, self._name):
            return
        plain_loss = type(model).compute_loss is keras.Model.compute_loss
        due = {
            "compute_loss": True,
            "its compiled losses": plain_loss and internals.compiled_loss(model),
            internals.aggregate_added_loss.name: plain_loss and self._has_added_losses,
        }
        missed = [name for name, is_due in due.items() if is_due and name not in self._seen]
        missed = missed if self.log.is_on else []
        if distributor and model.trainable_weights and self.totals is None:
            scales = innermost(model.optimizer) is not model.optimizer
            hook = "scaled" if scales and distributor.strategy.is_synchronous else "apply"
            is_traced = not (scales and hook == "apply") or backend.is_tracing()
            if is_traced and distributor.calls[hook] == self._applied[hook]:
                missed.append("the optimizer's apply")
        if missed:
            raise session.current().fail(internals.changed(f"a step has bypassed {missed[0]}"))

    def _from_plain_step(self, plain: Any, *args: Any, **kwargs: Any) -> Tensor:
        with hooks.replaced(self, "_in_plain_step", True):
            return plain(*args, **kwargs)

    @not_rewritten
    def _weighed_loss(self, plain: Any, *args: Any, **kwargs: Any) -> Tensor:
        call, number = _Call(self.taker, self._wanted is not None), self._next_number()
        self._seen.add("compute_loss")
        with hooks.replaced(self, "_call", call), call.tape:
            total = plain(*args, **kwargs)
        self._has_added_losses = any(map(internals.added_losses, self._layers))
        opaque = [term for term in call.terms if term.opaque]
        if number == self._wanted:
            self._reach([term.value for term in opaque])
        if not ops.is_tensor(total) or self._wanted is not None:
            return total

        def again(values: list[Tensor]) -> Tensor:
            with hooks.replaced(self, "_given", iter(values)):
                return plain(*args, **kwargs)

        slopes = call.tape.slopes(total, [term.value for term in call.terms], again)
        if opaque and (self.taker.options or self.log.is_on):
            self._analyse(opaque, number)
        size = native.size(total) if len(total.shape) else None
        parts = [
            (term.count, _sum(slope) if size is None else _sum(slope) / size, term.value)
            for term, slope in zip(call.terms, slopes, strict=True)
            if term.count is not None
        ]
        call.terms = [term for term in call.terms if term.count is not None]
        self.log.record(number, self._rows, total, parts)
        if size is not None:
            call.size, call.is_weighed = size, self._in_plain_step
            if self.taker.options and not call.is_weighed:
                raise session.current().fail(ConfigError(_UNREDUCED))
        self.numbers = [self._rows, *call.numbers()]
        if self.totals is not None:
            call.weigh(
                self.numbers, ops.unstack(ops.convert_to_tensor(self.totals), len(self.numbers))
            )
        if (count := self._only_count(call)) is not None and self._distributor:
            self._distributor.count, call.is_weighed = count, False
        return total

    def _next_number(self) -> int:
        on_tensorflow = internals.BACKEND == "tensorflow"
        trace = tf.compat.v1.get_default_graph() if on_tensorflow else self._reach
        self._calls[trace] += 1
        return self._calls[trace] - 1

    def _only_count(self, call: "_Call") -> Tensor:
        """Returns the count for the gradients as a whole, or None if one count will not do."""
        model, distributor = self._model, self._distributor
        plain_loss = type(model).compute_loss is keras.Model.compute_loss
        if not (distributor and plain_loss and has_plain_step(model) and len(call.terms) == 1):
            return None
        options, count = distributor.strategy.options, call.terms[0].count
        # Gradients that are added up, here or within the model, must be weighed before that.
        mixed = steps_gathered_alone(innermost(model.optimizer))
        if mixed or tensors.crossings() != self._crossings or not options.weighs:
            return None
        if count is IN_FULL or call.size is not None:
            return None if model.losses else IN_FULL
        narrow = any(backend.spec(v).itemsize < 4 for v in model.trainable_weights)
        if (narrow or not distributor.strategy.is_exact) and native.gpu_check.working_ways():
            return None  # There the gradients are multiplied by the count.
        return count

    def _compiled_term(self, loss: Any, y_true: Any, y_pred: Any, weights: Any) -> Tensor:
        if self._given:
            return next(self._given)
        if not self._call:
            return loss(y_true, y_pred, weights)
        self._seen.add("its compiled losses")
        seen = []

        def call(plain: Any, *args: Any) -> Tensor:
            seen.append(plain(*args))
            return seen[-1]

        source = f"the loss {getattr(loss, 'name', loss)!r}"
        if type(loss).__call__ is not keras.losses.Loss.__call__:
            return self._call.add(Term(source, loss(y_true, y_pred, weights), True))
        masks = [internals.mask_of(y_pred)]
        with hooks.around(loss, "call", call):
            value = loss(y_true, y_pred, weights)
        masks = [mask for mask in (*masks, internals.mask_of(seen[0])) if mask is not None]
        mask = functools.reduce(ops.logical_and, masks) if masks else None
        values = ops.convert_to_tensor(seen[0])
        if backend.spec(values).shape:
            count = _count(loss.reduction, values, mask, weights)
            return self._call.add(Term(source, value, False, count))
        # The function has reduced, and Keras has multiplied that by a mean or a sum of the weights.
        # A mask alone gives a mean of 1, or else 0 where only this part of the batch is padding.
        scaled = weights is not None or (masks and loss.reduction in ("sum", "none", None))
        return self._call.add(
            Term(source, value if scaled else ops.cast(values, value.dtype), True)
        )

    def _added_term(self, plain: Any, loss: Tensor) -> Tensor:
        value = plain(loss)
        self._seen.add(internals.aggregate_added_loss.name)
        for layer in self._layers:
            if self._given and _has_added(layer, loss):
                return next(self._given)
            if self._call and _has_added(layer, loss):
                return self._call.add(Term(f"the add_loss of {layer.name!r}", value, True))
        return value  # A regulariser, which is the same on every worker.

    def _analyse(self, terms: list[Term], number: int) -> None:
        def step(data: Any, reach: Any) -> None:
            with hooks.replaced(self, "_wanted", number), hooks.replaced(self, "_reach", reach):
                self._step(data)

        key = f"{number} {len(terms)} {native.signature(self._data)}"
        if key not in self._analyses:
            with _left_as_they_are(self._layers), normalization.frozen(self._layers):
                self._analyses[key] = native.Analysis(step, self._data, len(terms), self._model)
        counts = self._analyses[key].counts(self._data, self._rows)
        for term, (count, is_known) in zip(terms, counts, strict=True):
            term.count = count
            if not is_known:
                doubts.report(term.source, _UNKNOWN % term.source)


class _Call:
    """One call of `compute_loss`. It must not refer to the model, since JAX's caches keep it.

    Attributes:
        size: The number of values in its result, where that is not reduced. A tape sums them.
        is_weighed: Whether its terms are to scale their own gradients.
    """

    def __init__(self, taker: _Taker, for_analysis: bool) -> None:
        self._taker, self._for_analysis = taker, for_analysis
        self.tape: Any = contextlib.nullcontext() if for_analysis else native.Tape()
        self.terms: list[Term] = []
        self.size: Tensor = None
        self.is_weighed = True
        self._factors: list[Tensor] = []

    def add(self, term: Term) -> Tensor:
        """Returns the value to go on with."""
        self.terms.append(term)
        if self._for_analysis:
            return term.value
        assert backend.autodiff
        (weighed,) = backend.autodiff.with_gradient(
            lambda given: [given[0] * 1],
            lambda upstream: [self._scaled(term, upstream[0])],
            [ops.convert_to_tensor(term.value)],
        )
        term.value = self.tape.watch(weighed)
        return term.value

    def _scaled(self, term: Term, gradient: Tensor) -> Tensor:
        # Only now is it known that a gradient is taken at all, and by whose tape.
        options = self._taker.options
        if not (self.is_weighed and options and options.weighs and term.count is not None):
            return gradient
        if not self._factors:
            self._exchange(options.name)
        factor = next(f for t, f in zip(self.terms, self._factors, strict=True) if t is term)
        return backend.times(gradient, factor)

    def numbers(self) -> list[Tensor]:
        counts = [1.0 if term.count is IN_FULL else term.count for term in self.terms]
        return [1.0 if self.size is None else positive(self.size), *counts]

    def weigh(self, own: list[Tensor], totals: list[Tensor], done: Tensor = 1.0) -> None:
        """Takes `numbers` and their sums, each after what the gradient as a whole counts for."""
        scale = totals[0] / own[0] * done
        scale = scale if self.size is None else scale * totals[1] / own[1]
        self._factors = [
            scale if term.count is IN_FULL else scale * (term.count / total)
            for term, total in zip(self.terms, totals[2:], strict=True)
        ]

    def _exchange(self, name: str) -> None:
        own = [ops.cast(number, "float32") for number in (1.0, *self.numbers())]
        labels, stacked = ["the number of loss terms"], ops.stack(own)
        results = backend.run(
            [Request(Op.SUM, [stacked], "the loss's counts", name, labels=labels)]
        )
        # A cancelled step must add nothing to accumulated gradients.
        done = ops.cast(results.done, "float32")
        self.weigh(own, ops.unstack(results.tensors[0][0], len(own)), done)


@contextlib.contextmanager
def _left_as_they_are(layers: list[Any]) -> Iterator[None]:
    """Layers keep tensors of their last call, which the real step may still use."""
    saved = [(layer, dict(vars(layer)), list(internals.added_losses(layer))) for layer in layers]
    try:
        yield
    finally:
        for layer, attributes, losses in saved:
            vars(layer).update(attributes)
            internals.added_losses(layer)[:] = losses


def _count(reduction: str | None, values: Tensor, mask: Tensor, weights: Any) -> Tensor:
    """Returns what Keras divides the sum of these losses by."""
    if reduction == "sum":
        return IN_FULL
    count = native.size(values)
    if reduction == "mean_with_sample_weight":
        weights = None if weights is None else ops.cast(weights, "float32")
        merged = internals.apply_mask(weights, mask, "float32", reduction)
        count = count if merged is None else _sum(merged)
    elif mask is not None and reduction in ("mean", "sum_over_batch_size"):
        count = _sum(mask) * (count / positive(native.size(mask)))
    return positive(count)


def _sum(tensor: Tensor) -> Tensor:
    return ops.stop_gradient(ops.sum(ops.cast(tensor, "float32")))


def _has_added(layer: Any, loss: Tensor) -> bool:
    if internals.stateless_scope():
        return id(loss) in internals.added_ids(layer)
    return any(added is loss for added in internals.added_losses(layer))
