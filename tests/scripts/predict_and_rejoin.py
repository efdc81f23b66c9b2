"""An elastic job's worker that trains a table, and then uses the model in three ways."""

import sys
from pathlib import Path

from harness import elastic, tables
from harness.models import Together
from harness.tasks import until

import kps

kps.init()
side, (x, y) = Together(), tables.clicks(16)
model = tables.tower(tables.embedding(side))
model.compile(kps.DistributedOptimizer("sgd"), "mse")
side.fit(model, x, y)
loss = model.evaluate(*kps.shard((x, y)), callbacks=side.callbacks(), verbose=0)
elastic.say("results", loss=float(loss), outputs=kps.predict(model, x, verbose=0).tolist())
model.predict(x, verbose=0)
if kps.rank() == 0:
    until(Path(sys.argv[1]).exists, "the end")
