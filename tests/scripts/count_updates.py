"""An elastic job's worker, as in `harness.elastic`. Each update adds 1 to some rows of a table."""

import json
import sys

import keras
import numpy as np
from harness import elastic
from harness.models import Together

import kps

options = json.loads(sys.argv[1])
kps.init()
used = np.arange(0, 10_000, 100)
table = kps.layers.ShardedEmbedding(10_000, 2, weights=np.full((10_000, 2), 5), replicas=2)
keys = keras.Input(used.shape, dtype="int32")
model = keras.Model(keys, keras.ops.sum(table(keys), (1, 2)))
model.compile(kps.DistributedOptimizer(keras.optimizers.SGD(1.0)), lambda _, total: -total)
x = np.tile(used, (96, 1))
Together().fit(model, x, np.zeros(len(x)), elastic.director(options), epochs=10**6)
elastic.report(model)
elastic.say("rows", values=np.unique(table.read_rows([*used, 1]).round()).tolist())
