"""Trains as a worker or, with no TF_CONFIG, as plain Keras on the workers' joined batches."""

import os
import signal
import sys
import time

import keras
import numpy as np

ROWS, STEPS = (5, 2, 3), 6  # In a batch of each worker.

if sys.argv[1] == "device":
    print(*{device.split(":")[0] for device in keras.distribution.list_devices()})
    sys.exit()


class Batches(keras.utils.PyDataset):
    def __init__(self, *ranks):
        super().__init__()
        self.ranks = ranks

    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        parts = [np.random.default_rng([r, step]).normal(size=(ROWS[r], 6)) for r in self.ranks]
        x = np.concatenate(parts).astype("float32")
        return x, np.tanh(x[:, :1])


class InTurn(keras.utils.PyDataset):
    """Every worker's batches, for `kps.shard`."""

    def __len__(self):
        return STEPS * workers

    def __getitem__(self, index):
        return Batches(index % workers)[index // workers]


class Killer(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if batch == STEPS // 2:
            time.sleep(2)  # So that the others have finished the step before.
            os.kill(os.getpid(), signal.SIGKILL)


def train(seed, wrap, batches, callbacks, name):
    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(800, "tanh") for _ in range(3)]  # Several buckets and pieces.
    model = keras.Sequential([keras.Input((6,)), *hidden, keras.layers.Dense(1)])
    model.compile(wrap(keras.optimizers.SGD(0.01, 0.9)), "mse")
    model.fit(batches, shuffle=False, callbacks=callbacks, verbose=0)
    np.save(f"{sys.argv[1]}/{name}", np.concatenate([w.ravel() for w in model.get_weights()]))


workers = 2 + ("kill" in sys.argv)
if "TF_CONFIG" not in os.environ:
    train(0, lambda optimizer: optimizer, Batches(*range(workers)), [], "plain")
    sys.exit()

import kps

kps.init()
rank, callbacks = kps.rank(), [kps.callbacks.BroadcastGlobalVariablesCallback(0)]
if "kill" in sys.argv and rank == kps.size() - 1:
    callbacks.append(Killer())
train(rank, kps.DistributedOptimizer, kps.shard(InTurn()), callbacks, rank)

from kps.frontends.keras.backends import native

print("WORKING WAYS", native.gpu_check.working_ways())
