"""A search of KerasTuner as one job."""

from pathlib import Path

import keras
import numpy as np
import pytest
from harness.models import Alone, Together, assert_close, assert_same_bits, data, mlp, reset
from harness.tasks import until

import kps


def searched(side, kind, folder, **options):
    """Returns what the search has tried and found, and the best model's weights."""
    import keras_tuner  # On the workers that is after kps.init(), at first.

    tried = []

    def build(hp):
        model = mlp(0, width=hp.Int("width", 2, 40))
        model.compile(side.wrap(keras.optimizers.SGD(hp.Float("rate", 0.01, 0.1))), "mse")
        tried.append(list(map(hp.get, ["width", "rate"])))
        return model

    tuner = getattr(keras_tuner, kind)(build, "val_loss", directory=folder, **options)
    tuner.search(
        *side.shard(data(24)),
        validation_data=side.shard(data(9, seed=1)),
        batch_size=side.batch,
        epochs=2,
        shuffle=False,
        callbacks=side.callbacks(),
        verbose=0,
    )
    scores = [trial.score for trial in tuner.oracle.get_best_trials(99)]
    best = tuner.get_best_models()[0].get_weights()
    return [np.array(tried), scores, *best]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("RandomSearch", {"max_trials": 3}), ("Hyperband", {"max_epochs": 2, "factor": 2})],
)
def test_workers_with_other_seeds_make_rank_zeros_search(pool, tmp_path, kind, options):
    def run():
        return searched(Together(), kind, tmp_path / "job", seed=1 + kps.rank(), **options)

    results = pool.run(run)
    assert_same_bits(results)
    reset()
    assert_close(results[0], searched(Alone(2), kind, tmp_path / "alone", seed=1, **options))
    ours, plain = (
        sorted(path.relative_to(root) for path in root.rglob("*"))
        for root in (tmp_path / "job", tmp_path / "alone")
    )
    assert ours == plain


def test_search_goes_on_from_a_directory_that_only_rank_zero_has(pool, tmp_path):
    def run(trials):
        folder = tmp_path / str(kps.rank())
        return searched(Together(), "RandomSearch", folder, max_trials=trials)

    first, second, again = (pool.run(lambda n=n: run(n)) for n in (2, 3, 3))
    assert_same_bits(second)
    assert set(first[0][1]) < set(second[0][1])
    assert_same_bits([second[0][1:], *(each[1:] for each in again)])
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_copy_of_the_directory_goes_with_a_killed_worker(pool, tmp_path):
    def run():
        from kps.frontends.keras import tuning

        searched(Together(), "RandomSearch", tmp_path, max_trials=1)
        return kps.rank() and Path(tuning._scratch()[0])

    copy = pool.run(run)[1]
    assert list(copy.rglob("*.weights.h5"))
    pool.close()
    until(lambda: not copy.exists(), "its removal", 10)


def test_changing_membership_is_refused(pool, tmp_path):
    def run():
        searched(Together(), "RandomSearch", tmp_path, max_trials=1)

    pool.fail(run, kps.ConfigError, "KerasTuner", "KPS_MIN_WORKERS", min_workers=2)
