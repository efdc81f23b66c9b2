"""The rules of `fit` and the strategies, on NumPy replicas in processes that have no framework."""

import collections
import os
import sys
import threading
from unittest import mock

import numpy as np
import pytest
from harness.elastic import await_checkpoints
from harness.numpy_fit import Model, Variable, batches, one_process
from harness.tasks import PATIENCE

import kps
from kps.collectives.gradients import Options, Packing
from kps.engine.codecs import codec_of
from kps.training.strategies.overlapped import InFlight

EVEN = [batches(rank, [4] * 5) for rank in range(3)]
UNEVEN = [batches(0, [4, 4, 1]), batches(1, [2, 7, 3, 3, 5]), []]


@pytest.fixture
def run(plain_pool):
    def on_workers(function, n=3, **options):
        def without_a_framework():
            result = function()
            assert not {"tensorflow", "keras"} & sys.modules.keys()
            return result

        return plain_pool.run(without_a_framework, n, **options)

    return on_workers


def assert_all_are(results, expected):
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("parts", [EVEN, UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize("where", [{}, {"transport": "tcp", "servers": 1}], ids=["host", "tcp"])
def test_result_is_that_of_one_process(run, plain_pool, parts, where):
    results = run(lambda: Model(start=kps.rank()).fit(parts[kps.rank()], 2), **where)
    assert_all_are(results, one_process(parts, 2))
    assert "drifted" not in plain_pool.logs[0] and "same data" not in plain_pool.logs[0]


def test_all_start_from_the_root(run):
    results = run(lambda: Model(start=kps.rank() - 2).fit(EVEN[kps.rank()], root=2))
    assert_all_are(results, one_process(EVEN))


@pytest.mark.parametrize("stopper", [0, 2])
def test_one_worker_stops_all_after_the_same_update(run, stopper):
    def train():
        def stop(_, epoch, number):
            model.stop |= (kps.rank(), epoch, number) == (stopper, 1, 1)

        return (model := Model()).fit(EVEN[kps.rank()], 3, on_batch=stop)

    assert_all_are(run(train), one_process(EVEN, 3, updates=7))


def test_one_worker_stops_all_between_epochs(run):
    def train():
        def stop(_):
            model.stop = kps.rank() == 1

        return (model := Model()).fit(EVEN[kps.rank()], 3, on_epoch=stop)

    assert_all_are(run(train), one_process(EVEN))


def test_rate_that_one_worker_changes_is_spread(run):
    def train():
        def lower(_):
            if kps.rank() == 2:
                model.rate.assign(0.01)

        return (model := Model()).fit(EVEN[kps.rank()], 2, on_epoch=lower)

    assert_all_are(run(train), one_process(EVEN, 2, rates=[0.05, 0.01]))


def test_drift_is_repaired_if_rounding_explains_it_and_is_else_an_error(run, plain_pool):
    def train(drift):
        def disturb(_, epoch, number):
            if kps.rank() == 1 and number == 4:
                model.kernel.assign(model.kernel.value + drift)

        return (model := Model()).fit(EVEN[kps.rank()], on_batch=disturb)

    plain_pool.fail(lambda: train(0.01), kps.MismatchError, "kernel differs", "and rank 1", n=3)
    assert_all_are(run(lambda: train(1e-4)), one_process(EVEN))
    assert (
        "rank 1 drifted from those of rank 0 in this epoch (first in kernel)" in plain_pool.logs[0]
    )


def test_statistics_count_by_batches_and_seeds_differ(run):
    def train():
        (model := Model()).fit(UNEVEN[kps.rank()])
        return model.statistic.numpy(), int(model.seed.value[0])

    statistics, seeds = zip(*run(train), strict=True)
    assert_all_are(statistics, (3 * UNEVEN[0][-1][0].mean() + 5 * UNEVEN[1][-1][0].mean()) / 8)
    assert len(set(seeds)) == 3 and seeds[0] == 7


def test_same_data_everywhere_is_named(run, plain_pool):
    run(lambda: Model().fit(EVEN[0]))
    assert "All 3 workers read the same data" in plain_pool.logs[0]


def test_other_model_is_refused(plain_pool):
    def train():
        Model(features=3 + kps.rank()).fit([])

    plain_pool.fail(train, kps.MismatchError, "kernel is float32 (3,) on rank 0", "(4,) on rank 1")


def test_checkpoint_resumes_in_mid_epoch(run, tmp_path):
    def crash(protocol, epoch, number):
        if (epoch, number) == (1, 1):
            protocol.save()
            raise InterruptedError

    def train():
        with pytest.raises(InterruptedError):
            Model().fit(EVEN[kps.rank()], 2, backup=tmp_path, on_batch=crash)
        kps.barrier()
        model = Model(start=9)
        return model.fit(EVEN[kps.rank()], 2, backup=tmp_path), model.seen

    weights, seen = zip(*run(train), strict=True)
    assert_all_are(weights, one_process(EVEN, 2))
    assert seen[0] == [(1, 2), (1, 3), (1, 4)] and not list(tmp_path.iterdir())


def test_training_goes_on_while_the_disk_hangs_and_the_newest_state_is_saved(run, tmp_path):
    def train():
        gate, sync = threading.Event(), os.fsync

        def save(protocol, epoch, number):
            os.fsync = lambda fd: gate.wait(PATIENCE) and sync(fd)
            if number == 4:
                assert not list(tmp_path.glob("*/*.json"))
                raise InterruptedError
            protocol.save()

        with mock.patch("os.fsync", sync):
            with pytest.raises(InterruptedError):
                Model().fit(EVEN[kps.rank()], 2, backup=tmp_path, on_batch=save)
            kps.barrier()
            threading.Timer(0.2, gate.set).start()
            model = Model(start=9)
            return model.fit(EVEN[kps.rank()], 2, backup=tmp_path), model.seen[0]

    weights, firsts = zip(*run(train), strict=True)
    assert_all_are(weights, one_process(EVEN, 2))
    assert set(firsts) == {(0, 4)}


@pytest.mark.parametrize("suffix", [".json", ".h5"])
def test_checkpoint_that_cannot_be_read_is_named_and_kept(run, plain_pool, tmp_path, suffix):
    def crash(protocol, epoch, number):
        protocol.save()
        await_checkpoints()
        if number:
            raise InterruptedError

    def train():
        with pytest.raises(InterruptedError):
            Model().fit(EVEN[kps.rank()], backup=tmp_path, on_batch=crash)
        kps.barrier()

    run(train)
    newest = max(tmp_path.glob(f"*/*{suffix}"))
    newest.unlink()
    newest.mkdir()  # Not even root can read that as a file.
    plain_pool.fail(
        lambda: Model().fit(EVEN[kps.rank()], backup=tmp_path),
        kps.ConfigError,
        f"cannot read {tmp_path}/checkpoint-",
        newest.name,
    )
    assert len(list(tmp_path.glob("*/*"))) == 4


def test_overlapped_update_is_left_to_the_next_step(run):
    def train():
        def finish():
            while pending:
                (update := pending.pop()).apply(update.handles)

        model, pending, late = Model(overlap="forward"), [], []
        model.strategy.defer = lambda update: pending.append(InFlight(model.strategy, update))
        model.strategy.finisher = finish
        weights = model.fit(UNEVEN[kps.rank()], 2, on_batch=lambda *_: late.append(len(pending)))
        assert late == [1] * 2 * len(UNEVEN[kps.rank()])
        return weights

    assert_all_are(run(train), one_process(UNEVEN, 2))


def test_compressed_gradients_are_close_and_half_the_bytes(run):
    wide = [batches(rank, [4] * 3, 40_000) for rank in range(2)]

    def train(compression):
        model = Model(features=40_000, options=Options(codec=codec_of(compression)))
        model.rate.assign(1e-5)
        return model.fit(wide[kps.rank()]), kps.stats()["bytes_sent"]

    (_, plain), _ = run(lambda: train(None), 2, transport="tcp")
    (weights, sent), (others, _) = run(lambda: train(kps.compression.BF16()), 2, transport="tcp")
    expected = one_process(wide, rates=[1e-5])
    assert (weights == others).all() and sent < 0.6 * plain
    assert np.linalg.norm(weights - expected) < 0.01 * np.linalg.norm(expected)


def test_asynchronous_workers_learn_and_end_alike(run):
    data = [[(x, y - 1) for x, y in batches(rank, [8] * 60)] for rank in range(3)]
    results = run(lambda: Model(mode="async", max_staleness=2).fit(data[kps.rank()], 2))
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], [3**-0.5] * 3, atol=0.01)


