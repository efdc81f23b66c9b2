"""PowerSGD and `mode="local"` in plain PyTorch, against their papers' NumPy."""

import gc
import io

import numpy as np
import pytest
import torch
from harness import papers
from torch import nn

import kps
from kps.compression import PowerSGD

APART = {"transport": "tcp"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 1))


def batches(ranks, steps=4):
    x = torch.randn(3, steps, 4, 24, generator=torch.Generator().manual_seed(0))
    x = torch.cat([x[rank] for rank in ranks], 1)
    return zip(x, x[..., :1] * x[..., 1:2], strict=True)


def train(model, optimizer, data, before_step=lambda: None):
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        before_step()
        optimizer.step()


def values(model):
    return [each.detach().numpy().copy() for each in model.parameters()]


def check(results, expected):
    for theirs, *ours in zip(expected, *results, strict=True):
        assert len({each.tobytes() for each in ours}) == 1
        np.testing.assert_allclose(ours[0], theirs, atol=1e-4)


def test_low_rank_gradients_are_there_for_clipping_when_backward_returns(pool):
    def together():
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1, momentum=0.9)
        kps.DistributedOptimizer(optimizer, compression=PowerSGD(2))
        clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5)  # noqa: E731
        train(model, optimizer, batches([kps.rank()]), clip)
        return values(model)

    model, compress = network(), papers.low_rank(2, [(32, 24), None, None, None])

    def compress_and_clip():
        sent = compress([each.grad.numpy() for each in model.parameters()])
        for parameter, gradient in zip(model.parameters(), sent, strict=True):
            parameter.grad = torch.tensor(gradient)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    train(model, optimizer, batches([0, 1]), compress_and_clip)
    check(pool.run(together), values(model))


def test_what_compression_keeps_does_not_depend_on_the_loss_scale(pool):
    def together(scales):
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
        kps.DistributedOptimizer(optimizer, compression=PowerSGD(2))
        scaler = torch.amp.GradScaler("cpu", 4, growth_interval=1, enabled=scales)
        for x, y in batches([kps.rank()]):
            optimizer.zero_grad()
            scaler.scale(nn.functional.mse_loss(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
        return values(model)

    check(pool.run(lambda: together(True)), pool.run(lambda: together(False))[0])


@pytest.mark.parametrize("outer", [{}, {"rate": 0.7, "momentum": 0.9}], ids=["default", "torch"])
def test_local_on_two_hosts_through_a_saved_state(pool, outer):
    def made():
        model, options = network(), {"mode": "local"}
        if outer:
            pattern = torch.optim.SGD(model.parameters(), 0.7, momentum=0.9, nesterov=True)
            options["outer_optimizer"] = pattern
        return model, kps.DistributedOptimizer(
            torch.optim.Adam(model.parameters(), 0.01), **options
        )

    def together():
        model, optimizer = made()
        for _ in range(3):
            train(model, optimizer, batches([kps.rank()]))
            optimizer.synchronize()
            torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
            model, optimizer = made()
            for part, state in zip(
                (model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True
            ):
                part.load_state_dict(state)
        return values(model)

    sites = [(m := network(), torch.optim.Adam(m.parameters(), 0.01), r) for r in ([0, 1], [2])]

    def alone(weights):
        for model, optimizer, ranks in sites:
            for parameter, value in zip(model.parameters(), weights, strict=True):
                parameter.detach().copy_(torch.tensor(value))
            train(model, optimizer, batches(ranks))
        return [values(model) for model, _, _ in sites]

    expected = papers.diloco(values(network()), 3, alone, shares=[2, 1], **outer)
    check(pool.run(together, 3, settings=[{}, {}, APART]), expected)


def test_local_workers_take_any_number_of_steps_and_need_not_synchronize_at_the_end(pool):
    def together():
        optimizer = torch.optim.Adam((model := network()).parameters(), 0.01)
        kps.DistributedOptimizer(optimizer, mode="local", sync_every=3)
        train(model, optimizer, batches([kps.rank()], [40, 7, 0][kps.rank()]))
        optimizer.synchronize()
        shared = values(model)
        train(model, optimizer, batches([kps.rank()], [2, 11, 5][kps.rank()]))
        del model, optimizer
        gc.collect()
        return shared

    results = pool.run(together, 3, settings=[{}, {}, APART])
    check(results, results[0])
    assert not np.allclose(results[0][0], values(network())[0], atol=0.01)
