"""`mode="local"` on NumPy replicas."""

import itertools
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from harness import papers
from harness.elastic import await_checkpoints
from harness.numpy_fit import MOMENTUM, RATE, Model, Variable, batches, gradient
from harness.tasks import PATIENCE, until

import kps
from kps.collectives.gradients import Options
from kps.local.fragment import Fragment
from kps.ops.numpy import backend
from kps.runtime.groups import THIS_HOST
from kps.training import advice, strategies

APART = {"transport": "tcp"}
TWO_ON_ONE_HOST = {"n": 3, "settings": [{}, {}, APART]}


def local(every=1000, **options):
    return Model(mode="local", sync_every=every, **options)


def one_round_an_epoch(sites, epochs):
    """Each site is a list of its workers' batches, and keeps its own momentum."""
    velocities = [0] * len(sites)

    def alone(number, weights):
        for step in itertools.zip_longest(*sites[number]):
            joined = map(np.concatenate, zip(*filter(None, step), strict=True))
            velocities[number] = MOMENTUM * velocities[number] + gradient(weights, *joined)
            weights = weights - RATE * velocities[number]
        return [weights]

    shares = [sum(map(len, site)) for site in sites]
    train = lambda weights: [alone(number, weights[0]) for number in range(len(sites))]  # noqa: E731
    return papers.diloco([np.zeros(3, "float32")], epochs, train, shares=shares)[0]


def assert_all_are(results, expected):
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], expected, rtol=1e-5, atol=1e-6)


def test_hosts_count_by_their_steps_and_keep_their_own_momentum(plain_pool):
    parts = [batches(0, [4, 4, 1]), batches(1, [2, 7, 3, 3, 5]), []]
    results = plain_pool.run(lambda: local().fit(parts[kps.rank()], 3), 3, **APART)
    assert_all_are(results, one_round_an_epoch([[part] for part in parts], 3))
    assert "drifted" not in plain_pool.logs[0]


def test_workers_of_one_host_make_each_step_together_and_send_nothing_for_it(plain_pool):
    parts = [batches(0, [4, 1] * 20), batches(1, [2, 7] * 20), batches(2, [3] * 10)]

    def train():
        sent = []
        weights = local().fit(parts[kps.rank()], 2, on_batch=lambda *_: sent.append(kps.stats()))
        assert sent[9]["exchanges"] == sent[0]["exchanges"]
        return weights

    results = plain_pool.run(train, **TWO_ON_ONE_HOST)
    assert_all_are(results, one_round_an_epoch([parts[:2], parts[2:]], 2))


def test_a_worker_whose_data_ends_first_leaves_its_host_to_go_on(plain_pool):
    parts = [batches(0, [4] * 3), batches(1, [4] * 40), batches(2, [4] * 17)]

    def train():
        weights = (model := local(4)).fit(parts[kps.rank()], 3)
        return weights, model.velocity.numpy(), len(model.seen)

    weights, velocities, steps = zip(*plain_pool.run(train, **TWO_ON_ONE_HOST), strict=True)
    assert len({each.tobytes() for each in weights}) == 1 and steps == (9, 120, 51)
    assert velocities[0].tobytes() == velocities[1].tobytes() != velocities[2].tobytes()
    x, y = map(np.concatenate, zip(*itertools.chain(*parts), strict=True))
    assert np.mean((x @ weights[0] - y) ** 2) < np.mean(y**2)


def test_fragments_take_turns_and_steps_made_meanwhile_are_kept(plain_pool):
    every, delay, steps, size = 6, 2, 21, 1 << 18

    def step(weights, rank, number):
        return weights - np.float32(0.1) * (weights - np.float32((1 + rank) * (number % 5)))

    def train():
        variables = [Variable(f"v{i}", np.zeros(size)) for i in range(3)]
        rounds = strategies.choose(backend, Options(), "local", sync_every=every).rounds(variables)
        plain = Fragment.has_arrived

        def after_the_delay(fragment, seconds=0):
            return (seconds or fragment.steps == delay) and plain(fragment, PATIENCE)

        with (
            mock.patch.object(Fragment, "has_arrived", after_the_delay),
            mock.patch("kps.local.pace.time", monotonic=lambda: 0),
        ):
            rounds.start()
            for number in range(1, steps + 1):
                for variable in variables:
                    variable.assign(step(variable.value, kps.rank(), number))
                rounds.after_step()
                rounds.before_step()
            rounds.settle(False, [], 0)
        return np.array([variable.value[0] for variable in reversed(variables)])

    def streamed(first):
        shared, velocity, own, sent = 0.0, 0.0, np.zeros(2), None

        def merge():
            nonlocal shared, velocity, own, sent
            change = shared - sent.mean()
            velocity = 0.7 * velocity + change
            shared -= 0.7 * (change + 0.7 * velocity)
            own, sent = shared + own - sent, None

        for number in range(1, steps + 1):
            own = np.array([step(own[rank], rank, number) for rank in range(2)])
            if sent is not None and (number - first) % every == delay:
                merge()
            elif (number - first) % every == 0:
                sent = own
        if sent is not None:
            merge()
        sent = own
        merge()
        return shared

    assert_all_are(plain_pool.run(train, **APART), [streamed(first) for first in (2, 4, 6)])


def test_nobody_waits_for_a_worker_that_stands_still(plain_pool, tmp_path):
    def on_batch(protocol, epoch, number):
        if kps.rank() == 0 and number == 99:
            (tmp_path / "done").touch()
        if kps.rank() == 1 and number == 0:
            until((tmp_path / "done").exists, "the end of the other worker's steps")

    def train():
        return local(5).fit(batches(kps.rank(), [4] * 100), on_batch=on_batch).tobytes()

    assert len(set(plain_pool.run(train, **APART))) == 1


