"""Horovod's and BytePS's collectives for PyTorch."""

import time

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import kps
import kps.compat.byteps.torch as bps
import kps.compat.horovod.torch as hvd

OPS = {"Sum": np.sum, "Min": np.min, "Max": np.max, "Product": np.prod}


def numbers(rank, dtype=torch.float32):
    return (torch.arange(8).reshape(4, 2) * 17 + rank).to(dtype)


@pytest.mark.parametrize("elastic", [{}, {"min_workers": 3}], ids=["fixed", "elastic"])
def test_every_form_of_allreduce(pool, elastic):
    def run():
        for dtype in (torch.int8, torch.uint8, torch.int32, torch.float64):
            each = np.stack([numbers(rank, dtype) for rank in range(3)])
            for name, oracle in OPS.items():
                op, right = getattr(hvd, name), torch.tensor(oracle(each, 0).astype(each.dtype))
                a, b, c, d, e = (numbers(hvd.rank(), dtype) for _ in range(5))
                results = [
                    hvd.allreduce(a, op=op),
                    hvd.synchronize(hvd.allreduce_async(a, op=op)),
                    *hvd.grouped_allreduce([a, a], op=op),
                    *hvd.synchronize(hvd.grouped_allreduce_async([a, a], op=op)),
                ]
                hvd.allreduce_(b, op=op)
                hvd.grouped_allreduce_([c], op=op)
                hvd.synchronize(hvd.allreduce_async_(d, op=op))
                hvd.synchronize(hvd.grouped_allreduce_async_([e], op=op))
                for result in [*results, b, c, d, e]:
                    assert_close(result, right)
        assert_close(hvd.allreduce(torch.tensor([99 + hvd.rank()], dtype=torch.int8)).item(), 100)
        assert hvd.allreduce(torch.tensor([5, -5]) * (hvd.rank() == 1)).tolist() == [1, -1]
        sent, dtype = hvd.Compression.fp16.compress(torch.ones(1))
        assert (sent.dtype, hvd.Compression.fp16.decompress(sent, dtype).dtype) == (
            torch.float16,
            torch.float32,
        )
        scaled = hvd.allreduce(
            torch.tensor([5]), None, None, hvd.Compression.none, hvd.Sum, 0.5, 1.5
        )
        assert scaled.tolist() == [9]

    pool.run(run, 3, **elastic)


def test_named_handles_overlap_and_match_in_any_order(pool, tmp_path):
    def run():
        rank, x = hvd.rank(), numbers(hvd.rank())
        starts = {
            "mean": lambda name: hvd.allreduce_async(x, name=name),
            "byteps": lambda name: bps.push_pull_async(x, False, name),
            "gather": lambda name: hvd.allgather_async(x[: rank + 1], name),
            "gathers": lambda name: hvd.grouped_allgather_async([x[0, 0], x], name),
            "root": lambda name: hvd.broadcast_async_(x.clone(), 1, name),
            "swap": lambda name: hvd.alltoall_async(x, [1, 3], name),
            "part": lambda name: hvd.reducescatter_async(x[:3], name, hvd.Sum),
        }
        while rank and not (tmp_path / "started").exists():
            time.sleep(0.01)
        handles = {name: starts[name](name) for name in sorted(starts, reverse=bool(rank))}
        assert rank or not any(map(hvd.poll, handles.values()))
        (tmp_path / "started").touch()
        results = {name: hvd.synchronize(handle) for name, handle in handles.items()}
        a, b = numbers(0), numbers(1)
        parts = [each.split([1, 3])[rank] for each in (a, b)]
        right = {
            "mean": (a + b) / 2,
            "byteps": a + b,
            "gather": torch.cat([a[:1], b[:2]]),
            "gathers": [torch.tensor([0.0, 1]), torch.cat([a, b])],
            "root": b,
            "swap": (torch.cat(parts), torch.tensor([len(parts[0])] * 2, dtype=torch.int32)),
            "part": (a + b)[:3].split(2)[rank],
        }
        assert_close(results, right)
        assert all(map(hvd.poll, handles.values()))
        sparse = hvd.sparse_allreduce_async(x.to_sparse(), "sparse", hvd.Average)()
        assert_close(sparse.to_dense(), right["mean"])

    pool.run(run)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_worker_that_has_joined_counts_as_zeros(pool, transport):
    def trained(batches_of, wrap):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 20_000)
        optimizer = wrap(torch.optim.SGD(model.parameters(), 0.1))
        for batches in batches_of:
            optimizer.zero_grad()
            sum(model(x).square().mean() for x in batches).backward()
            optimizer.step()
        return model

    def run():
        own = [[numbers(hvd.rank()) / 99]] * [3, 4, 1][hvd.rank()]
        model = trained(own, hvd.DistributedOptimizer)
        hvd.broadcast_parameters(model.state_dict(), last := hvd.join())
        small = hvd.allreduce(torch.ones(1)).item() if hvd.rank() == 2 else None
        return last, hvd.join(), small, model.weight.detach()

    steps = [
        [numbers(rank) / 99 for rank in present] for present in ([0, 1, 2], [0, 1], [0, 1], [1])
    ]
    right = trained(steps, lambda plain: torch.optim.SGD(plain.param_groups[0]["params"], 0.1 / 3))
    results = pool.run(run, 3, transport=transport)
    for first, second, _, weight in results:
        assert (first, second) == (1, 2)
        assert_close(weight, right.weight.detach())
    assert results[2][2] == pytest.approx(1 / 3)


