"""Compression between hosts."""

import keras
import ml_dtypes
import numpy as np
import pytest
from harness.models import Together, assert_close, assert_same_bits, data, mlp, state

import kps
from kps.compression import BF16, FP16, Dithering, OneBit, RandomK, TopK
from kps.frontends.optional import tf

# Two workers share a host, so that the host reduce takes part.
MIXED = {"n": 3, "settings": [{}, {}, {"transport": "tcp"}]}


def values(rank, length=100_003):
    return np.random.default_rng(rank).normal(size=length).astype("float32")


def wide(seed=0):
    keras.utils.set_random_seed(seed)
    return mlp(seed, keras.layers.Dense(128, "tanh"), width=128)


def sent():
    kps.barrier()
    return kps.stats()["bytes_sent"]


@pytest.mark.parametrize(
    ("compressor", "saving", "error"),
    [
        (FP16(), 1.9, 1e-3),
        (BF16(), 1.9, 1e-2),
        (OneBit(), 25, 0.1),
        (TopK(0.05), 12, 0.1),
        (RandomK(0.25), 3.8, 0.13),  # Its noise over 200 runs is (3 / 200) ** 0.5.
        (Dithering(7), 7, 0.1),
    ],
)
def test_fewer_bytes_the_same_bits_and_in_the_long_run_the_right_sum(
    pool, compressor, saving, error
):
    def run():
        own = [
            values(kps.rank()),
            values(kps.rank(), 70_000).reshape(7, -1),
            np.float32(kps.rank() / 3),
        ]
        start = sent()
        plain = kps.push_pull(own, op="sum")
        middle = sent()
        results = [kps.push_pull(own, op="sum", compression=compressor) for _ in range(200)]
        assert all(result[2] == plain[2] for result in results)
        for i in (0, 1):
            mean = np.mean([result[i] for result in results], 0)
            assert np.linalg.norm(mean - plain[i]) < error * np.linalg.norm(plain[i])
        return results[-1], (middle - start) * 200 / (sent() - middle)

    results, savings = zip(*pool.run(run, servers=1, **MIXED), strict=True)
    assert_same_bits(results)
    assert savings[2] > saving


@pytest.mark.parametrize(
    ("compressor", "dtype"), [(FP16(), "float16"), (BF16(), ml_dtypes.bfloat16)]
)
def test_halves_are_summed_in_float32(pool, compressor, dtype):
    def rounded(array):
        return array.astype(dtype).astype("float32")

    results = pool.run(
        lambda: kps.push_pull(values(kps.rank()), compression=compressor), 4, transport="tcp"
    )
    np.testing.assert_array_equal(
        results[0], rounded(sum(rounded(values(r)) for r in range(4)) / 4)
    )


@pytest.mark.parametrize(
    ("compressor", "bad"), [(OneBit(), np.inf), (TopK(0.01), np.nan), (FP16(), 1e6)]
)
def test_what_a_codec_cannot_carry_arrives_and_leaves_no_trace(pool, compressor, bad):
    def run():
        own, spoilt = values(kps.rank()), values(kps.rank())
        spoilt[5] = bad if kps.rank() == 1 else 0
        for name in ("disturbed", "calm"):
            kps.push_pull(own, compression=compressor, name=name)
        arrived = kps.push_pull(spoilt, op="sum", compression=compressor, name="disturbed")[5]
        return arrived, [
            kps.push_pull(own, compression=compressor, name=n) for n in ("disturbed", "calm")
        ]

    for arrived, afterwards in pool.run(run, **MIXED):
        np.testing.assert_equal(arrived, bad)
        np.testing.assert_array_equal(*afterwards)


def test_one_host_compresses_nothing(pool):
    results = pool.run(lambda: kps.push_pull(values(kps.rank()), op="sum", compression=OneBit()))
    np.testing.assert_array_equal(results[0], values(0) + values(1))


@pytest.mark.parametrize(
    ("compressor", "jit"), [(OneBit(), False), (TopK(0.05), True)], ids=["plain", "xla"]
)
def test_fit_on_uneven_data(pool, compressor, jit):
    def train():
        model, counts = wide(kps.rank()), []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: counts.append(kps.stats()["bytes_sent"])
        )
        model.compile(
            kps.DistributedOptimizer(keras.optimizers.Adam(0.01), compression=compressor),
            "mse",
            jit_compile=jit,
        )
        rows = data([64, 320, 256][kps.rank()], seed=kps.rank())
        history = model.fit(*rows, 16, epochs=10, callbacks=Together().callbacks(note), verbose=0)
        return state(model), history.history["loss"], np.median(np.diff(counts))

    states, losses, counts = zip(*pool.run(train, **MIXED), strict=True)
    assert_same_bits(states)
    assert losses[0][-1] < losses[0][0] / 4
    assert counts[2] < 4 * 128 * 128 / 3


@pytest.mark.core
def test_residuals_do_not_depend_on_the_loss_scale_and_an_overflow_skips_the_step(pool):
    def train():
        results = []
        for growth in (1, 1000):
            model, (x, y) = wide(), data(24, seed=kps.rank())
            y[9] = np.inf if kps.rank() == 1 else 0
            scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 4.0, growth)
            model.compile(kps.DistributedOptimizer(scaler, compression=OneBit()), "mse")
            model.fit(x, y, 4, shuffle=False, callbacks=Together().callbacks(), verbose=0)
            assert int(scaler.inner_optimizer.iterations) == 5
            results.append(model.get_weights())
        return results

    first, second = pool.run(train, transport="tcp")
    assert_same_bits(first + second)
    assert all(np.isfinite(weight).all() for weight in first[0])


def test_each_variable_keeps_its_residuals_across_tapes_and_numberings(pool):
    def run():
        def gradient(variable, factor):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(variable * values(0, 20_000) * factor)
            return kps.DistributedGradientTape(tape, compression=TopK(0.1)).gradient(loss, variable)

        one, other = (tf.Variable(tf.zeros(20_000)) for _ in range(2))
        if kps.rank():  # Only this worker traces one more stream, and earlier.
            tf.function(lambda: gradient(other, 1)).get_concrete_function()
        return np.mean([[gradient(one, 1), gradient(other, -1)] for _ in range(100)], 0)

    assert_close(pool.run(run, transport="tcp")[0], [values(0, 20_000), -values(0, 20_000)], 0.2)


@pytest.mark.parametrize(
    ("theirs", "mention"), [(None, ": None"), (TopK(0.02), "TopK(0.02)"), (OneBit(), "OneBit()")]
)
def test_workers_that_disagree(pool, theirs, mention):
    def train():
        model = wide()
        model.compile(
            kps.DistributedOptimizer("sgd", compression=theirs if kps.rank() else TopK(0.01)), "mse"
        )
        Together().fit(model, *data(8))

    pool.fail(train, kps.MismatchError, "the compression", "TopK(0.01)", mention, transport="tcp")


def test_min_and_max_are_not_compressed():
    with pytest.raises(ValueError, match="op is 'max'"):
        kps.push_pull(1.0, op="max", compression=FP16())
