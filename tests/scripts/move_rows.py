"""An elastic job's worker, as in `harness.elastic`, that reports its traffic while rows move."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

import keras
import numpy as np
from harness import elastic
from harness.models import Together
from harness.tasks import until

import kps
from kps.engine import tables
from kps.runtime import rehoming
from kps.runtime.job import Job

ROWS = 12_000
options = json.loads(sys.argv[1])
rehome, next_start = rehoming.rehome, tables.next_start


def traffic() -> float:
    stats = kps.stats()
    return stats["bytes_sent"] + stats["bytes_received"]


def measured(job: Job, known: Iterable[rehoming.Known]) -> None:
    before = traffic()
    rehome(job, known)
    elastic.say("rehomed", traffic=traffic() - before)


def after_gate(head: bytes) -> int | None:
    if gate := options.pop("after_first_block", None):
        elastic.say("moving")
        until(Path(gate).exists, gate)
    return next_start(head)


rehoming.rehome, tables.next_start = measured, after_gate
kps.init()
table = kps.layers.ShardedEmbedding(10**6, 256, **options["table"])
used = np.arange(ROWS, dtype="int32")
keys = keras.Input(used.shape, dtype="int32")
model = keras.Model(keys, keras.ops.sum(table(keys), (1, 2)))
model.compile(kps.DistributedOptimizer(keras.optimizers.Adagrad(1.0)), lambda _, total: -total)
table.write_rows(used, first := np.random.default_rng(0).random((ROWS, 256), "float32"))
Together().fit(model, np.tile(used, (2, 1)), np.zeros(2), elastic.director(options), epochs=10**6)
elastic.report(model)
# Every gradient is -1, so the size of each step shows the accumulator.
rise = sum((0.1 + n) ** -0.5 for n in range(1, int(model.optimizer.iterations) + 1))
elastic.say("rows", error=float(np.abs(table.read_rows(used) - first - rise).max()))
