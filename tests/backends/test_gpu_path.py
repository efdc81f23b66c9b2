"""The GPU path of JAX and torch, on the test double. Their CPU stands in for the device."""

import contextlib
import ctypes
from unittest import mock

import jax
import keras
import pytest
from harness import double, parts
from harness.models import (
    BACKEND,
    Together,
    assert_close,
    assert_same_bits,
    check_like_one_process,
    data,
    mlp,
    state,
)
from harness.pool import Pool

import kps
from kps.engine import nvidia
from kps.frontends.keras.backends import native
from kps.ops.jax import builder, loader
from kps.ops.torch import devices


@pytest.fixture(scope="module")
def pool():
    """A process opens its GPU once, as that of the rank that it has then."""
    with contextlib.closing(Pool()) as workers:
        yield workers


@contextlib.contextmanager
def simulated(fault=double.NONE):
    stand_ins = {
        "ordinal_of": lambda _: nvidia.opened(),
        "to_gpu": lambda tensor: tensor,
        "stream": lambda: 0,
        "used_on_stream": lambda _: None,
    }
    if BACKEND == "jax" and not hasattr(loader, "on_cpu"):
        loader.load()
        loader.on_cpu = ctypes.CDLL(double.built_against(builder.target(), "jax_on_cpu"))
        for name in loader.CALLS["CUDA"]:
            jax.ffi.register_ffi_target(
                name, jax.ffi.pycapsule(loader.on_cpu[f"{name}_call"]), "cpu"
            )
    with (
        double.in_place_of_cuda(fault),
        mock.patch.multiple(devices, **stand_ins),
        mock.patch.object(native.gpu_check, "ordinal", kps.rank),
    ):
        yield


@pytest.mark.quick
@pytest.mark.parametrize(
    ("transport", "overlap"), [("auto", "backward"), ("tcp", "backward"), ("auto", "forward")]
)
def test_fit_on_unequal_batches_is_like_one_process(pool, transport, overlap):
    def train(side):
        together = isinstance(side, Together)
        with simulated() if together else contextlib.nullcontext():
            model = mlp(side.rank, keras.layers.Dense(600), keras.layers.Dense(600))
            options = {"overlap": overlap} if together else {}
            model.compile(side.wrap(keras.optimizers.SGD(0.01), **options), "mse")
            own = parts.own_batches(side, [[data(5)] * 3, [data(2, seed=1)] * 3])
            model.fit(own, shuffle=False, verbose=0, callbacks=side.callbacks())
            assert not together or native.gpu_check.working_ways() == 1
            before = together and double.double().double_collectives()
            model.train_on_batch(*own.batches[0])
            if together:
                assert (double.double().double_collectives() > before) == (transport == "auto")
        return state(model)

    check_like_one_process(pool, train, tolerance=1e-4, transport=transport)
    assert "is off" not in pool.logs[0]


@pytest.mark.quick
def test_fault_in_the_check_leaves_all_on_the_host(pool):
    def exchange():
        with simulated(double.COPIES if kps.rank() else double.NONE):
            ways = native.gpu_check.working_ways()
            return ways, float(kps.push_pull(keras.ops.array(float(kps.rank()))))

    assert pool.run(exchange) == [(0, 0.5)] * 2
    assert "came out wrong" in pool.logs[0]


@pytest.mark.quick
@pytest.mark.parametrize("accumulation", [None, 2])
def test_asynchronous_updates_go_through_the_host(pool, accumulation):
    def train():
        """Only rank 1 has batches, so the result does not depend on timing."""
        results = []
        for device in (contextlib.nullcontext(), simulated()):
            with device:
                model, (x, y) = mlp(0), data(16 if kps.rank() else 0)
                inner = keras.optimizers.SGD(0.1, gradient_accumulation_steps=accumulation)
                model.compile(kps.DistributedOptimizer(inner, mode="async"), "mse")
                model.fit(x, y, 4, shuffle=False, verbose=0, callbacks=Together().callbacks())
            results.append(model.get_weights())
        return results, mlp(0).get_weights()

    ((on_host, on_gpu), first), ((_, other), _) = pool.run(train)
    assert_close(on_gpu, on_host)
    assert_same_bits([on_gpu, other])
    assert abs(on_gpu[0] - first[0]).max() > 1e-3


@pytest.mark.skipif(BACKEND != "torch", reason="It is about torch.distributed.")
def test_process_groups_of_the_job_and_of_some_workers(pool):
    def run():
        import torch
        import torch.distributed as dist

        import kps.torch

        with simulated():
            dist.init_process_group("kps")
            some, own = dist.new_group([0, 2]), torch.full([300_000], kps.rank() + 1.0)
            before = double.double().double_collectives()
            dist.all_reduce(total := own.clone())
            has_used_nccl = double.double().double_collectives() > before
            dist.all_gather_into_tensor(joined := torch.empty(3 * len(own)), own)
            dist.reduce_scatter_tensor(part := torch.empty(len(own)), joined)
            if kps.rank() != 1:
                dist.all_reduce(own, group=some)
            dist.destroy_process_group()
        return has_used_nccl, *(each.unique().tolist() for each in (total, joined, part, own))

    right = [(True, [6], [1, 2, 3], [3 * rank + 3], [own]) for rank, own in enumerate([4, 2, 4])]
    assert pool.run(run, 3) == right
