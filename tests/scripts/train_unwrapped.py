"""Uses a Keras model with a plain optimizer, in the way that the argument names."""

import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np

import kps

way = sys.argv[1]
kps.init()
rank = kps.rank()
x = np.random.default_rng(rank).normal(size=(8, 3))
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
model.compile(kps.DistributedOptimizer("sgd") if way == "lose the saver" else "sgd", "mse")
if way == "leave first":
    kps.shutdown()
if way == "predict":
    model.predict(x, verbose=0)
elif way == "lose the saver":
    data = kps.shard((np.eye(3), np.arange(3.0)))
    model.fit(*data, callbacks=[kps.callbacks.BroadcastGlobalVariablesCallback(0)], verbose=0)
    Path(sys.argv[2], str(rank)).touch()
    if rank == 0:
        while len(os.listdir(sys.argv[2])) < kps.size():  # Until every fit has ended.
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    kps.barrier()
elif way == "batches":
    model.train_on_batch(x, x[:, 0])
elif way != "rank 0 alone" or rank == 0:
    model.fit(x, x[:, 0], verbose=0)
if way == "average":
    model.set_weights([kps.push_pull(each) for each in model.get_weights()])
del model
