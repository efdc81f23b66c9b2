"""`alltoall` and `reducescatter` on arrays, against NumPy."""

import numpy as np
import pytest

import kps

LAYOUTS = {
    "one host": ([False] * 3, 0),
    "a host each": ([True] * 4, 0),
    "ps tasks": ([True] * 3, 3),
    "mixed": ([False, True, False, False, True], 1),
}


def run_on(pool, layout, function):
    apart, servers = LAYOUTS[layout]
    settings = [{"transport": "tcp" if own else "auto"} for own in apart]
    return pool.run(function, len(apart), servers=servers, settings=settings, transport="tcp")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_alltoall_of_random_parts(plain_pool, layout):
    def run():
        random, rank, size = np.random.default_rng(0), kps.rank(), kps.size()
        for _ in range(40):
            tail = tuple(random.integers(0, 9, random.integers(3)))
            splits = random.integers(random.choice([2, 30, 20_000]), size=(size, size))
            dtype = random.choice(["bool", "uint8", "float16", "int64", "complex64"])
            whole = [random.integers(-2, 99, (n, *tail)).astype(dtype) for n in splits.sum(axis=1)]
            if random.random() < 0.3:  # Zeros are left out on the wire.
                for each in whole:
                    each[len(each) // 9 :] = 0
            parts = [np.split(w, np.cumsum(s))[rank] for w, s in zip(whole, splits, strict=True)]
            result = kps.alltoall(whole[rank], splits[rank])
            np.testing.assert_array_equal(result, np.concatenate(parts), strict=True)
            assert list(kps.alltoall(splits[rank])) == list(map(len, parts))

    run_on(plain_pool, layout, run)


def test_a_large_result_is_left_alone_while_a_view_of_it_lives(plain_pool):
    def run():
        views = []
        for turn, mebibytes in enumerate([32, 32, 34, 32, 32, 70, 32, 32]):
            result = kps.alltoall(np.full(mebibytes << 20, 2 * turn + kps.rank(), "uint8"))
            assert result.shape == (mebibytes << 20,)
            assert np.all(result.reshape(2, -1) == [[2 * turn], [2 * turn + 1]])
            views += [result[:9]] if turn % 3 == 0 else []
            del result
        assert [set(view) for view in views] == [{0}, {6}, {12}]

    plain_pool.run(run, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reducescatter_of_random_shapes(plain_pool, layout):
    def run():
        random, rank, size = np.random.default_rng(0), kps.rank(), kps.size()
        for _ in range(40):
            shape = random.integers(random.choice([4, 40, 30_000])), *random.integers(0, 9, 2)
            op = random.choice(["mean", "sum", "min", "max"])
            dtype = random.choice(["float16", "float32", *["int64"] * (op != "mean")])
            each = random.integers(9, size=(size, *shape[: random.integers(1, 4)])) * 3 * size
            result = kps.reducescatter(each[rank].astype(dtype), op=op)
            right = np.array_split(getattr(np, op)(each, axis=0), size)[rank]
            np.testing.assert_array_equal(result, right.astype(dtype), strict=True)

    run_on(plain_pool, layout, run)


@pytest.mark.parametrize("function", ["alltoall", "reducescatter"])
def test_only_what_is_needed_crosses_the_network(plain_pool, function):
    def run():
        array = np.ones(1 << 22, "float32")
        getattr(kps, function)(array)
        kps.barrier()
        return kps.stats()["bytes_sent"] / array.nbytes

    for sent in run_on(plain_pool, "a host each", run):
        assert sent == pytest.approx(3 / 4, abs=0.01)


def test_alone_they_return_their_input(plain_pool):
    def run():
        return [list(f([1.0, 2.0])) for f in (kps.alltoall, kps.reducescatter)]

    assert plain_pool.run(run, 1) == [[[1, 2], [1, 2]]]


def test_bad_arguments_leave_the_job_running(plain_pool):
    def run():
        for call, kind, words in [
            (lambda: kps.alltoall(np.ones(3)), ValueError, "3 rows equally among 2"),
            (lambda: kps.alltoall(np.ones(3), [1, 1]), ValueError, "add up to the tensor's 3"),
            (lambda: kps.alltoall(np.ones(3), [4, -1]), ValueError, "of 0 or more"),
            (lambda: kps.alltoall(np.ones(3), [3]), ValueError, "one for each worker"),
            (lambda: kps.alltoall(np.ones(3), [1.5, 1.5]), TypeError, "whole numbers"),
            (lambda: kps.alltoall(1.0), ValueError, "scalar"),
            (lambda: kps.reducescatter([1, 2]), TypeError, "no mean"),
            (lambda: kps.reducescatter([1.0], op="product"), ValueError, "op must be"),
        ]:
            with pytest.raises(kind, match=words):
                call()
        return list(kps.alltoall([kps.rank()] * 2))

    assert plain_pool.run(run) == [[0, 1]] * 2


@pytest.mark.parametrize("function", ["alltoall", "reducescatter"])
def test_disagreement_and_lost_workers_are_refused(plain_pool, function):
    def call():
        getattr(kps, function)(np.ones((2, 3 + kps.rank())))

    plain_pool.fail(call, kps.MismatchError, function, "3)", "4)")
    plain_pool.fail(call, kps.ConfigError, function, "KPS_MIN_WORKERS", min_workers=2)
