"""The dealer's pure parts, with no process."""

import itertools

import numpy as np
import pytest

from kps.dealing import sketches
from kps.dealing.speeds import Speeds, cut
from kps.dealing.walk import ENDLESS, Batch, Source, Walk


@pytest.mark.parametrize("weights", [[1], [1, 1, 1], [1, 0.5, 1, 1], [1, 1e-6], [3, 2, 9, 1, 1]])
def test_a_cut_deals_every_row_once_and_ends_soonest(weights):
    for rows in range(1, 14):
        counts, present = cut(rows, weights), min(rows, len(weights))
        assert sum(counts) == rows and all(counts[:present]) and not any(counts[present:])
        others = itertools.product(range(1, rows - present + 2), repeat=present)
        best = min(max(np.divide(x, weights[:present])) for x in others if sum(x) == rows)
        assert max(np.divide(counts, weights)) == pytest.approx(best)


def cuts_over_time(speeds_at, steps=600, noise=0.08, fixed=0.0):
    dealer, random, found = Speeds(), np.random.default_rng(0), []
    dealer.follow(1, 4)
    for step in range(steps):
        found.append(tuple(dealer.cut(128)))
        seconds = (np.array(found[-1]) + fixed) / speeds_at(step) / 1000
        dealer.observe(seconds * random.lognormal(0, noise, 4), 128, 1)
    return found


def test_equal_workers_keep_equal_shares():
    assert set(cuts_over_time(lambda _: np.ones(4), 20_000)) == {(32,) * 4}


def test_a_slow_worker_gets_fewer_rows_and_then_gets_them_back():
    slow = np.array([1, 1, 0.5, 1])
    found = cuts_over_time(lambda step: slow if step < 300 else np.ones(4))
    assert max(found[100] / slow) < 1.1 * 128 / slow.sum()
    assert found[-1] == (32,) * 4 and len(set(found)) <= 5


class Numbers(Source):
    """Its order moves on with each pass that is begun, as that of tf.data does."""

    def __init__(self, count, kind):
        self.count, self.passes, self.read = count, 0, 0
        self.is_indexed = kind == "indexed"
        self.length = None if kind == "unknown" else count

    def open(self, seed, start):
        self.passes += 1
        return map(self.load, [(self.passes, seed, i) for i in range(start, min(self.count, 99))])

    def load(self, what):
        self.read += 1
        return Batch(1, None, what)


@pytest.mark.parametrize("kind", ["indexed", "known", "unknown"])
@pytest.mark.parametrize("steps", [None, 2, 5, 7])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_walk_that_begins_late_has_the_same_batches(kind, steps, restarts):
    def walk(first, done):
        own = Walk(Numbers(5, kind), 9, 0, steps, restarts)
        return [
            [x.evidence for x in own.epoch(e, done if e == first else 0)] for e in range(first, 6)
        ]

    whole = walk(0, 0)
    if not restarts:
        numbers = [number for epoch in whole for *_, number in epoch]
        assert numbers == [i % 5 for i in range(len(numbers))]
    for first in range(6):
        for done in range(len(whole[first]) + 1):
            assert walk(first, done) == [whole[first][done:], *whole[first + 1 :]]
        assert walk(first, None) == [[], *whole[first + 1 :]]


def test_indexed_data_reads_no_batch_that_is_skipped():
    walk = Walk(source := Numbers(ENDLESS, "indexed"), 0, 0, 20, False)
    assert [batch.evidence[2] for batch in walk.epoch(3, 18)] == [78, 79] and source.read == 2


def test_sketches_bear_rounding_but_not_a_swap():
    x = np.random.default_rng(0).normal(size=(50_000, 40)).astype("float32")
    swapped, names = x.copy(), np.array([f"/data/cat/{i}.jpg" for i in range(9)])
    swapped[[7, 40_000]] = x[[40_000, 7]]
    ours = sketches.of([x, x, names, names])
    theirs = sketches.of(
        [
            np.nextafter(x, 9 * np.sign(x[::-1])),
            swapped,
            np.char.replace(names, "data", "mnt"),
            names[::-1],
        ]
    )
    assert sketches.differing(ours, theirs).tolist() == [False, True, False, True]
