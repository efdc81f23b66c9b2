"""Who owns which values."""

import itertools
import random

import pytest

from kps.owners.division import Division, Item, seconds_of

GPT = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), (768,)] * 12


def shares(items, hosts, has_seconds=False):
    total = sum(item.cost for item in items)
    views = [Division(items, hosts, rank, has_seconds) for rank in range(len(hosts))]
    return [
        sum(item.cost * view.count(i) / item.size for i, item in enumerate(items)) / total
        for view in views
    ]


def adam(shapes, may_cut=True):
    return [Item(shape, 8 * Item(shape, 0, True).size, may_cut) for shape in shapes]


@pytest.mark.parametrize("workers", [2, 3, 4, 8, 13, 64])
def test_no_worker_has_much_more_than_its_share(workers):
    with_embedding, hosts = adam([(50257, 768), *GPT]), list(range(workers))
    assert max(shares(with_embedding, hosts)) < 1.03 / workers
    assert max(shares(with_embedding, hosts, has_seconds=True)) < 2.06 / workers
    if workers < 64:  # No tensor is then larger than a share.
        assert max(shares(adam(GPT, may_cut=False), hosts)) < 1.15 / workers


def test_between_hosts_each_layer_uses_all_links():
    items = adam(GPT)
    loads = [sum(map(Division(items, range(4), rank).count, range(7, 14))) for rank in range(4)]
    assert max(loads) < 1.2 * sum(loads) / 4


def test_every_value_has_one_first_owner_and_whole_tensors_stay_whole():
    for seed in range(300):
        pick = random.Random(seed)
        sizes = [pick.choice([0, 1, 3, 50, 1000]) for _ in range(pick.randint(1, 9))]
        items = [Item((n,), 4 * n, pick.random() < 0.7, pick.randrange(2)) for n in sizes]
        division = Division(items, [0] * pick.randint(1, 6), 0)
        for item, spans in zip(items, division.spans, strict=True):
            ends = [0, *(span.stop for span in spans)]
            assert [span.start for span in spans] == ends[:-1] and ends[-1] == item.size
            assert item.may_cut or len(spans) <= 1


def test_frozen_tensors_do_not_count_in_the_division_of_the_others():
    trained = [Item((100,), 800, True, 1)] * 8
    division = Division([Item((10**6,), 8 * 10**6, False), *trained], [0, 1], 0)
    assert sum(map(division.count, range(1, 9))) == 400


def test_a_second_owner_is_on_another_host_if_there_is_one():
    for hosts in (h for n in range(2, 7) for h in itertools.product(range(3), repeat=n)):
        seconds = seconds_of(hosts)
        assert all(rank != second for rank, second in enumerate(seconds))
        if len(set(hosts)) > 1:
            assert all(hosts[rank] != hosts[second] for rank, second in enumerate(seconds))
        if 2 * max(map(hosts.count, hosts)) <= len(hosts):
            assert sorted(seconds) == list(range(len(hosts)))
