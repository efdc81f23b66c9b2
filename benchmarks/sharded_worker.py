"""Trains one model with Adam in one of several ways, and prints its memory, bytes and time.

A third of the model is one embedding, and the batch is tiny, so that activations hardly count.
"""

import itertools
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import kps

BLOCKS, STEPS = 6, 7
Step = Callable[[], object]


def tokens(words: int) -> Any:
    return np.random.default_rng(0).integers(words, size=(2, 4)).astype("int32")


def keras_step(width: int, words: int, way: str, shard_state: bool) -> Step:
    import keras

    states = keras.layers.Embedding(words, width)(given := keras.Input((4,), dtype="int32"))
    for _ in range(BLOCKS):
        states += keras.layers.Dense(width)(keras.layers.Dense(4 * width, "relu")(states))
    model = keras.Model(given, states)
    kps.broadcast_variables(model.weights)
    model.compile(
        kps.DistributedOptimizer(keras.optimizers.Adam(), shard_state=shard_state),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile=way in ("XLA", "JAX"),
    )
    return lambda: model.train_on_batch(tokens(words), tokens(words) % 8)


def torch_step(width: int, words: int, way: str, shard_state: bool) -> Step:
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table, wide = nn.Embedding(words, width), 4 * width
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.Linear(width, wide), nn.ReLU(), nn.Linear(wide, width))
                for _ in range(BLOCKS)
            )

        def forward(self, given: Any) -> Any:
            states = self.table(given)
            for block in self.blocks:
                states = states + block(states)
            return states

    torch.manual_seed(0)
    model: Any = Model()
    if way == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        for part in (*model.blocks, model):
            fully_shard(part)
    optimizer: Any = torch.optim.Adam(model.parameters())
    if way == "ZeRO":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    elif way != "FSDP2":
        kps.DistributedOptimizer(optimizer, shard_state=shard_state)
    given = torch.tensor(tokens(words)).long()

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(given).flatten(0, 1), given.flatten() % 8).backward()
        optimizer.step()

    return step


def optax_step(width: int, words: int, way: str, shard_state: bool) -> Step:
    import jax
    import optax

    shapes = [(words, width), *[(width, 4 * width), (4 * width, width)] * BLOCKS]
    params = [jax.numpy.full(shape, 0.01) for shape in shapes]
    optimizer, given = (
        kps.DistributedOptimizer(optax.adam(1e-3), shard_state=shard_state),
        tokens(words),
    )

    def loss(params: Any) -> Any:
        states = params[0][given]
        for first, second in zip(params[1::2], params[2::2], strict=True):
            states += jax.nn.relu(states @ first) @ second
        return optax.softmax_cross_entropy_with_integer_labels(states, given % 8).mean()

    def update(params: Any, state: Any) -> Any:
        changes, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, changes), state

    held, jitted = [params, optimizer.init(params)], jax.jit(update, donate_argnums=(0, 1))

    def step() -> None:
        held[:] = jax.block_until_ready(jitted(*held))

    return step


def resident(field: str, pid: int | str = "self") -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) << 10


def main(way: str, width: int, shard_state: bool, squares: int) -> None:
    if is_peer := way in ("ZeRO", "FSDP2"):
        import torch

        torch.distributed.init_process_group("gloo")
    else:
        kps.init()
    make = optax_step if way == "Optax" else torch_step if is_peer or way == "plain" else keras_step
    small = make(
        8, 8 * squares, way, shard_state
    )  # It loads all the code, which is no part of the model.
    small()
    small()
    Path("/proc/self/clear_refs").write_text("5")
    before, moments, sent = resident("VmRSS"), [], []
    step = make(width, squares * width, way, shard_state)
    for _ in range(STEPS):
        step()
        moments.append(time.perf_counter())
        sent.append(0 if is_peer else kps.stats()["bytes_sent"])
    parameters = (squares + 8 * BLOCKS) * width**2
    result = {
        "peak": (resident("VmHWM") - before) / parameters,
        "seconds": statistics.median(b - a for a, b in itertools.pairwise(moments[1:])),
        "sent": (sent[-1] - sent[1]) / (STEPS - 2) / parameters,
    }
    os.write(1, f"@{json.dumps(result)}\n".encode())
    if is_peer:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
