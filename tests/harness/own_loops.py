"""Single-process loops in PyTorch and JAX, which run with `kps.Loop` or with nothing of kps."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from harness.elastic import await_checkpoints, say

ROWS, BATCH, WORDS = 49, 8, 11  # The last batch has one row.


class Plain:
    """The oracle's stand-in for `kps.Loop`."""

    def __init__(self, *_, **__):
        self.step = self.batch = 0

    def epochs(self, count):
        return range(count)

    def batches(self, data):
        self._seen = []
        for self.batch, batch in enumerate(data):
            self._count, self._values = len(batch[0]), {}
            yield batch
            self._seen.append((self._count, self._values))
            self.step += "loss" in self._values

    def weigh(self, count):
        self._count = float(count)

    def log(self, **values):
        self._values = {name: value.item() for name, value in values.items()}

    @property
    def logs(self):
        counts = [count for count, _ in self._seen]
        return {
            name: np.average([values[name] for _, values in self._seen], weights=counts)
            for name in self._seen[0][1]
        }


def padded(rows):
    import torch

    both = zip(*rows, strict=True)
    return [
        torch.nn.utils.rnn.pad_sequence(each, True, pad)
        for each, pad in zip(both, (0, -100), strict=True)
    ]


def torch_loop(
    make_loop, act=lambda *_: None, *, epochs=3, kind="plain", workers=0, shards=False, **options
):
    """Returns the state and each epoch's logs. It has no dropout, so it can be compared."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    if kind == "words":
        texts = [torch.randint(WORDS, [int(length)]) for length in torch.randint(2, 9, [ROWS])]
        rows, collate = [(text[:-1], text[1:]) for text in texts], padded
        model = nn.Sequential(nn.Embedding(WORDS, 6), nn.Tanh(), nn.Linear(6, WORDS))
    else:
        x, y = torch.randn(ROWS + 1, 2, 3).double(), torch.randint(WORDS, [ROWS + 1])
        rows, collate = torch.utils.data.TensorDataset(x[1:], y[1:]), None
        layers = nn.Conv1d(2, 4, 1, bias=False), nn.BatchNorm1d(4), nn.Flatten()
        model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(12, WORDS))
    generator = torch.Generator().manual_seed(1) if kind == "scaled" else None
    loader = torch.utils.data.DataLoader(
        rows, BATCH, True, collate_fn=collate, generator=generator, num_workers=workers
    )
    held_out = torch.utils.data.DataLoader(rows, 20, collate_fn=collate)
    optimizer = torch.optim.Adam(model.double().parameters(), 0.02)
    if shards and make_loop is not Plain:
        import kps

        kps.DistributedOptimizer(optimizer, shard_state=True)
    each_step = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 9, 16], 0.7)
    each_epoch = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=kind == "scaled")
    average = torch.optim.swa_utils.AveragedModel(model[-1])
    forward = model
    if kind == "DDP" and make_loop is not Plain:
        import kps.torch

        torch.distributed.init_process_group("kps")
        forward = nn.parallel.DistributedDataParallel(model)
    loop = make_loop(forward, optimizer, each_step, each_epoch, scaler, average, **options)

    def loss_of(inputs, targets):
        return nn.functional.cross_entropy(forward(inputs).flatten(0, -2), targets.flatten())

    history = {}
    for epoch in loop.epochs(epochs):
        model.train()
        for inputs, targets in loop.batches(loader):
            act("step", loop.step)
            loop.log(loss=(loss := loss_of(inputs, targets)))
            (scaler.scale(loss.float()) if kind == "scaled" else loss).backward()
            act("backward", loop.step)
            if kind != "accumulates" or loop.batch % 3 == 1:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=kind != "words")
                each_step.step()
                average.update_parameters(model[-1])
            if kind == "words" and make_loop is Plain:  # kps reads it from the loss.
                loop.weigh((targets >= 0).sum())
            act("update", loop.step)
        logs = loop.logs
        act("between", epoch)
        model.eval()
        with torch.no_grad():
            for inputs, targets in loop.batches(held_out):
                loop.weigh((targets >= 0).sum())
                loop.log(score=loss_of(inputs, targets))
                act("validation", 10 * epoch + loop.batch)
        each_epoch.step(loop.logs["score"])
        history[epoch] = [logs["loss"], loop.logs["score"]]
    if forward is not model:
        torch.distributed.destroy_process_group()
    state = [*model.state_dict().values(), *average.state_dict().values()]
    numbers = [scaler.get_scale(), optimizer.param_groups[0]["lr"], loop.step]
    return np.hstack([*(each.flatten() for each in state), numbers]), history


def jax_loop(make_loop, act=lambda *_: None, *, epochs=3, kind="jax", shards=False, **options):
    import jax
    import optax

    random = np.random.default_rng(0)
    x, mask = random.normal(size=(ROWS, 3)).astype("float32"), random.random((ROWS, 2)) < 0.7
    mask[:, 0] = True
    optimizer = optax.chain(
        optax.clip_by_global_norm(0.5), optax.adam(optax.linear_schedule(0.05, 0.01, 20))
    )
    if make_loop is not Plain:
        import kps

        optimizer = kps.DistributedOptimizer(optimizer, shard_state=shards)
    key = jax.random.key(0)
    params = {"w": jax.random.normal(key, (3, 2)), "b": jax.numpy.zeros(2)}
    state = {"params": params, "optimizer": optimizer.init(params), "key": key, "seen": 0}

    def loss_of(params, inputs, mask):
        errors = (jax.numpy.tanh(inputs @ params["w"] + params["b"]) - inputs[:, :2]) ** 2
        return (errors * mask).sum() / mask.sum()

    def step(params, moments, inputs, mask):
        loss, gradients = jax.value_and_grad(loss_of)(params, inputs, mask)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    step = step if kind == "eager jax" else jax.jit(step, donate_argnums=(0, 1))
    loop, history = make_loop(state, **options), {}
    for epoch in loop.epochs(epochs):
        order = np.array_split(
            np.random.default_rng(epoch).permutation(ROWS), range(BATCH, ROWS, BATCH)
        )
        for inputs, own in loop.batches((x[rows], mask[rows]) for rows in order):
            act("step", loop.step)
            loop.weigh(own.sum())
            state["params"], state["optimizer"], loss = step(
                state["params"], state["optimizer"], inputs, own
            )
            state["key"], state["seen"] = jax.random.split(state["key"])[0], state["seen"] + 1
            loop.log(loss=loss)
            act("update", loop.step)
        history[epoch] = [loop.logs["loss"]]
    rest = jax.random.key_data(state["key"]) % 1000, state["seen"], loop.step
    return np.hstack([state["params"]["w"].ravel(), state["params"]["b"], *rest]), history


def train(make_loop, *args, **options):
    return (jax_loop if "jax" in options.get("kind", "") else torch_loop)(
        make_loop, *args, **options
    )


def check(result, **options):
    """Compares a result with that of the same loop in one process with no kps."""
    (state, history), (right, whole) = result, train(Plain, **options)
    tolerance = 1e-5 if options.get("kind", "plain") in ("jax", "eager jax", "scaled") else 1e-10
    np.testing.assert_allclose(state, right, rtol=0, atol=tolerance)
    for epoch, logs in history.items():
        np.testing.assert_allclose(logs, whole[int(epoch)], rtol=tolerance)


def main():
    """Its argument has the options, and `orders`: by "hook number", a signal or a file to await."""
    import kps

    options = json.loads(sys.argv[1])
    orders, pause = options.pop("orders", {}), options.pop("pause", 0)

    def act(hook, number):
        if hook == "step":
            say("step", number=number, size=kps.size())
            time.sleep(pause if kps.size() < 3 else 0)
        if order := orders.pop(f"{hook} {number}", None):
            await_checkpoints()
            say("order", hook=hook)
            os.kill(os.getpid(), order) if isinstance(order, int) else None
            while isinstance(order, str) and not Path(order).exists():
                time.sleep(0.02)

    state, history = train(kps.Loop, act, **options)
    say("result", state=state.tolist(), history=history)
