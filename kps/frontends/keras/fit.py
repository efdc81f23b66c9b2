"""Turns the arguments of Keras's `fit` and `evaluate` into a run of `kps.training.loop`.

`kps.frontends.fit_patch` sends every call here. One that has no kps callback goes on to Keras.
"""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from kps.dealing import chance, setting
from kps.frontends import hooks
from kps.frontends.keras import internals, missing_weights
from kps.frontends.keras.callback_state import read_batch_logs
from kps.frontends.keras.dealt.feed import DealtFeed
from kps.frontends.keras.dealt.trainer import DealtEvaluator, DealtTrainer
from kps.frontends.keras.evaluator import KerasEvaluator
from kps.frontends.keras.feed import Feed
from kps.frontends.keras.logical.feed import ShardFeed, TrainingFeed
from kps.frontends.keras.logical.trainer import ShardTrainer
from kps.frontends.keras.optimizer import refuse_local_mode
from kps.frontends.keras.replica import replica_of
from kps.frontends.keras.run import Run, loop_callbacks
from kps.frontends.keras.trainer import KerasTrainer, refuse_misfits
from kps.frontends.optional import is_loader
from kps.log import logger
from kps.owners.moving import StateLostError
from kps.replica.interface import Logs
from kps.runtime import session
from kps.training import abandoning, loop
from kps.training.protocol import FitProtocol

_TRAINERS = {Feed: KerasTrainer, TrainingFeed: ShardTrainer, DealtFeed: DealtTrainer}


