"""A compiled model and each worker's input, for tests of `fit`."""

import keras

import kps
from harness import parts
from harness.models import (
    BACKEND,
    BATCH,
    data,
    mlp,
)


def compiled(seed=None, optimizer=None, **options):
    model = mlp(kps.rank() if seed is None else seed)
    model.compile(
        kps.DistributedOptimizer(optimizer or keras.optimizers.Adam(0.01)), "mse", **options
    )
    return model


def own_batches(rank, count):
    x, y = data(count * BATCH, seed=rank)
    return [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH)]


def as_input(form, count):
    x, y = data(count * BATCH, seed=kps.rank())
    if form == "arrays":
        return {"x": x, "y": y, "batch_size": BATCH}
    dataset = parts.batched(x, y, BATCH)
    if form == "dataset" or BACKEND != "tensorflow":
        return {"x": dataset}
    return {"x": dataset.filter(lambda *_: True)}