def test_collectives_on_arrays_need_no_framework(run):
    Pair = collections.namedtuple("Pair", "first second")

    def exchange():
        rank = kps.rank()
        items = [("b", Pair(np.float64(rank), [np.ones(2, "int32")])), ("a", np.full(3, rank))]
        nest = collections.OrderedDict(items[:: (-1) ** rank])
        total = kps.push_pull(nest, op="sum")
        assert (type(total), list(total), type(total["b"])) == (type(nest), list(nest), Pair)
        sent, gathered = kps.broadcast([rank == 1], 1), kps.allgather(np.arange(rank))
        return [total["a"], total["b"].first, *total["b"].second, *sent, gathered]

    for result in run(exchange):
        assert [each.tolist() for each in result] == [[3] * 3, 3, [3, 3], True, [0, 0, 1]]


def test_cancelled_step_makes_no_update(run):
    def train():
        def note(_, epoch, number):
            model.stop |= kps.rank() == 0
            updates.append(model.updates())

        model, updates = Model(), []
        model.fit(EVEN[kps.rank()], on_batch=note)
        return updates

    assert run(train, 2) == [[1], [1, 1]]


def test_first_layers_are_the_most_urgent():
    layers = [Variable(f"layer {i}", np.zeros(1 << 18)) for i in range(3)]
    requests = Packing(Model.backend, layers, layers, Options(), None).requests
    by_urgency = sorted(requests, key=lambda request: request.priority)
    assert [each.labels[0][-1] for each in requests + by_urgency] == list("210012")


def test_newest_checkpoint_resumes_at_the_same_part_of_a_longer_epoch(run, tmp_path):
    def crash(protocol, epoch, number):
        protocol.save()
        if number == 2:
            raise InterruptedError

    def train():
        with pytest.raises(InterruptedError):
            Model().fit(EVEN[kps.rank()], backup=tmp_path, on_batch=crash)
        kps.barrier()
        (model := Model()).fit(EVEN[kps.rank()] * 2, backup=tmp_path)
        return model.seen[0], model.updates()

    assert run(train, 2) == [((0, 6), 3 + 4)] * 2
