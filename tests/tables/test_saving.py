"""Files of models that have tables."""

import copy

import h5py
import keras
import numpy as np
import pytest
from harness import models
from harness.models import Alone, Together
from harness.tables import (
    KEYS,
    WIDTH,
    Sharded,
    clicks,
    embedding,
    stored,
    tables_of,
    three_lookups,
    tower,
    weights,
)
from harness.tasks import ROOT, script

import kps


@pytest.fixture(autouse=True)
def fresh():
    models.reset()


def trained(side, epochs=1, **options):
    model = three_lookups(side, **options)
    model.compile(side.wrap(keras.optimizers.Adagrad(0.3)), "mse")
    side.fit(model, *clicks(), epochs=epochs)
    return model


def scores(model):
    x, y = clicks(seed=2)
    return [*weights(model), model.evaluate(x, y, verbose=0), model.predict(x, verbose=0)]


@pytest.mark.parametrize("servers", [0, 2])
def test_rank_0_alone_saves_and_evaluates_and_a_plain_process_loads(pool, tmp_path, servers):
    def train():
        model = trained(Together())
        if kps.rank() == 0:
            model.save(tmp_path / "m.keras")
            model.save_weights(tmp_path / "m.weights.h5")
            return scores(model), scores(kps.load_model(tmp_path / "m.keras"))

    expected, other = scores(trained(Alone(2))), trained(Sharded(1))
    found = pool.run(train, servers=servers)[0]
    other.load_weights(tmp_path / "m.weights.h5")
    for result in (*found, scores(keras.saving.load_model(tmp_path / "m.keras")), scores(other)):
        models.assert_close(result, expected)


@pytest.mark.parametrize("loaders", [[0], [0, 1]])
def test_training_goes_on_from_a_file_with_the_state_of_its_optimizer(pool, tmp_path, loaders):
    trained(Sharded(2), replicas=2).save(tmp_path / "m.keras")

    def train():
        side = Together()
        if kps.rank() in loaders:
            model = kps.load_model(tmp_path / "m.keras")
        else:
            model = three_lookups(side, replicas=2)
            model.compile(side.wrap(keras.optimizers.Adagrad(0.3)), "mse")
        side.fit(model, *clicks())
        return scores(model)

    for result in pool.run(train, servers=3):
        models.assert_close(result, scores(trained(Alone(2), epochs=2)))


def test_best_weights_come_back_into_a_model_that_then_trains_on(pool, tmp_path):
    def train(side):
        model, path = trained(side), tmp_path / f"{type(side).__name__}.weights.h5"
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
        side.fit(model, *clicks(), *[saver][side.rank :])
        side.fit(model, *clicks(seed=3))
        model.load_weights(path)
        side.fit(model, *clicks())
        return scores(model)

    models.check_like_one_process(pool, train, servers=2)


def test_counts_ages_seed_and_own_optimizer_survive_a_copy():
    def train(model, seed):
        model.fit(*clicks(400, seed=seed), batch_size=16, shuffle=False, verbose=0)
        table = tables_of(model)[0]
        return sorted(stored(table)), table.get_weights()[0]

    own = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 80))
    model = tower(kps.layers.ShardedEmbedding(KEYS, WIDTH, optimizer=own, min_count=2, max_rows=30))
    model.compile("rmsprop", "mse")
    train(model, 0)
    twin = copy.deepcopy(model)
    assert tables_of(twin)[0].count_rows() == 30
    models.assert_same_bits([train(twin, 1), train(model, 1)])


def test_to_embedding_gives_a_model_that_needs_no_kps():
    model, x = tower(kps.layers.ShardedEmbedding(KEYS, WIDTH, mask_zero=True)), clicks()[0]
    model.compile("adam", "mse")
    model.fit(*clicks(seed=1), verbose=0)

    def convert(layer):
        return layer.to_embedding() if hasattr(layer, "to_embedding") else layer

    plain = keras.models.clone_model(model, clone_function=convert)
    assert type(plain.layers[0]) is keras.layers.Embedding and plain.layers[0].mask_zero
    models.assert_close([plain.predict(x, verbose=0)], [model.predict(x, verbose=0)], 1e-6)


def test_a_file_of_other_arguments_or_with_damaged_rows_is_refused(tmp_path):
    tower(embedding(Sharded(1))).save_weights(path := tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="saved with max_rows=None, and this one has max_rows=9"):
        tower(kps.layers.ShardedEmbedding(KEYS, WIDTH, max_rows=9)).load_weights(path)
    with h5py.File(path, "a") as file:
        rows = file["layers/sharded_embedding/vars"].pop("rows_1")[:]
        file["layers/sharded_embedding/vars/rows_1"] = rows[:-64]
    model = tower(table := embedding(Sharded(1), 5))
    before = table.get_weights()
    with pytest.raises(ValueError, match="are damaged"):
        model.load_weights(path)
    models.assert_same_bits([table.get_weights(), before])


def test_the_first_format_of_a_saved_table_opens():
    folder = ROOT / "tests" / "data" / "tables-format-1"
    table = tables_of(keras.saving.load_model(folder / "model.keras"))[0]
    expected = np.load(folder / "rows.npz")
    assert sorted(stored(table)) == list(expected["stored"])
    models.assert_same_bits([[table.read_rows(expected["keys"])], [expected["rows"]]])


def test_no_worker_holds_the_table_to_save_load_or_train_it(site, tmp_path):
    job = site.job(site.cluster(worker=1, ps=2), script("save_large_table", tmp_path))
    grown, size = map(int, job["worker 0"].succeeds().split()[-2:])
    assert size > 500e6 and grown < 200e6
