"""A front end with no framework: linear regression in NumPy, under kps's rules of `fit`."""

import contextlib
import io
import itertools

import numpy as np

from kps.checkpoint.backup import Backup
from kps.checkpoint.files import CheckpointDirectory
from kps.collectives.gradients import Options
from kps.ops.numpy import backend
from kps.replica.interface import Call, History
from kps.storage.directory import open_storage
from kps.training import loop, strategies
from kps.training.protocol import FitProtocol

FEATURES, RATE, MOMENTUM = 3, 0.05, 0.5


def batches(rank, sizes, features=FEATURES):
    random = np.random.default_rng(rank)
    rows = (random.normal(size=(size, features)).astype("float32") for size in sizes)
    return [(x, x.sum(axis=1) / features**0.5 + 1) for x in rows]


def gradient(weights, x, y):
    return 2 * x.T @ (x @ weights - y) / np.float32(len(x))


def one_process(parts, epochs=1, rates=None, updates=None):
    """The weights after training on the joined batches, with nothing of kps."""
    steps = [[batch for batch in step if batch] for step in itertools.zip_longest(*parts)]
    weights = velocity = np.zeros(parts[0][0][0].shape[1], "float32")
    for epoch, step in itertools.islice(itertools.product(range(epochs), steps), updates):
        joined = map(np.concatenate, zip(*step, strict=True))
        velocity = MOMENTUM * velocity + gradient(weights, *joined)
        weights = weights - (rates[epoch] if rates else RATE) * velocity
    return weights


class Variable:
    def __init__(self, name, value, dtype="float32"):
        self.name, self.value = name, np.array(value, dtype)
        self.shape, self.dtype = self.value.shape, self.value.dtype

    def __array__(self, dtype=None, copy=None):
        return np.array(self.value, dtype)

    numpy = __array__

    def assign(self, value):
        self.value = np.array(value, self.dtype)


class Model:
    """It is its own `Replica`, `Callbacks`, `Hooks`, `Trainer` and `WeightsFile`.

    Attributes:
        statistic: The mean of this worker's last batch, as batch normalisation would keep.
    """

    backend, steps_per_call, first_epoch, deal, shards = backend, 1, None, None, None

    def __init__(self, start=0.0, features=FEATURES, options=None, **choices):
        self.kernel = Variable("kernel", np.full(features, start))
        self.velocity = Variable("velocity", np.zeros(features))
        self.rate, self.count = Variable("rate", RATE), Variable("count", 0, "int64")
        self.statistic, self.seed = Variable("statistic", 0), Variable("seed", [7, 0], "int64")
        self.strategy = strategies.choose(backend, options or Options(), **choices)
        self.history, self.stop, self.length = History(), False, None
        self.seen = []  # The epoch and number of each batch that it has trained on.

    def fit(self, data, epochs=1, *, root=0, backup=None, on_batch=None, on_epoch=None):
        self.length, self.stop = len(data), False
        self.strategy.attend()
        self._data, self._on_batch, self._on_epoch = data, on_batch, on_epoch
        self._protocol = FitProtocol(self, self, self, root, backup and self._backup(backup))
        loop.fit(self, self, self._protocol, range(epochs))
        return self.kernel.numpy()

    def build(self):
        return ([str(self._data[:1])],)

    def epoch(self, number, done):
        numbers = () if done is None else range(done, len(self._data))
        return contextlib.nullcontext(Call(i, i, iter([self._data[i]])) for i in numbers)

    def on_epoch_begin(self, epoch):
        self._epoch = epoch

    def on_train_batch_end(self, number, logs):
        self.seen.append((self._epoch, number))
        if self._on_batch:
            self._on_batch(self._protocol, self._epoch, number)

    def on_epoch_end(self, epoch, logs):
        if self._on_epoch:
            self._on_epoch(epoch)

    def run(self, batches):
        return self.run_one(next(batches))

    def take(self, batches):
        return batches

    def run_one(self, batch):
        x, y = batch
        self.finish_update()
        self.statistic.assign(x.mean())
        own = [gradient(self.kernel.value, x, y)]
        self.strategy.apply(strategies.Update(own, [self.kernel], self._apply, len(x)))
        return {}

    def _apply(self, gradients):
        self.velocity.assign(MOMENTUM * self.velocity.value + gradients[0])
        self.kernel.assign(self.kernel.value - self.rate.value * self.velocity.value)
        self.count.assign(self.count.value + 1)

    def _backup(self, folder):
        directory = CheckpointDirectory(str(folder), open_storage(str(folder), None))
        return Backup(directory, self, self, self, each_epoch=False, deletes=True)

    def weights(self):
        return [self.kernel, self.statistic]

    def trainable_weights(self):
        return [self.kernel]

    def statistics(self):
        return [self.statistic]

    def optimizer_state(self):
        return [self.velocity, self.rate, self.count]

    def seeds(self):
        return [self.seed]

    def updates(self):
        return int(self.count.value)

    def strategies(self):
        return [self.strategy]

    def mode(self):
        return strategies.mode_of(self)

    def sharded(self):
        return {}

    def tables(self):
        return []

    def finish_update(self):
        self.strategy.finish()

    def contents(self, extras):
        named = {"outer": extras["outer state"]} if extras["outer state"] else {}
        np.savez(file := io.BytesIO(), *self.weights(), *self.optimizer_state(), **named)
        return file.getvalue()

    def load(self, path, manifest, stored):
        variables = self.weights() + self.optimizer_state()
        for i, variable in enumerate(variables):
            variable.assign(np.load(path)[f"arr_{i}"])
        outer = [list(arrays) for arrays in np.load(path).get("outer", ())]
        return {"outer state": outer, "best weights": {}}

    # It has no callbacks or metrics, accumulates nothing, and is built from the start.
    def _none(self, *_, **__):
        return []

    def _empty(self, *_):
        return {}

    accumulators = accumulated_batches = metric_state = optimizer_layout = build_optimizers = _none
    batch_saves = set_states = set_best_weights = optimizer_kinds = confirm = restart_logs = _none
    make_up_best_weights = mark_logs = undo_logs = end_epoch = take_over = rejoin = _none
    prepare = refresh = reset_metrics = finalize_weights = keep_to = _none
    on_train_begin = on_train_batch_begin = on_train_end = _none
    results = merged_results = numbers_in = validate = _empty
    states = best_weights = layer_digests = outline = _empty
    training_weights = staticmethod(contextlib.nullcontext)
