"""Catches an exception from one fit, makes a collective, and goes on with another fit."""

import json
import sys

import keras
from harness import elastic

import kps


class EnoughError(Exception):
    pass


def enough(batch, logs):
    if int(model.optimizer.iterations) == 3 and kps.rank() in options["raise"]:
        raise EnoughError("That is enough.")


def fit(epochs, callback):
    callbacks = [kps.callbacks.BroadcastGlobalVariablesCallback(0), callback]
    model.fit(*data, batch_size=4, epochs=epochs, callbacks=callbacks, verbose=0)


options = json.loads(sys.argv[1])
kps.init()
model, data = elastic.build(options), kps.shard(elastic.rows())
try:
    fit(5, keras.callbacks.LambdaCallback(on_train_batch_end=enough))
except EnoughError as error:
    updates, total = int(model.optimizer.iterations), int(kps.push_pull(1, op="sum"))
    elastic.say("caught", text=str(error), digest=elastic.digest(model), seen=[updates, total])
fit(options["epochs"], elastic.director(options))
elastic.report(model)
