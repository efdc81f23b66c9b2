"""Prints by how much saving, loading and training raise the peak memory, and the file's size."""

import resource
import sys
from pathlib import Path

import kps

kps.init()
import keras
import numpy as np

ROWS, WIDTH, PART = 500_000, 256, 5000
path = Path(sys.argv[1], "model.keras")
table = kps.layers.ShardedEmbedding(ROWS, WIDTH)
model = keras.Sequential([keras.Input((), dtype="int32"), table])
model.compile(kps.DistributedOptimizer("sgd"), "mse")
keys = np.arange(0, ROWS, 499)
model.fit(keys, np.zeros((len(keys), WIDTH)), batch_size=128, verbose=0)
model.predict(keys, verbose=0)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

for part in np.split(np.arange(ROWS), ROWS // PART):
    table.write_rows(part, np.broadcast_to(part[:, None], (PART, WIDTH)))
model.save(path)
loaded = kps.load_model(path)
assert np.array_equal(loaded.predict(keys, verbose=0)[:, -1], keys)
loaded.fit(keys, np.zeros((len(keys), WIDTH)), batch_size=128, verbose=0)
assert np.array_equal(loaded.layers[0].read_rows(keys + 1)[:, 0], keys + 1)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024, path.stat().st_size)
path.unlink()
