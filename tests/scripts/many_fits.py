"""Fits one model, or a new one, again and again, and reports it after each fit."""

import ctypes
import gc
import json
import os
import signal
import sys
from pathlib import Path

from harness import elastic

import kps
from kps.runtime import archive

options = json.loads(sys.argv[1])
archive.MOST_SUPERSEDED_BYTES = options.get("room", archive.MOST_SUPERSEDED_BYTES)
kps.init()
model, data = elastic.build(options), kps.shard(elastic.rows())


def fit(epochs, *more):
    callbacks = [kps.callbacks.BroadcastGlobalVariablesCallback(0), *more]
    model.fit(*data, epochs=epochs, callbacks=callbacks, verbose=0)


for number in range(options["fits"]):
    if options.get("new"):
        model = elastic.build(options)
        gc.collect()
    fit(1)
    if number == options.get("dies_after"):
        os.kill(os.getpid(), signal.SIGKILL)
    if "room" in options:
        merged = [kps.callbacks.MetricAverageCallback()]
        elastic.say("evaluated", loss=model.evaluate(*data, callbacks=merged, verbose=0))
    if number < options.get("reads_from", 0):
        continue
    ctypes.CDLL(None).malloc_trim(0)  # Or free memory would count too, and by chance.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    elastic.say("fit", digest=elastic.digest(model), kilobytes=int(status["RssAnon"].split()[0]))
fit(options["epochs"], elastic.director(options))
elastic.report(model)