def test_gradients_are_horovods(pool):
    def run():
        found = []
        for call in (hvd.reducescatter, lambda x: hvd.alltoall(x, [1, 3])[0]):
            (call(x := numbers(0).requires_grad_()).sum() * (hvd.rank() + 1)).backward()
            found.append(x.grad[:, 0].tolist())
        return found

    assert pool.run(run) == [[[1, 1, 2, 2], [1, 2, 2, 2]]] * 2


def test_sync_batch_norm_is_like_one_process(pool):
    x = torch.randn(7, 3, 5, generator=torch.Generator().manual_seed(0)) + 100

    def results(layer, rows, combine):
        given = x[rows].clone().requires_grad_()
        (layer(given) ** 3).sum().backward()
        return given.grad, combine(layer.weight.grad), layer.running_var, layer.eval()(x).detach()

    def run():
        own = slice(2, None) if hvd.rank() else slice(2)
        return results(hvd.SyncBatchNorm(3), own, lambda g: kps.push_pull(g, op="sum"))

    first, second = pool.run(run)
    right = results(torch.nn.BatchNorm1d(3), slice(None), lambda g: g)
    assert_close((torch.cat([first[0], second[0]]), *second[1:]), right, rtol=1e-3, atol=1e-3)


def test_each_process_set_trains_the_model_of_its_own_rows(pool):
    def trained(ranks, wrap=lambda model, optimizer: optimizer):
        torch.manual_seed(ranks[0])
        model, x = torch.nn.Linear(2, 1), torch.cat([numbers(rank) / 99 for rank in ranks])
        optimizer = wrap(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    def run():
        pair = hvd.add_process_set([1, 2])

        def wrap(model, optimizer):
            if pair.included():
                hvd.broadcast_parameters(model.state_dict(), 1, process_set=pair)
            return hvd.DistributedOptimizer(optimizer, process_set=pair)

        if pair.included():
            own = torch.full([2], 1.0 * hvd.rank())
            handle = hvd.reducescatter_async(own * torch.arange(2), process_set=pair)
            assert hvd.alltoall(own, process_set=pair).tolist() == [1, 2]
            assert hvd.synchronize(handle).tolist() == [1.5 * pair.rank()]
            assert hvd.broadcast_object(hvd.rank(), 2, process_set=pair) == 2
        result = trained([hvd.rank()], wrap)
        assert hvd.remove_process_set(pair) and pair.size() is None
        return result

    assert_close(pool.run(run, 3), [trained([0]), *[trained([1, 2])] * 2])
