"""Turns the arguments of Keras's `fit` and `evaluate` into a run of `kps.training.loop`.

`kps.frontends.fit_patch` sends every call here. One that has no kps callback goes on to Keras.
"""

import contextlib
import functools
import inspect
import warnings
from typing import Any

import keras

from kps.frontends import hooks
from kps.frontends.keras import internals, missing_weights
from kps.frontends.keras.evaluator import KerasEvaluator
from kps.frontends.keras.feed import Feed
from kps.frontends.keras.optimizer import refuse_local_mode
from kps.frontends.keras.replica import replica_of
from kps.frontends.keras.run import Run, loop_callbacks
from kps.frontends.keras.trainer import KerasTrainer, refuse_misfits
from kps.replica.interface import Logs
from kps.runtime import session
from kps.training import abandoning, loop
from kps.training.protocol import FitProtocol


def fit(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    found = loop_callbacks(_arguments(_fit, model, args, kwargs).get("callbacks"))
    acts_alone = any(each.acts_alone for each in found) and session.role() == "worker"
    if model.compiled and ((found and session.has_peers()) or acts_alone):
        with abandoning.elsewhere(), missing_weights.readable(replica_of(model)):
            return _fit(model, *args, **kwargs)
    refuse_local_mode(model)
    return plain(model, *args, **kwargs)


def evaluate(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    given = _arguments(_evaluate, model, args, kwargs)
    if given.keys() - inspect.signature(_evaluate).parameters.keys():
        return plain(model, *args, **kwargs)  # Keras names the argument that it does not know.
    if validation := running_validation(given.get("callbacks")):
        logs = validation.run()
    elif (
        session.has_peers() and model.compiled and (found := loop_callbacks(given.get("callbacks")))
    ):
        with abandoning.elsewhere(), contextlib.ExitStack() as stack:
            if any(each.merges_metrics for each in found):
                stack.enter_context(missing_weights.readable(replica_of(model)))
            logs = _evaluate(model, *args, **kwargs)
    else:
        return plain(model, *args, **kwargs)
    logs = internals.plain_logs(logs)
    return logs if given.get("return_dict") else internals.metrics_in_order(model)(logs)


def running_validation(callbacks: Any) -> "_Validation | None":
    """Returns the validation of a `fit`, if `callbacks` is what that has given to `evaluate`."""
    return found if isinstance(found := hooks.linked(callbacks), _Validation) else None


def _fit(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: Any = 1,
) -> Any:
    epochs = _limited(epochs)
    data = x, y, sample_weight
    if validation_split and validation_data is None:
        data, validation_data = internals.split_validation(data, validation_split)
    if validation_data is not None:
        validation_data = keras.utils.unpack_x_y_sample_weight(validation_data)
    feed = Feed(
        model, data, batch_size, steps_per_epoch, shuffle=shuffle, class_weight=class_weight
    )
    feed.rewind()
    run = Run(model, _listed(callbacks, model, feed, verbose, epochs, add_history=True), True)
    size = validation_batch_size or batch_size
    validation = _Validation(run, validation_data, size, validation_steps, validation_freq)
    model.stop_training = False
    model.make_train_function()
    with run.configured():
        if session.has_peers():
            refuse_misfits(model, run.hooks.callbacks)
        run.spread_layers(feed)
        trainer = KerasTrainer(run, feed, validation.after_epoch)
        run.protocol = FitProtocol(run.replica, run.callbacks, trainer, run.root, run.backup)
        loop.fit(trainer, run.hooks, run.protocol, range(initial_epoch, epochs))
    return model.history


def _evaluate(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: Any = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
) -> Logs:
    feed = Feed(model, (x, y, sample_weight), batch_size, steps)
    feed.rewind()
    run = Run(model, _listed(callbacks, model, feed, verbose, 1, add_history=False), False)
    with run.configured():
        run.spread_layers(feed)
        return loop.evaluate(KerasEvaluator(run, feed), run.hooks, run.replica, run.root)


class _Validation:
    """The validation of one `fit`. It goes through `model.evaluate`, which may be overridden."""

    def __init__(
        self, run: Run, data: Any, batch_size: int | None, steps: int | None, frequency: Any
    ) -> None:
        self._run, self._data, self._frequency = run, data, frequency
        self._batch_size, self._steps = batch_size, steps

    def after_epoch(self, epoch: int) -> Logs:
        model, callbacks = self._run.model, self._run.hooks
        if self._data is None or not self._is_due(epoch + 1):
            return {}
        x, y, sample_weight = self._data
        with hooks.linking(callbacks, self):
            logs = model.evaluate(
                x=x,
                y=y,
                sample_weight=sample_weight,
                batch_size=self._batch_size,
                steps=self._steps,
                callbacks=callbacks,
                return_dict=True,
            )
        return {f"val_{name}": value for name, value in logs.items()}

    def run(self) -> Logs:
        self._feed.rewind()
        evaluator = KerasEvaluator(self._run, self._feed)
        return loop.validate(evaluator, self._run.hooks, self._run.protocol)

    def _is_due(self, epochs_done: int) -> bool:
        if isinstance(frequency := self._frequency, list):
            return epochs_done in frequency
        if not isinstance(frequency, int):
            raise ValueError(f"validation_freq must be a number or a list, but is {frequency!r}.")
        return epochs_done % frequency == 0

    @functools.cached_property
    def _feed(self) -> Feed:
        return Feed(self._run.model, self._data, self._batch_size, self._steps)


def _arguments(function: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a call by name."""
    return dict(zip(inspect.signature(function).parameters, (model, *args), strict=False)) | kwargs


def _limited(epochs: int) -> int:
    """Applies Keras's limit for debugging runs, in the versions that have one."""
    if (most := getattr(keras.config, "max_epochs", int)()) and most < epochs:
        warnings.warn(f"Limiting epochs to {most}", stacklevel=2)
        return int(most)
    return epochs


def _listed(
    given: Any, model: Any, feed: Feed, verbose: Any, epochs: int, add_history: bool
) -> Any:
    if isinstance(given, keras.callbacks.CallbackList):
        return given
    params = {"verbose": verbose, "epochs": epochs, "steps": feed.length}
    return keras.callbacks.CallbackList(given, add_history, verbose != 0, model, **params)
