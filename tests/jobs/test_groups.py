"""Collectives among some of the workers, against NumPy."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness.tasks import script
from numpy.testing import assert_array_equal

import kps
from kps.runtime import session

LAYOUTS = {
    "one host": ([False] * 4, 0),
    "ps tasks": ([True] * 4, 4),
    "mixed": ([True, False, False, False], 1),
}


def run_on(pool, layout, function, **options):
    apart, servers = LAYOUTS[layout]
    settings = [{"transport": "tcp" if own else "auto"} for own in apart]
    return pool.run(function, 4, servers=servers, settings=settings, transport="tcp", **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_groups_at_once_in_threads(plain_pool, layout):
    def calls(group):
        ranks, place, size = group.ranks, group.rank(), len(group)
        for rows in [1, 12, 12, 12, 30_000, 30_000, 30_000]:
            whole = np.arange(rows * size, dtype="float64") * np.add(ranks, 1)[:, None]
            own = whole[place]
            assert_array_equal(kps.push_pull(own, op="sum", group=group), whole.sum(0))
            assert_array_equal(kps.broadcast(own, ranks[-1], group=group), whole[-1])
            assert_array_equal(kps.allgather(own, group=group), whole.ravel())
            part = whole.reshape(size, size, rows)[:, place]
            assert_array_equal(kps.alltoall(own, group=group), part.ravel())
            uneven = np.array_split(whole[:, 1:].max(0), size)[place]
            assert_array_equal(kps.reducescatter(own[1:], op="max", group=group), uneven)
        assert kps.allgather_object(kps.rank(), group=group) == list(ranks)
        large = kps.broadcast_object(np.full(1 << 18, kps.rank()), ranks[-1], group=group)
        assert set(large) == {ranks[-1]}
        kps.barrier(group=group)

    def run():
        subsets = (each for n in range(1, 5) for each in itertools.combinations(range(4), n))
        own = [group for group in map(kps.group, subsets) if kps.rank() in group]
        with ThreadPoolExecutor(len(own)) as threads:
            return len(list(threads.map(calls, own)))

    assert run_on(plain_pool, layout, run) == [8] * 4


def test_a_group_outlasts_the_other_workers_and_the_stall_timeout(plain_pool):
    def run():
        pair = kps.group([2, 3])
        for _ in range(30 if kps.rank() in pair else 0):
            time.sleep(0.1)
            assert kps.push_pull(np.float32(kps.rank()), group=pair) == 2.5

    run_on(plain_pool, "mixed", run, stall_timeout=1.5)


def test_a_group_within_a_host_does_not_ask_rank_0(plain_pool):
    def run():
        before, pair = session.current().counters(), kps.group([2, 3])
        kps.push_pull(np.ones(1))  # So that all have read their counters.
        if kps.rank() in pair:
            kps.allgather(np.ones(100_000 * kps.rank()), group=pair)
        kps.push_pull(np.ones(1))
        return session.current().counters().negotiated - before.negotiated

    _, first_of_host, *others = run_on(plain_pool, "mixed", run)
    assert (first_of_host, others) == (1, [0, 0])


def test_a_stall_names_the_group_and_the_member(plain_pool):
    def run():
        pair = kps.group([1, 2])
        kps.barrier(group=pair) if kps.rank() == 1 else time.sleep(2)
        kps.barrier()

    mentions = "in group [1,2]", "for worker 2"
    plain_pool.fail(run, kps.DeadlineError, *mentions, n=3, stall_timeout=1)


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda: kps.group([]), ValueError, "one rank or more"),
        (lambda: kps.group([1, 1]), ValueError, "each once"),
        (lambda: kps.group([0, 2]), ValueError, "ranks are 0 to 1"),
        (lambda: kps.group(2), TypeError, "list of ranks"),
        (lambda: kps.barrier(group=[0, 1]), TypeError, "kps.group"),
        (lambda: kps.barrier(group=kps.group([1 - kps.rank()])), ValueError, "is not in group"),
        (
            lambda: kps.broadcast(1, 1 - kps.rank(), group=kps.group([kps.rank()])),
            ValueError,
            "root_rank",
        ),
    ],
)
def test_mistakes(plain_pool, call, kind, cause):
    plain_pool.fail(call, kind, cause)


@pytest.mark.parametrize("settings", [{}, {"KPS_MIN_WORKERS": 2}], ids=["fixed", "elastic"])
def test_a_group_with_a_lost_member_fails_by_name(site, settings):
    job = site.job(site.cluster(worker=4), script("sum_in_a_group", 3), **settings)
    job["worker 2"].fails("worker 3", "group")


def test_a_group_goes_on_without_a_worker_that_is_no_member(site):
    job = site.job(site.cluster(worker=4), script("sum_in_a_group", 0), KPS_MIN_WORKERS=2)
    for name in ("worker 2", "worker 3"):
        assert "ranks (1, 2)" in job[name].succeeds()