def test_a_slow_worker_sends_the_steps_that_it_has_when_the_fastest_is_due(plain_pool):
    def train():
        counts, plain, is_slow = [], Fragment.send, kps.rank() == 1

        def send(fragment, news, *more):
            counts.extend([fragment.steps] * bool(news.trains))
            plain(fragment, news, *more)

        with mock.patch.object(Fragment, "send", send):
            data = batches(kps.rank(), [4] * (50 if is_slow else 400))
            local(20).fit(data, on_batch=lambda *_: time.sleep(0.04 if is_slow else 0.004))
        return counts

    fast, slow = plain_pool.run(train, **APART)
    assert len(fast) > 5 and np.median(slow) < 10


def test_one_worker_stops_all(plain_pool):
    def train():
        def on_batch(protocol, epoch, number):
            model.stop |= kps.rank() == 1 and number == 7
            time.sleep(0.001)

        weights = (model := local(5)).fit(batches(kps.rank(), [4] * 20_000), 2, on_batch=on_batch)
        return weights.tobytes(), len(model.seen)

    weights, steps = zip(*plain_pool.run(train, **TWO_ON_ONE_HOST), strict=True)
    assert len(set(weights)) == 1 and steps[1] == 8 and max(steps) < 20_000


class StopError(Exception):
    pass


def test_checkpoint_has_the_shared_model_and_the_outer_state(plain_pool, tmp_path):
    parts, backup = [batches(rank, [4] * 4) for rank in range(3)], tmp_path / "backup"

    def interrupted():
        def on_batch(protocol, epoch, number):
            if (epoch, number) == (1, 1):
                protocol.save()
                await_checkpoints()
            if (epoch, number) == (2, 0):
                raise StopError(model.mode()._fragments[0].shared[0])

        with pytest.raises(StopError) as stopped:
            (model := local()).fit(parts[kps.rank()], 3, backup=backup, on_batch=on_batch)
        return stopped.value.args[0]

    # The save has not disturbed the steps.
    shared = plain_pool.run(interrupted, **APART)
    assert_all_are(shared, one_round_an_epoch([[part] for part in parts[:2]], 2))
    saved = np.load(next(Path(backup).glob("*/*.h5")))
    after_one = one_round_an_epoch([[part] for part in parts[:2]], 1)
    np.testing.assert_allclose(saved["arr_0"], after_one, rtol=1e-5)
    np.testing.assert_allclose(saved["outer"][0, 0], after_one / 1.7, rtol=1e-5)

    def resumed():
        def on_batch(*_):
            states.append(model.mode().outer_state()[0][0].tobytes())

        states = []
        weights = (model := local()).fit(parts[kps.rank()], 2, backup=backup, on_batch=on_batch)
        assert model.seen == [(1, 2), (1, 3)] and states[0] == saved_state
        return weights.tobytes()

    saved_state = saved["outer"][0, 0].tobytes()
    del saved
    assert len(set(plain_pool.run(resumed, 3, **APART))) == 1


def test_workers_with_other_settings_are_named(plain_pool):
    def train():
        (local(7) if kps.rank() else Model()).fit(batches(0, [4]))

    plain_pool.fail(train, kps.MismatchError, 'rank 1: mode="local", sync_every=7', "rank 0")


def test_a_mismatch_within_a_host_ends_the_whole_job(plain_pool):
    def train():
        def on_batch(*_):
            if kps.rank() < 2:
                kps.push_pull(np.zeros(5 + kps.rank()), name="own", group=THIS_HOST)
            time.sleep(0.01)

        local().fit(batches(0, [4] * 9000), on_batch=on_batch)

    plain_pool.fail(train, kps.MismatchError, "push_pull", **TWO_ON_ONE_HOST)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"sync_every": 5}, "sync_every is for mode='local', but mode is 'sync'"),
        ({"mode": "local", "sync_every": 0}, "a whole number from 1, but is 0"),
        ({"mode": "local", "sync_every": "50"}, "a whole number from 1, but is '50'"),
        ({"mode": "local", "max_staleness": 2}, "is for mode='async', but mode is 'local'"),
    ],
)
def test_arguments(choices, cause):
    with pytest.raises(ValueError, match=cause):
        Model(**choices)


@pytest.mark.parametrize(
    ("step", "mode", "setting"),
    [
        ((1, 0.2, 0.9, 0.001, 0), "sync", ""),
        ((1, 0.4, 0.4, 0.001, 0, 4e8), "sync", ""),
        ((1, 0.3, 0.4, 0.001, 0), "sync", "compression=kps.compression.FP16()"),
        ((1, 1.0, 1.5, 0.001, 0), "sync", "compression=kps.compression.Dithering(7)"),
        ((1, 5.0, 5.5, 0.001, 0), "sync", "compression=kps.compression.PowerSGD(6, bits=8)"),
        ((0.03, 0.2, 0.2, 0.1, 0), "sync", 'mode="local", sync_every=50, compression='),
        ((0.011, 7.7, 7.7, 0.1, 0), "sync", 'mode="local", sync_every=240, compression='),
        ((1, 0.5, 0, 0.1, 0.1), "local", ""),
        ((1, 0, 0, 0.1, 0.5), "local", "compression=kps.compression.Dithering(7), since"),
    ],
)
def test_advice(step, mode, setting):
    found = advice.setting_for(advice.Step(*step), Model(mode=mode).strategy)
    assert found.startswith(setting) and bool(found) == bool(setting)