def fit(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    found = loop_callbacks(arguments("fit", model, args, kwargs).get("callbacks"))
    acts_alone = any(each.resumes for each in found) and session.role() == "worker"
    acts_alone |= bool(found and setting.for_this_call())
    if model.compiled and ((found and session.has_peers()) or acts_alone):
        with abandoning.elsewhere(), missing_weights.readable(replica_of(model)):
            session.current().attend()
            return _fit_until_done(model, args, kwargs)
    refuse_local_mode(model)
    return plain(model, *args, **kwargs)


def evaluate(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments("evaluate", model, args, kwargs)
    if given.keys() - inspect.signature(_evaluate).parameters.keys():
        return plain(model, *args, **kwargs)  # Keras names the argument that it does not know.
    if validation := running_validation(given.get("callbacks")):
        logs = validation.run()
    elif (
        (session.has_peers() or setting.for_this_call())
        and model.compiled
        and loop_callbacks(given.get("callbacks"))
    ):
        with abandoning.elsewhere(), missing_weights.readable(replica_of(model)):
            session.current().attend()
            logs = _evaluate(model, *args, **kwargs)
    else:
        return plain(model, *args, **kwargs)
    logs = internals.plain_logs(logs)
    return logs if given.get("return_dict") else internals.metrics_in_order(model)(logs)


def running_validation(callbacks: Any) -> "_Validation | None":
    """Returns the validation of a `fit`, if `callbacks` is what that has given to `evaluate`."""
    return found if isinstance(found := hooks.linked(callbacks), _Validation) else None


def _fit_until_done(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Begins anew, and so from the latest checkpoint, whenever sharded state has been lost."""
    given = arguments("fit", model, args, kwargs)
    may_resume = any(each.resumes for each in loop_callbacks(given.get("callbacks")))
    data = keras.tree.flatten([given.get("x"), given.get("validation_data")])
    while True:
        try:
            return _fit(model, *args, **kwargs)
        except StateLostError as error:
            # An iterator cannot go back.
            if error.is_final or not may_resume or any(isinstance(x, Iterator) for x in data):
                raise session.current().fail(error) from None
            if session.rank() == 0:
                logger.warning("%s The job resumes from its latest checkpoint.", error.cause)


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
    epochs, job = _limited(epochs), session.current()
    resumes = job.replay or any(each.resumes for each in loop_callbacks(callbacks))
    dealing = setting.for_this_call()
    kind: Any = TrainingFeed if resumes or dealing else Feed
    kind = DealtFeed if dealing and dealing.in_step else kind
    data, options = (x, y, sample_weight), {"shuffle": shuffle, "class_weight": class_weight}
    checks: dict[str, Any] = {"listens": read_batch_logs(callbacks)} if dealing else {}
    if validation_data is not None:
        validation_data = keras.utils.unpack_x_y_sample_weight(validation_data)
    if validation_split and validation_data is None and resumes and not dealing:
        options["pick"], checks["pick"] = (_side(validation_split, i) for i in (0, 1))
        validation_data = data
    elif validation_split and validation_data is None:
        data, validation_data = internals.split_validation(data, validation_split)
    # A script that calls fit once for each epoch gets a new order each time.
    salt = 0 if initial_epoch else replica_of(model).updates()
    options |= {} if kind is Feed else {"epoch": initial_epoch, "salt": salt}
    feed: Any = None
    if dealing:  # In any mode, this is what compares the workers' data.
        feed = DealtFeed(model, data, batch_size, steps_per_epoch, **options | checks)
    if kind is not DealtFeed:
        feed = kind(model, data, batch_size, steps_per_epoch, **options)
    feed.rewind()
    run = Run(model, _listed(callbacks, model, feed, verbose, epochs, add_history=True), True)
    size, due = validation_batch_size or batch_size, _Due(validation_freq, initial_epoch)
    validation = _Validation(run, validation_data, size, validation_steps, due)
    if validation_data is not None:  # Now, where a newcomer passes too.
        validation.prepare(DealtFeed if dealing else ShardFeed if resumes else Feed, checks)
    if resumes and not dealing:
        feed.validation = validation.feed
    model.stop_training = False
    model.make_train_function()
    with run.configured(), _drawing_apart(feed, salt + initial_epoch):
        if session.has_peers():
            refuse_misfits(model, run.hooks.callbacks)
        run.spread_layers(feed)
        trainer = _TRAINERS[kind](run, feed, validation.after_epoch)
        run.protocol = FitProtocol(run.replica, run.callbacks, trainer, run.root, run.backup)
        loop.fit(trainer, run.hooks, run.protocol, range(initial_epoch, epochs))
    # A newcomer may have missed epochs, and the script may use its data again.
    feed.catch_up(done := max(model.history.epoch, default=-1) + 1)
    validation.catch_up(done)
    return model.history


def _side(fraction: float, side: int) -> Any:
    return lambda data: internals.split_validation(data, fraction)[side]


def _drawing_apart(feed: Any, salt: int) -> contextlib.AbstractContextManager[None]:
    """Gives each worker its own augmentation. The other feeds seed each batch themselves."""
    is_python = isinstance(feed.x, keras.utils.PyDataset | Iterator) or is_loader(feed.x)
    parts = isinstance(feed, Feed) and is_python
    return chance.parted(session.rank(), salt) if parts else contextlib.nullcontext()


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
    feed: Any
    if deals := setting.for_this_call():
        listens = read_batch_logs(callbacks)
        feed = DealtFeed(model, (x, y, sample_weight), batch_size, steps, listens=listens)
    else:
        kind = ShardFeed if session.current().replay else Feed
        feed = kind(model, (x, y, sample_weight), batch_size, steps)
    feed.rewind()
    run = Run(model, _listed(callbacks, model, feed, verbose, 1, add_history=False), False)
    with run.configured():
        run.spread_layers(feed)
        evaluator = DealtEvaluator(run, feed).begin(0) if deals else KerasEvaluator(run, feed)
        logs = loop.evaluate(evaluator, run.hooks, run.replica, run.root)
    feed.catch_up(1)
    return logs


class _Due(NamedTuple):
    """The arguments `validation_freq` and `initial_epoch`."""

    frequency: Any
    first: int

    def count(self, epochs_done: int) -> int:
        """Returns how many validations this fit has had by then."""
        if isinstance(frequency := self.frequency, list):
            return len({each for each in frequency if self.first < each <= epochs_done})
        if not isinstance(frequency, int):
            raise ValueError(f"validation_freq must be a number or a list, but is {frequency!r}.")
        return epochs_done // frequency - self.first // frequency


class _Validation:
    """The validation of one `fit`. It goes through `model.evaluate`, which may be overridden."""

    def __init__(
        self, run: Run, data: Any, batch_size: int | None, steps: int | None, due: _Due
    ) -> None:
        self._run, self._data, self._due = run, data, due
        self._batch_size, self._steps, self._number = batch_size, steps, 0
        self.feed: Any = None

    def prepare(self, kind: Any, options: dict[str, Any]) -> None:
        self.feed = kind(self._run.model, self._data, self._batch_size, self._steps, **options)
        if kind is DealtFeed:
            self._evaluator = DealtEvaluator(self._run, self.feed)

    def after_epoch(self, epoch: int) -> Logs:
        model, callbacks = self._run.model, self._run.hooks
        if self._data is None or (number := self._due.count(epoch)) == self._due.count(epoch + 1):
            return {}
        (x, y, sample_weight), self._number = self._data, number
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
        run, feed = self._run, self.feed
        feed.number = self._number
        feed.rewind()
        deals = isinstance(feed, DealtFeed)
        evaluator = self._evaluator.begin(self._number) if deals else KerasEvaluator(run, feed)
        return loop.validate(evaluator, run.hooks, run.protocol)

    def catch_up(self, epochs_done: int) -> None:
        if self.feed:
            self.feed.catch_up(self._due.count(epochs_done))


def arguments(method: str, model: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a call of "fit" or "evaluate" by name."""
    names = inspect.signature(_fit if method == "fit" else _evaluate).parameters
    return dict(zip(names, (model, *args), strict=False)) | kwargs


def _limited(epochs: int) -> int:
    """Applies Keras's limit for debugging runs, in the versions that have one."""
    if (most := getattr(keras.config, "max_epochs", int)()) and most < epochs:
        warnings.warn(f"Limiting epochs to {most}", stacklevel=2)
        return int(most)
    return epochs


def _listed(given: Any, model: Any, feed: Any, verbose: Any, epochs: int, add_history: bool) -> Any:
    if isinstance(given, keras.callbacks.CallbackList):
        return given
    params = {"verbose": verbose, "epochs": epochs, "steps": feed.length}
    adds_bar = verbose != 0 and not setting.for_this_call()  # That has one for rank 0 already.
    return keras.callbacks.CallbackList(given, add_history, adds_bar, model, **params)
