import json
import sys

import keras
import numpy as np
from harness import elastic, models

import kps


class Rows(keras.metrics.Sum):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(keras.ops.ones_like(y_true))


options = json.loads(sys.argv[1])
kps.init()
model = models.mlp(kps.rank(), features=4)
model.compile(
    kps.DistributedOptimizer(keras.optimizers.Adam(0.01, global_clipnorm=0.1)),
    "mse",
    metrics=[Rows("rows")],
    **options["compile"],
)
traces, call = [], model.layers[0].call
model.layers[0].call = lambda x, **_: (traces.append(kps.size()), call(x))[1]
callbacks = [kps.callbacks.BroadcastGlobalVariablesCallback(0), elastic.director(options)]
history = model.fit(
    *kps.shard(elastic.rows()),
    batch_size=5,
    epochs=2,
    shuffle=False,
    callbacks=callbacks,
    verbose=0,
)
assert model.run_eagerly or models.BACKEND != "tensorflow" or set(traces) == {3}, "It traced again."
assert history.history["rows"] == [48 - 15, 48], "Only the lost worker's steps are missing."
np.savez(f"{sys.argv[2]}/state{kps.rank()}", *models.state(model))
elastic.report(model)
