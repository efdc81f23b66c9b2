"""An elastic job's worker, as in `harness.elastic`, whose model has two tables."""

import json
import sys
from pathlib import Path

import kps

options = json.loads(sys.argv[1])
kps.init()
import keras
import numpy as np
from harness import elastic, tables
from harness.models import Together
from harness.tasks import until

from kps.storage import parts

side, settings = Together(), options.get("table", {})
model = tables.three_lookups(side, **settings)
model.compile(kps.DistributedOptimizer(keras.optimizers.Adagrad(0.3)), "mse")
callbacks = [elastic.director(options)]
if backup := options.get("backup"):
    callbacks.append(kps.callbacks.BackupAndRestore(*backup))
if gate := options.get("during_save"):
    have_done = parts.have_done

    def after_gate(chores):
        if any(chore["kind"] == "save" for chore in chores.values()):
            elastic.say("saving")
            until(Path(gate).exists, gate)
        return have_done(chores)

    parts.have_done = after_gate
side.batch = options.get("batch", 8) // kps.size()
validation = side.shard(tables.clicks(seed=1))
history = side.fit(
    model, *tables.clicks(), *callbacks, epochs=options.get("epochs", 3), validation_data=validation
)
elastic.report(model)
if kps.rank() == 0:
    model.predict(validation[0], verbose=0, callbacks=[elastic.director(options)])
    np.savez(options["result"], *tables.weights(model), history.history["val_loss"])
