"""Training through the GPU ops: on the test double and, where there is one, on a real GPU."""

import contextlib
import json
import os
import signal
import subprocess
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import gpu, parts
from harness.elastic import Job
from harness.models import (
    MODES,
    Together,
    assert_same_bits,
    check_like_one_process,
    data,
    mlp,
    state,
)
from harness.pool import Pool
from harness.tasks import script

import kps
from kps.cli.machine_checks import judge_gpu_path
from kps.engine import gpus
from kps.ops.tensorflow import builder, gpu_check

pytestmark = pytest.mark.skipif(
    "gpu" not in builder.PARTS, reason="Needs a CUDA build of TensorFlow."
)


@pytest.fixture(scope="module")
def real_pool():
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    found = int(subprocess.check_output(script("count_gpus"), env=env))
    if not found:
        pytest.skip("NVIDIA's driver shows no GPU.")
    visible = ",".join(map(str, range(found)))
    with contextlib.closing(Pool(CUDA_VISIBLE_DEVICES=visible, NVIDIA_TF32_OVERRIDE=0)) as workers:
        yield workers


@pytest.fixture(params=["double", "real"])
def rig(request):
    """A pool, and the context in which its workers take the GPU path."""
    if request.param == "real":
        return request.getfixturevalue("real_pool"), contextlib.nullcontext
    return request.getfixturevalue("pool"), gpu.simulated


def check_on_gpu(rig, train, **options):
    pool, on_gpu = rig

    def wrapped(side):
        if not isinstance(side, Together):
            return train(side)
        with on_gpu():
            result = train(side)
            assert gpu_check.support() == (True, True)
        return result

    check_like_one_process(pool, wrapped, tolerance=1e-4, **options)


@pytest.mark.parametrize(
    ("mode", "n", "transport"),
    [("graph", 3, "auto"), ("xla", 2, "auto"), ("xla", 2, "tcp"), ("eager", 2, "tcp")],
)
def test_fit_is_like_one_process(rig, mode, n, transport):
    def train(side):
        model = mlp(side.rank, keras.layers.Dense(600), keras.layers.Dense(600))
        model.compile(
            side.wrap(keras.optimizers.SGD(0.01, 0.9)),
            "mse",
            **{"jit_compile": False} | MODES[mode],
        )
        side.fit(model, *data(48))
        assert model.jit_compile == (mode == "xla")
        return state(model)

    check_on_gpu(rig, train, n=n, transport=transport)


@pytest.mark.parametrize("jit", [False, True])
def test_embeddings_and_accumulation_under_loss_scaling(rig, jit):
    def train(side):
        keras.utils.set_random_seed(side.rank)
        layers = [keras.layers.Embedding(20_000, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
        inner = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
        model.compile(side.wrap(keras.optimizers.LossScaleOptimizer(inner)), "mse", jit_compile=jit)
        side.fit(model, np.arange(64, dtype="int32").reshape(32, 2), data(32)[1])
        return model.get_weights()

    check_on_gpu(rig, train)


@pytest.mark.parametrize(("jit", "reduction"), [(False, "mean"), (True, "mean"), (False, "sum")])
def test_unequal_batches(rig, jit, reduction):
    def train(side):
        model, loss = mlp(side.rank), keras.losses.MeanSquaredError(reduction)
        model.compile(side.wrap(keras.optimizers.SGD(0.02)), loss, jit_compile=jit)
        own = parts.own_batches(side, [[data(5)] * 2, [data(2, seed=1)] * 2])
        history = model.fit(own, shuffle=False, verbose=0, callbacks=side.callbacks()).history
        return [history["loss"], *state(model)]

    check_on_gpu(rig, train)


@pytest.mark.parametrize("jit", [False, True])
def test_forward_overlap_with_uneven_data(rig, jit):
    pool, on_gpu = rig

    def train():
        results = []
        with on_gpu():
            for overlap in ("backward", "forward"):
                keras.utils.set_random_seed(0)
                model = mlp(0, keras.layers.Dense(600), keras.layers.Dense(600))
                model.compile(
                    kps.DistributedOptimizer("adam", overlap=overlap), "mse", jit_compile=jit
                )
                rows = data(8 + 8 * kps.rank(), seed=kps.rank())
                model.fit(*rows, 4, shuffle=False, callbacks=Together().callbacks(), verbose=0)
                results.append(state(model))
        return results

    first, second = pool.run(train)
    # XLA may round an update differently in another computation, but alike on all workers.
    for group in zip(first, second, strict=True) if jit else (first + second,):
        assert_same_bits(group)
    for pair in zip(*first, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=2e-5)
    assert "is off" not in pool.logs[0]


def test_nccl_carries_each_float_dtype(pool):
    def run():
        dtypes = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
        with gpu.simulated():
            gpu_check.support()
            before = gpu.double().double_collectives()
            means = kps.push_pull([tf.cast(tf.fill([3, 2], kps.rank()), dtype) for dtype in dtypes])
        return [float(mean[2, 1]) for mean in means], gpu.double().double_collectives() - before

    assert pool.run(run) == [([0.5] * 4, 4)] * 2


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"fault": gpu.COPIES}, "a known-answer exchange on the GPU came out wrong"),
        ({"fault": gpu.DEVICE}, "cudaMemcpyAsync failed on GPU 1"),
        ({"present": False}, "TensorFlow has no GPU"),
    ],
)
def test_a_fault_on_one_worker_puts_all_on_the_host_path(pool, setting, reason):
    def train(side):
        own = setting if side.rank == 1 else {}
        with gpu.simulated(**own) if isinstance(side, Together) else contextlib.nullcontext():
            model = mlp(side.rank)
            model.compile(side.wrap(keras.optimizers.Adam()), "mse", jit_compile=True)
            side.fit(model, *data(32))
        return state(model)

    check_like_one_process(pool, train)
    assert pool.logs[0].count("Gradients go through the host") == 1
    assert "rank 1" in pool.logs[0] and reason in pool.logs[0]
    check = judge_gpu_path(f"[worker 0] kps: {pool.logs[0]}Support(kernels=False", "", 2)
    assert check.status == "FAIL" and reason in check.detail


