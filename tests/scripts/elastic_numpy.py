"""Does what elastic_fit.py does on a NumPy replica, for questions that Keras has no part in."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from harness import elastic
from harness.numpy_fit import Model, batches

import kps

options = json.loads(sys.argv[1])
features = 6 * options.get("width", 8)
((x, y),) = batches(0, [elastic.ROWS], features)


class Directed(Model):
    def start_of_epoch(self):
        own = np.arange(kps.rank(), elastic.ROWS, kps.size())
        cuts = range(0, len(own), size := options.get("batch", elastic.BATCH))
        return [(x[own[i : i + size]], y[own[i : i + size]]) for i in cuts]

    def epoch(self, *arguments):
        self._data = self.start_of_epoch()
        return super().epoch(*arguments)

    def on_train_batch_begin(self, number):
        elastic.act(options, "step", self.updates())
        time.sleep(options.get("pause", 0))

    def on_train_batch_end(self, number, logs):
        fields = {"epoch": self._epoch, "batch": number, "updates": self.updates()}
        elastic.say("step", **fields, size=kps.size())

    def on_epoch_end(self, epoch, logs):
        elastic.say("epoch", epoch=epoch, rank=kps.rank(), size=kps.size())
        if (end := options.get("until")) and Path(end).exists():
            self.stop = True


kps.init()
model = Directed(os.getpid() % 7, features)
model.rate.assign(0.1 / features)
model.fit(model.start_of_epoch(), options.get("epochs", 3))
state = b"".join(v.value.tobytes() for v in model.weights() + model.optimizer_state())
digest = hashlib.sha256(state).hexdigest()
elastic.say("end", digest=digest, updates=model.updates(), rank=kps.rank(), size=kps.size())
