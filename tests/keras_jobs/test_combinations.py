"""Walks the manual's table of which features combine."""

import itertools

import keras
import numpy as np
import pytest
from harness.models import BATCH, Together, assert_same_bits
from harness.tasks import ROOT

import kps

# By the table's names: arguments of `DistributedOptimizer`, and what else a feature takes.
FEATURES = {
    "`KPS_MIN_WORKERS`": {"elastic": True},
    "`compression=`": {"compression": kps.compression.Dithering(7)},
    '`overlap="forward"`': {"overlap": "forward"},
    '`mode="async"`': {"mode": "async"},
    '`mode="local"`': {"mode": "local"},
    "`ShardedEmbedding`": {"table": True},
    "Gradient accumulation": {"accumulation": 2},
    "`SyncBatchNormalization`": {"synchronized": True},
    "`shard_state`": {"shard_state": True},
}


def promised():
    text = (ROOT / "docs" / "training.md").read_text().partition("## Which features combine")[2]
    lines = [line for line in text.partition("\n## ")[0].splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    cells = ((row[0], *pair) for row in rows for pair in zip(header[1:], row[1:], strict=True))
    return {frozenset((first, second)): cell for first, second, cell in cells if cell}


def train(table=False, accumulation=None, synchronized=False, elastic=False, **options):
    embedding = kps.layers.ShardedEmbedding if table else keras.layers.Embedding
    middle = [kps.layers.SyncBatchNormalization()] if synchronized else []
    model = keras.Sequential(
        [keras.Input((), dtype="int32"), embedding(9, 3), *middle, keras.layers.Dense(1)]
    )
    keys = np.arange(4 * BATCH, dtype="int32") % 9
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=accumulation)
    model.compile(kps.DistributedOptimizer(optimizer, **options), "mse")
    Together().fit(model, keys, keys / 9)
    return model.layers[-1].get_weights()


PAIRS = [
    pair
    for pair in itertools.combinations(FEATURES, 2)
    if not FEATURES[pair[0]].keys() & FEATURES[pair[1]].keys()
]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: " ".join(pair).replace("`", ""))
def test_pair_works_or_is_refused_as_the_table_says(pool, pair):
    options = FEATURES[pair[0]] | FEATURES[pair[1]]
    settings = {"min_workers": 2} if "elastic" in options else {}
    cell, run = promised()[frozenset(pair)], lambda: train(**options)
    if cell == "no":
        return pool.fail(run, (kps.ConfigError, ValueError), "cannot", transport="tcp", **settings)
    results = pool.run(run, transport="tcp", **settings)
    assert_same_bits(results)
    assert np.abs(results[0][1]) > 1e-3  # The bias begins at zero.
    assert cell == ("off" if " is off" in pool.logs[0] else "yes")