@pytest.mark.core
def test_a_wrong_answer_that_only_shows_between_workers(pool):
    def run():
        rehearse = gpu_check.check.rehearse

        def then_break():
            problems = rehearse()
            gpu.double().double_set_fault(gpu.COPIES * kps.rank())
            return problems

        with gpu.simulated(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu_check.check, "rehearse", then_break)
            mean = kps.push_pull(tf.fill([100], float(kps.rank())))
            with pytest.raises(kps.ConfigError, match="jit_compile=False"):
                tf.function(kps.push_pull, jit_compile=True)(mean)
        return set(mean.numpy())

    assert pool.run(run, transport="tcp") == [{0.5}] * 2
    assert "came out wrong" in pool.logs[0]


def test_workers_share_a_gpu_only_if_no_other_is_idle(pool):
    def exchange(*visible):
        # Each worker's ordinal is its rank, so this says which GPU that is.
        with gpu.simulated(), mock.patch.object(gpus, "uuids", lambda: visible[kps.rank()]):
            return float(kps.push_pull(tf.constant(float(kps.rank()))))

    assert pool.run(lambda: exchange("abc", "abc")) == [0.5] * 2
    assert pool.run(lambda: exchange("a", "aa")) == [0.5] * 2
    pool.fail(
        lambda: exchange("ab", "ba"), kps.ConfigError, "Ranks 0 and 1 share GPU 0, while GPU 1"
    )


def test_a_restarted_worker_gets_a_new_communicator(site, tmp_path):
    gpu.double(), gpu.on_cpu()
    options = {"epochs": 1000, "until": str(tmp_path / "end")}
    job = Job(
        site,
        3,
        2,
        script=["gpu_elastic"],
        options=options,
        own={"worker 1": {"step": {"3": signal.SIGKILL}}},
    )
    job["worker 1"].wait()
    job.start("worker 1")
    job.wait_for("worker 1", "epoch", size=3)
    (tmp_path / "end").touch()
    job.ends_alike()
    calls = json.loads(job["worker 1"].output.rpartition("@")[2])[1]["calls"]
    assert calls > 3  # Those of NCCL's own check.


def test_compression_keeps_residuals_for_each_piece(rig):
    pool, on_gpu = rig

    def run():
        values = tf.constant(np.random.default_rng(0).normal(size=1_100_000), tf.float32)
        with on_gpu():
            results = [
                kps.push_pull(values, compression=kps.compression.TopK(0.2)) for _ in range(30)
            ]
        return np.count_nonzero(results[0]), np.abs(np.mean(results, 0) - values).max()

    for kept, error in pool.run(run, 3, settings=[{}, {}, {"transport": "tcp"}]):
        assert abs(kept - 220_000) < 100 and error < 0.2


def test_asynchronous_updates_go_through_the_host(rig):
    pool, on_gpu = rig

    def train():
        with on_gpu():
            model = mlp(kps.rank())
            model.compile(kps.DistributedOptimizer("sgd", mode="async"), "mse", jit_compile=True)
            Together().fit(model, *data(32))
        assert not model.jit_compile
        return state(model)

    assert_same_bits(pool.run(train))


def test_sixteen_bit_mean_of_three_goes_round_nccl(pool):
    def exchange():
        with gpu.simulated():
            kps.push_pull(tf.ones(1000))
            before = gpu.double().double_collectives()
            mean = kps.push_pull(tf.fill([1000], tf.constant(kps.rank() + 1, "bfloat16")))
            return before > 0, gpu.double().double_collectives() - before, set(mean.numpy())

    assert pool.run(exchange, 3) == [(True, 0, {2})] * 3
