import json
import sys

import keras
import numpy as np
from harness import elastic, one_line

import kps
from kps.frontends.optional import tf

options = json.loads(sys.argv[1])
kps.distribute(micro_batch_size=options.get("micro"), shard_state=options.get("shards", False))
keras.utils.set_random_seed(0)
x, y = elastic.rows()
layers = [keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization(momentum=0.5)]
layers += [keras.layers.Dropout(0.3)] if "micro" in options else []
model = keras.Sequential([*layers, keras.layers.Dense(1, "sigmoid")])
optimizer = keras.optimizers.SGD(0.1, 0.5)
model.compile(optimizer, options.get("loss", "mse"), metrics=["mae"])


class Decay(keras.callbacks.Callback):
    """A worker that returns must be told how far it has counted."""

    def on_train_begin(self, logs=None):
        self.count = 0

    def on_train_batch_end(self, batch, logs=None):
        self.count += 1
        self.model.optimizer.learning_rate = 0.1 / (1 + self.count / 10)


class InValidation(keras.callbacks.Callback):
    def on_test_batch_begin(self, batch, logs=None):
        if batch == 1:
            elastic.act(options, "prediction", int(optimizer.iterations))


if options.get("form") == "tf.data":
    data = {
        "x": tf.data.Dataset.from_tensor_slices((x, y**2)).shuffle(48).batch(9),
        "validation_data": (x, y),
    }
elif options.get("form") == "generator":

    def batches():
        while True:
            for rows in np.array_split(np.random.permutation(len(x)), 5):
                yield x[rows], y[rows] ** 2

    data = {"x": batches(), "validation_data": one_line.as_input("PyDataset", (x, y), 9)["x"]}
else:
    data = {"x": x, "y": y**2, "batch_size": 7, "validation_split": 0.25}
callbacks = [Decay(), InValidation(), elastic.director(options)]
if backup := options.get("backup"):
    callbacks.append(keras.callbacks.BackupAndRestore(backup))
if "awaits" in options:
    callbacks.append(one_line.After(options["awaits"], one_line.await_candidate))
if "saves" in options:
    callbacks.append(keras.callbacks.ModelCheckpoint(options["saves"], save_freq=2))
for _ in range(options.get("fits", 1)):
    history = model.fit(
        **data, steps_per_epoch=options.get("steps"), epochs=4, callbacks=callbacks, verbose=2
    )
weights = {f"weight {i}": each.tolist() for i, each in enumerate(model.get_weights())}
elastic.say("outcome", **history.history, **weights, score=model.evaluate(x, y, verbose=0))
