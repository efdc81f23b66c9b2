"""The engine's codecs against NumPy, on seeded random input."""

import ml_dtypes
import numpy as np
import pytest

from kps import compression
from kps.engine import library
from kps.engine.codecs import codec_of

BLOCK, GROUP = 8192, 512
SEEDS = range(25)


def round_trip(compressor, values, residual=None, seed=0):
    decoded = np.full_like(values, np.nan)
    kept = None if residual is None else residual.ctypes.data
    size = library.load().kps_round_trip(
        *codec_of(compressor)[:2], values.ctypes.data, kept, values.size, seed, decoded.ctypes.data
    )
    return decoded, size


def draw(seed):
    """Lengths around every boundary; and zeros, ties, heavy tails and tiny values."""
    random = np.random.default_rng(seed)
    length = max(
        1, random.choice([0, GROUP, BLOCK, 3 * BLOCK, 33 * BLOCK]) + random.choice([-1, 0, 1, 777])
    )
    values = random.normal(size=length) * 10.0 ** random.choice([-41, -6, 0, 2])
    match seed % 5:
        case 1:
            values *= random.random(length) < 0.003
        case 2:
            values = np.round(random.normal(size=length))
        case 3:
            values *= np.exp(random.normal(size=length))
    return values.astype("float32"), random


def parts(size, *arrays):
    return zip(*(np.split(array, range(size, len(array), size)) for array in arrays), strict=True)


def kept_of(length, ratio):
    return max(1, int(length * ratio + 0.5))


@pytest.mark.parametrize(
    ("compressor", "dtype"),
    [(compression.FP16(), np.float16), (compression.BF16(), ml_dtypes.bfloat16)],
)
def test_halves_are_numpys(compressor, dtype):
    for values, _ in map(draw, SEEDS):
        decoded, size = round_trip(compressor, values)
        np.testing.assert_array_equal(decoded, values.astype(dtype).astype("float32"))
        assert size - 2 * len(values) in (0, 2)


def test_one_bit_is_the_scaled_sign():
    for values, _ in map(draw, SEEDS):
        decoded, size = round_trip(compression.OneBit(), values)
        expected = [
            np.copysign(1.5 * np.abs(x).mean(dtype="float64"), x) for (x,) in parts(GROUP, values)
        ]
        np.testing.assert_allclose(decoded, np.concatenate(expected), rtol=1e-5, atol=3e-45)
        assert size == 68 * len(expected)


def test_top_k_keeps_each_blocks_largest():
    for values, random in map(draw, range(60)):
        ratio = random.choice([1e-6, 0.001, 0.01, 0.1, 0.5, 1])
        for given, decoded in parts(BLOCK, values, round_trip(compression.TopK(ratio), values)[0]):
            largest = np.sort(np.abs(given))[-kept_of(len(given), ratio) :]
            advance = np.float32(0.7) * largest[0]
            expected = np.pad(largest + advance, (len(given) - len(largest), 0))
            np.testing.assert_array_equal(np.sort(np.abs(decoded)), expected)
            assert ((decoded == given + np.copysign(advance, given)) | (decoded == 0)).all()


def test_random_k_keeps_so_many_without_bias():
    for values, random in map(draw, SEEDS):
        ratio, values = random.choice([1e-6, 0.01, 0.3, 1]), np.abs(values) + 1
        decoded, size = round_trip(compression.RandomK(ratio), values)
        assert size == 4 * np.count_nonzero(decoded)
        for given, got in parts(BLOCK, values, decoded):
            weights = (got / given)[got != 0]
            assert len(weights) == kept_of(len(given), ratio) and np.ptp(weights) < 1.01
            np.testing.assert_allclose(weights.sum(), len(given), rtol=1e-5)
    ones = np.ones(2 * BLOCK, "float32")
    mean = np.mean([round_trip(compression.RandomK(0.3), ones, seed=s)[0] for s in range(2000)], 0)
    assert np.abs(mean - 1).max() < 0.2 and (mean[:BLOCK] != mean[BLOCK:]).any()


@pytest.mark.parametrize(("levels", "bits"), [(1, 2), (2, 4), (7, 4), (8, 8), (127, 8)])
def test_dithering_takes_a_neighbouring_level_without_bias(levels, bits):
    compressor = compression.Dithering(levels)
    for values, _ in map(draw, SEEDS):
        decoded, size = round_trip(compressor, values)
        assert size == -(-len(values) // GROUP) * (4 + GROUP * bits // 8)
        for given, got in parts(GROUP, values, decoded):
            step = float(np.abs(given).max()) / levels
            assert np.abs(got - given).max() <= 1.001 * step + 1e-42 and not got[given == 0].any()
            if step > 1e-30:
                np.testing.assert_allclose(got / step, np.round(got / step), atol=1e-3)
    values = np.linspace(-1, 1, GROUP, dtype="float32")
    mean = np.mean([round_trip(compressor, values, seed=s)[0] for s in range(2000)], 0)
    assert np.abs(mean - values).max() < 0.05 / levels


@pytest.mark.parametrize("compressor", [compression.OneBit(), compression.TopK(0.02)])
def test_the_residual_is_exactly_what_was_left_out(compressor):
    for seed in SEEDS:
        values, random = draw(seed)
        residual = random.permutation(values)
        whole = values + residual
        decoded, _ = round_trip(compressor, values, residual, seed)
        np.testing.assert_array_equal(decoded, round_trip(compressor, whole, seed=seed)[0])
        np.testing.assert_array_equal(residual, whole - decoded)


@pytest.mark.parametrize(
    ("kind", "value", "error"),
    [
        *((compression.TopK, value, ValueError) for value in (0, -0.1, 1.5, 100, float("nan"))),
        *((compression.RandomK, value, TypeError) for value in ("0.01", "1%", None, True)),
        (compression.Dithering, 2.5, TypeError),
        (compression.Dithering, 256, ValueError),
    ],
)
def test_bad_settings_are_named(kind, value, error):
    with pytest.raises(error, match=f"{kind.__name__}'s .* must be .*, but is {value!r}"):
        kind(value)


@pytest.mark.parametrize("given", ["fp16", compression.FP16, True])
def test_what_is_no_compressor_is_refused(given):
    with pytest.raises(TypeError, match=r"such as kps\.compression\.FP16\(\)"):
        codec_of(given)
