"""A script that catches an exception from `fit` goes on as one process would."""

import numpy as np
import pytest
from harness.numpy_fit import Model, batches, one_process

import kps
from kps.training.strategies.overlapped import InFlight

PARTS = [batches(rank, [4] * 5) for rank in range(3)]


class EnoughError(ValueError):
    def __init__(self, epoch, number):
        super().__init__(f"Enough at {epoch}, {number}.")


def caught(model, ranks, hook="on_batch"):
    """Fits until these ranks raise, after seven updates or at the end of the first epoch."""

    def on_batch(_, epoch, number):
        if kps.rank() in ranks and (epoch, number) == (1, 1):
            raise EnoughError(epoch, number)

    def on_epoch(epoch):
        if kps.rank() in ranks:
            raise EnoughError(1, 1)

    with pytest.raises(EnoughError, match=r"Enough at 1, 1\.") as found:
        model.fit(PARTS[kps.rank()], 3, **{hook: on_batch if hook == "on_batch" else on_epoch})
    return found.value


def overlapped():
    def finish():
        while pending:
            (update := pending.pop()).apply(update.handles)

    model, pending = Model(overlap="forward"), []
    model.strategy.defer = lambda update: pending.append(InFlight(model.strategy, update))
    model.strategy.finisher = finish
    return model


@pytest.mark.parametrize("settings", [{}, {"min_workers": 1}], ids=["fixed", "elastic"])
@pytest.mark.parametrize("ranks", [(0, 1, 2), (0,), (1, 2)], ids=str)
@pytest.mark.parametrize(("hook", "updates"), [("on_batch", 7), ("on_epoch", 5)])
def test_all_raise_with_the_same_weights_and_go_on(plain_pool, settings, ranks, hook, updates):
    def train():
        error, at_error = caught(model := Model(), ranks, hook), model.kernel.numpy()
        total = kps.push_pull(np.float32(kps.rank()), op="sum")
        model.fit(PARTS[kps.rank()])
        return at_error, total, model.updates(), getattr(error, "__notes__", [])

    for rank, (weights, total, after, notes) in enumerate(plain_pool.run(train, 3, **settings)):
        np.testing.assert_allclose(weights, one_process(PARTS, 3, updates=updates), rtol=1e-5)
        assert (total, after) == (3, updates + 5)
        assert (f"on worker {ranks[0]}" in "".join(notes)) == (rank not in ranks)


@pytest.mark.parametrize("ranks", [(0, 1, 2), (1,)], ids=str)
def test_update_that_is_in_flight_is_applied(plain_pool, ranks):
    def train():
        caught(model := overlapped(), ranks)
        return model.kernel.numpy()

    for weights in plain_pool.run(train, 3):
        np.testing.assert_allclose(weights, one_process(PARTS, 3, updates=7), rtol=1e-5)


@pytest.mark.parametrize("ranks", [(0, 1, 2), (1,)], ids=str)
def test_hosts_that_train_apart_merge_their_models(plain_pool, ranks):
    def train():
        caught(model := Model(mode="local", sync_every=1000), ranks)
        return model.kernel.numpy().tobytes(), model.fit(PARTS[kps.rank()]).tobytes()

    results = plain_pool.run(train, 3, transport="tcp")
    assert len(set(results)) == 1 and results[0][0] != results[0][1]


def test_change_in_the_except_clause_is_kept(plain_pool):
    def train():
        caught(model := Model(), (1,))
        model.kernel.assign(model.kernel.value * 2)
        kps.barrier()
        return model.kernel.numpy()

    for weights in plain_pool.run(train, 3):
        np.testing.assert_allclose(weights, 2 * one_process(PARTS, 3, updates=7), rtol=1e-5)
