"""Trains on `kps.shard`'s parts a model whose weights count how often each row was used."""

import json
import sys

import keras
import numpy as np
from harness import elastic
from keras import ops

import kps

options = json.loads(sys.argv[1])
chosen = {"mode": options.get("mode", "sync")}
chosen |= {"sync_every": 2} if chosen["mode"] == "local" else {}
kps.distribute(**chosen) if options.get("kind") == "whole" else kps.init()
keras.utils.set_random_seed(5)
ROWS, kind, mode = 50, options.get("kind", "arrays"), options.get("mode", "sync")
x, y = np.arange(ROWS, dtype="int32")[:, None], np.cos(np.arange(ROWS, dtype="f"))[:, None]
size = 12 // kps.size() if options.get("divides") else 4


class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(ROWS)

    def __len__(self):
        return -(-ROWS // 4)

    def __getitem__(self, i):
        np.random.random(i)  # As augmentation would.
        rows = self.order[4 * i : 4 * i + 4]
        return x[rows], y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def dataset(repeats=False):
    import tensorflow as tf

    part = kps.shard(tf.data.Dataset.from_tensor_slices((x, y))).map(lambda a, b: (a, 2 * b))
    part = part.skip(6 // kps.size()) if options.get("skips") else part
    return part.cache().shuffle(20).repeat(None if repeats else 1).batch(size).prefetch(2)


def loader(is_stream=False):
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((x[i], y[i]) for i in torch.randperm(ROWS).tolist())

    if is_stream:
        return kps.shard(torch.utils.data.DataLoader(Stream(), size))
    rows = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    return torch.utils.data.DataLoader(kps.shard(rows), size, shuffle=True)


def own():
    index = options.get("own", kps.rank())
    return {"x": x[index :: options["of"]].copy(), "y": y[index :: options["of"]].copy()}


data = {
    "arrays": lambda: dict(zip("xy", kps.shard((x, y)), strict=True), batch_size=size),
    "PyDataset": lambda: {"x": kps.shard(Batches())},
    "dataset": lambda: {"x": dataset()},
    "endless": lambda: {"x": dataset(repeats=True)},
    "loader": lambda: {"x": loader()},
    "stream": lambda: {"x": loader(is_stream=True)},
    "whole": lambda: {"x": x, "y": y, "validation_data": (x, y)},
    "own": lambda: own() | {"batch_size": size},
}[kind]() | options.get("fit", {})
if "validation" in options and "validation_split" not in data:
    data["validation_data"] = kps.shard((x[:23], y[:23]))
    data["validation_batch_size"] = 3


class Counter(keras.Model):
    def __init__(self):
        super().__init__()
        self.uses = self.add_weight(shape=(ROWS,), initializer="zeros")
        self.head, self.rows = keras.layers.Dense(1, "tanh"), []

    def call(self, rows, training=False):
        if training and mode == "local":
            self.rows = ops.convert_to_numpy(rows).ravel().tolist()
        features = ops.sin(ops.cast(rows, "float32") * ops.array([1.0, 2.0]))
        return ops.concatenate([ops.take(self.uses, rows), self.head(features)], 1)


class Loss(keras.losses.Loss):
    def call(self, truth, output):
        return 0.02 * ops.square(truth[:, 0] - output[:, 1]) - output[:, 0]


def error(truth, output):
    return ops.abs(truth[:, 0] - output[:, 1])


class Telling(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if mode == "local":
            elastic.say("rows", epoch=self.epoch, rows=list(model.rows))

    def on_epoch_end(self, epoch, logs=None):
        uses, *head = (each.ravel().tolist() for each in model.get_weights())
        elastic.say("state", epoch=epoch, uses=uses, head=head, error=logs.get("val_error", 0))


model = Counter()
model(x[:1])
optimizer = keras.optimizers.SGD(1.0)
model.compile(
    optimizer if kind == "whole" else kps.DistributedOptimizer(optimizer, **chosen),
    Loss(reduction="sum"),
    metrics=[error],
    **{"run_eagerly": mode == "local"} | options.get("compile", {}),
)
callbacks = [
    kps.callbacks.BroadcastGlobalVariablesCallback(0),
    Telling(),
    elastic.director(options),
]
if rate := options.get("warm_up"):
    rate = 0.1 * kps.size() if rate == "scaled" else rate
    callbacks.append(kps.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=3))
if backup := options.get("backup"):
    callbacks.append(kps.callbacks.BackupAndRestore(*backup))
model.fit(**data, epochs=options.get("epochs", 3), callbacks=callbacks, verbose=0)
if options.get("again"):
    batch = 12 // kps.size() if options["again"] == "asks" else size
    model.fit(*kps.shard((x, y)), batch_size=batch, callbacks=callbacks, verbose=0)
elastic.report(model)
