"""PowerSGD's arithmetic on arrays. Each framework's is in its own tests."""

import numpy as np
import pytest
from harness import papers
from harness.numpy_fit import Variable

import kps
from kps.collectives import request
from kps.collectives.gradients import Options
from kps.collectives.request import IN_FULL
from kps.compression import PowerSGD
from kps.engine.codecs import codec_of
from kps.ops.numpy import backend
from kps.training import strategies

SHAPES = [(40, 30), (3, 3, 8, 16), (30,), (4, 5), ()]
MATRICES = [(40, 30), (72, 16), None, None, None]


def gradients(rank, step, shapes=SHAPES):
    random = np.random.default_rng([rank, step])
    return [np.asarray(random.standard_normal(shape), "float32") for shape in shapes]


def averager(rank=2, shapes=SHAPES, bits=32):
    variables = [Variable(f"v{i}", np.zeros(shape)) for i, shape in enumerate(shapes)]
    strategy = strategies.averaging(backend, Options(codec=codec_of(PowerSGD(rank, bits))))
    return lambda own, count=None: strategy.average(own, variables, count)[0]


@pytest.mark.parametrize("counts", [[None] * 3, [5.0, 1.0, 2.0], [IN_FULL] * 3])
def test_any_division_of_a_batch_gives_the_paper_s_result_on_the_whole(plain_pool, counts):
    def train():
        average, count = averager(), counts[kps.rank()]
        count = request.IN_FULL if count == IN_FULL else count  # It is known by identity.
        return [average(gradients(kps.rank(), step), count) for step in range(5)]

    shares = [1 if each == IN_FULL else (each or 8 / 3) / 8 for each in counts]
    results, compress = plain_pool.run(train, 3, transport="tcp"), papers.low_rank(2, MATRICES)
    for step, found in enumerate(zip(*results, strict=True)):
        own = zip(*(gradients(rank, step) for rank in range(3)), strict=True)
        expected = compress([np.tensordot(shares, each, 1) for each in own])
        for ours, *others, theirs in zip(*found, expected, strict=True):
            assert all(other.tobytes() == ours.tobytes() for other in others)
            np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_nothing_is_lost_when_the_counts_change_or_a_gradient_begins_as_zeros(plain_pool):
    def own(rank, step):
        matrix = gradients(rank, step, [(24, 24)])[0] * (1 <= step < 6)
        matrix[:4] = 0  # Where the factors of a matrix of zeros point.
        return matrix, 1.0 + (7 * step + rank) % 5 * 50

    def train():
        average = averager(2, [(24, 24)])
        steps = (own(kps.rank(), step) for step in range(60))
        return sum(average([matrix], count)[0] for matrix, count in steps)

    steps = (zip(own(0, step), own(1, step), strict=True) for step in range(60))
    expected = sum(np.average(matrices, 0, counts) for matrices, counts in steps)
    np.testing.assert_allclose(plain_pool.run(train)[0], expected, atol=1e-3)


@pytest.mark.parametrize(("spoilt", "bits"), [(0, 32), (2, 32), (0, 16)])
def test_an_overflow_on_one_worker_reaches_all_and_leaves_no_trace(plain_pool, spoilt, bits):
    def train():
        disturbed, calm = averager(bits=bits), averager(bits=bits)
        for average in (disturbed, calm):
            average(gradients(kps.rank(), 0))
        (own := gradients(kps.rank(), 1))[spoilt].flat[0] = [0, np.inf][kps.rank()]
        with np.errstate(invalid="ignore"):
            assert not np.isfinite(disturbed(own)[spoilt]).all()
        return [average(gradients(kps.rank(), 2))[0].tobytes() for average in (disturbed, calm)]

    assert all(disturbed == calm for disturbed, calm in plain_pool.run(train))


@pytest.mark.parametrize("bits", [32, 16, 8])
def test_only_the_factors_travel(plain_pool, bits):
    def sent():
        average, before = averager(32, shapes := [(1000, 1000)], bits), kps.stats()["bytes_sent"]
        average(gradients(kps.rank(), 0, shapes))
        return kps.stats()["bytes_sent"] - before

    assert 0.9 < sum(plain_pool.run(sent, transport="tcp")) / 2 / (32 * 2000 * bits / 8) < 1.2


@pytest.mark.parametrize("bits", [16, 8])
def test_rounded_factors_spare_a_small_gradient_beside_a_large_one(plain_pool, bits):
    shapes, sizes = [(150, 130)] * 3, [1e3, 1e-7, 1.0]

    def own(rank, step):
        rows = zip(gradients(rank, step, shapes), sizes, strict=True)
        return [matrix * size * (step < 3) for matrix, size in rows]

    def train():
        average = averager(30, shapes, bits)
        return np.sum([average(own(kps.rank(), step)) for step in range(30)], 0)

    first, second = plain_pool.run(train, transport="tcp")
    assert first.tobytes() == second.tobytes()
    expected = np.sum([own(rank, step) for rank in range(2) for step in range(3)], 0) / 2
    for found, right in zip(first, expected, strict=True):
        assert 1e-4 < np.linalg.norm(found - right) / np.linalg.norm(right) < 0.03


def test_refusals(plain_pool):
    for rank, error in ((0, ValueError), (1.5, TypeError), ("4", TypeError), (True, TypeError)):
        with pytest.raises(error, match="PowerSGD's rank must be a whole number"):
            PowerSGD(rank)
    with pytest.raises(ValueError, match="bits must be 32, 16 or 8, but is 4"):
        PowerSGD(1, bits=4)
    with pytest.raises(ValueError, match="only for DistributedOptimizer"):
        kps.push_pull(np.ones((99, 99), "float32"), compression=PowerSGD(1))
    differing = lambda: averager(1 + kps.rank())(gradients(0, 0))  # noqa: E731
    plain_pool.fail(differing, kps.MismatchError)
