"""Surrounds a model's `train_step` and `test_step` with what makes them a part of a joined batch.

An optimizer has no link to its model, and `train_on_batch` has no callbacks. So the hook is on the
method that turns a step into a function.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import keras

from kps.collectives import tensors
from kps.dealing import setting
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import aggregation, batch_metrics, internals, loss_log
from kps.frontends.keras.backends import native
from kps.frontends.keras.optimizer import distributor_of, innermost
from kps.frontends.keras.replica import has_plain_step, replica_of
from kps.frontends.keras.tables import links
from kps.frontends.keras.weighing import Weighing
from kps.runtime import session

_CROSSES = (
    'In mode="local" the hosts do not make their steps together, so a step cannot have a '
    "collective or synchronized batch normalisation.\n  Remove that, or use the default mode."
)


class Part(NamedTuple):
    """What a train or test function gets in place of a batch that has been dealt.

    Attributes:
        salt: As in `Region.drawing_apart`.
        place: As in `Gathering.attach`.
        more: Whatever else its way needs.
    """

    batch: Any
    salt: Any
    place: Any = None
    more: Any = None


class Step:
    """A model's `train_step` or `test_step`, with the hooks around it.

    Attributes:
        log: The losses of the batches that it has run.
        overlap: What runs in place of its function, once that has been made.
        way: How it runs on a part of a dealt batch, and `ways` has those that were chosen before.
    """

    def __init__(self, model: Any, plain: Any, trains: bool) -> None:
        self.model, self.plain, self.trains = model, plain, trains
        self._replica = replica_of(model)
        self.log = loss_log.log_of(self._replica, "train_step" if trains else "test_step")
        self.log.renew()
        self.overlap: Any = None
        self.way: Any = None
        self.ways: dict[str, Any] = {}
        self._analyses: dict[str, Any] = {}

    def run(self, data: Any) -> Any:
        if isinstance(data, Part):
            return self.way.run(data)
        # Under `kps.distribute()`, every worker has all of a batch that was not dealt.
        dealing = session.has_peers() and session.current().dealing
        is_own = session.has_peers() and not (dealing and (dealing.in_step or not self.trains))
        return self.weighed(data)[0] if is_own else self.plain(data)

    def weighed(self, data: Any, totals: Any = None) -> tuple[Any, Weighing]:
        """Makes the step on this worker's rows. `totals` are as in `Weighing`."""
        replica, model = self._replica, self.model
        rows, crossings = native.rows_in(data), tensors.crossings()
        weighing = Weighing(model, self.plain, data, rows, self.trains, self.log, self._analyses)
        weighing.totals = totals
        with contextlib.ExitStack() as stack:
            if self.log.is_on:
                weighing.attach(stack)
                batch_metrics.watch(model, self.log, rows, self._analyses, stack)
            replica.merge_rules.watch(model, stack)
            changes = aggregation.Changes(replica, data, stack) if self.trains else None
            if self.trains and has_plain_step(model) and totals is None:
                _start_in_backward_pass(model, stack)
            logs = self.plain(data)
        weighing.confirm()
        own = distributor_of(model.optimizer) if self.trains else None
        if own and own.strategy.method:
            if tensors.crossings() != crossings:
                raise session.current().fail(ConfigError(_CROSSES))
        elif changes and weighing.is_synchronous:
            changes.combine(rows)
        return logs, weighing


def _start_in_backward_pass(model: Any, stack: contextlib.ExitStack) -> None:
    distributor, optimizer = distributor_of(model.optimizer), model.optimizer
    if distributor and distributor.updater:
        return stack.enter_context(hooks.replaced(distributor.updater, "frees", True))
    if not distributor or not distributor.strategy.in_step or session.current().replay:
        return
    if distributor.strategy.options.codec.is_low_rank:
        return
    unscales = innermost(optimizer) is not optimizer and not distributor.strategy.is_exact
    if unscales or innermost(optimizer).gradient_accumulation_steps or links.tables_in(model):
        return

    def compute_loss(plain: Any, *args: Any, **kwargs: Any) -> Any:
        loss = plain(*args, **kwargs)
        if variables := model.trainable_weights:
            options, count = distributor.strategy.options, distributor.count
            started = native.start_early(variables, options, count, stack)
            stack.enter_context(hooks.replaced(distributor, "started", started))
        return loss

    stack.enter_context(internals.compute_loss.around(model, compute_loss))


def install() -> None:
    for kind in ("train", "test"):
        hooks.patch(keras.Model, f"make_{kind}_function", functools.partial(_make_function, kind))


def _make_function(kind: str, plain: Any, model: Any, force: bool = False) -> Any:
    function, trains = getattr(model, f"{kind}_function"), kind == "train"
    # One that Keras made before this process had peers lacks the hooks.
    is_due = force or not function or internals.is_keras_function(function)
    if not (is_due and (session.has_peers() or setting.is_on())):
        return plain(model, force)
    if trains and replica_of(model).distributors() and session.has_peers():
        native.refuse_replicas(model)
        replica_of(model).synchronize_batch_normalization()
    with contextlib.ExitStack() as stack:
        wrap = functools.partial(Step, model, trains=trains)
        step, hooked = native.hooked_step(model, trains, wrap, stack)
        stack.enter_context(hooks.replaced(model, f"{kind}_step", hooked))
        plain(model, True)
    hooks.link(getattr(model, f"{kind}_function"), step)


def of(function: Any) -> Step | None:
    """Returns the step that a model's `train_function` or `test_function` runs."""
    return found if isinstance(found := hooks.linked(function), Step) else None


def log(function: Any) -> loss_log.LossLog | None:
    return found.log if (found := of(function)) else None


def for_tracing(model: Any, trains: bool) -> Any:
    """Returns the step with its hooks, since one that is a `tf.function` keeps its first trace."""
    if found := of(model.train_function if trains else model.test_function):
        return found.run
    return model.train_step if trains else model.test_step
