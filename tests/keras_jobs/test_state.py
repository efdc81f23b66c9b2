"""What a model holds besides what its gradients change, and `kps.adapt`."""

import gc
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from harness import parts
from harness.models import (
    BACKEND,
    MODES,
    Alone,
    Together,
    assert_close,
    assert_same_bits,
    data,
    mlp,
    reset,
)
from keras import layers

import kps
from kps.frontends.optional import tf

X, Y = data(24)
X = X * 20 + 400
TEXT = ["the cat sat", "a dog\nsat down", "the the end", "", "naïve cat", "down the dog", "cat"]


def ours():
    return Together().callbacks()


def normalised():
    return keras.Sequential([keras.Input((6,)), layers.Normalization(), layers.Dense(1)])


@pytest.mark.core
@pytest.mark.parametrize("way", ["eager", "in a graph", "fit", "evaluate", "load"])
def test_normalization_follows_the_root_also_in_an_earlier_trace(pool, tmp_path, way):
    def run():
        model = normalised()
        model.compile(kps.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse", run_eagerly=True)
        traced = tf.function(model.layers[0]) if BACKEND == "tensorflow" else model.layers[0]
        traced(X)
        if kps.rank() == 0:
            model.layers[0].adapt(X)
        if way == "load" and kps.rank() == 0:
            model.save(tmp_path / "model.keras")
            model = kps.load_model(tmp_path / "model.keras")
        if way in ("fit", "evaluate", "load"):
            method = model.evaluate if way == "evaluate" else model.fit
            method(*kps.shard((X, Y)), callbacks=ours(), verbose=0)
        else:
            broadcast = lambda: kps.broadcast_variables(model.variables)  # noqa: E731
            (broadcast if way == "eager" else tf.function(broadcast))()
        return np.asarray(model.layers[0](X)), np.asarray(traced(X))

    for results in pool.run(run):
        assert_close(results, [(X - X.mean(0)) / X.std(0)] * 2, 1e-4)


def with_lookups():
    text, number = keras.Input((1,), dtype="string"), keras.Input((1,))
    words = layers.TextVectorization(8, output_mode="tf_idf", pad_to_max_tokens=True, name="words")
    bins = layers.Discretization(num_bins=3, output_mode="one_hot", name="bins")

    def finish():
        joined = layers.Concatenate()([layers.Flatten()(words(text)), bins(number)])
        return keras.Model([text, number], layers.Dense(1)(joined))

    return words, bins, finish


@pytest.mark.core
@pytest.mark.parametrize("way", ["fit", "broadcast"])
def test_vocabularies_and_boundaries_are_taken_from_the_root(pool, tmp_path, way):
    given = [tf.constant(TEXT)[:, None], tf.constant(X[:7, :1])]

    def make(rank):
        reset()
        words, bins, finish = with_lookups()
        words.adapt(TEXT[rank::2])
        bins.adapt(X[rank::2, 0])
        return finish()

    def run():
        model = make(kps.rank())
        gc.freeze()  # As a script does before it forks its loaders.
        model.compile(kps.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
        model.predict_on_batch(given)
        if way == "fit":
            model.fit(given, Y[:7], callbacks=ours(), verbose=0)
        else:
            kps.broadcast_variables(model.variables)
        return model.predict_on_batch(given)

    assert_close(pool.run(run), [make(0)(given)] * 2)
    assert "bin boundaries of 'bins'" in pool.logs[1] and "vocabulary of 'words'" in pool.logs[1]


def test_layers_that_only_the_root_has_adapted(pool):
    def run():
        lookup, bins = layers.IntegerLookup(), layers.Discretization(num_bins=4)
        if kps.rank() == 0:
            bins.adapt(X)
            lookup.adapt(bins(X))
        model = keras.Sequential([bins, lookup, layers.Embedding(5, 1)])
        model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
        model.fit(*kps.shard((X, X[..., None] / 400)), callbacks=ours(), verbose=0)
        return [model(X).numpy(), lookup.get_vocabulary()]

    assert_same_bits(pool.run(run))
    assert "differ" not in pool.logs[1]


def fit_on_prepared_data(kind, adapt, in_dataset=True):
    make, rows = {
        "vocabulary": (lambda: layers.TextVectorization(4, output_mode="count"), TEXT),
        "statistics": (layers.Normalization, X),
        "bin boundaries": (lambda: layers.Discretization(num_bins=3), X),
    }[kind]
    layer, own = make(), kps.shard(rows)
    adapt(layer, own)
    gc.freeze()  # As a script does before it forks its loaders.
    prepare = lambda x: (tf.cast(layer(x), "float32"), tf.ones((len(own), 1)))  # noqa: E731
    batches = tf.data.Dataset.from_tensors(own if in_dataset else prepare(own))
    model = keras.Sequential([layers.Dense(1)])
    model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
    model.fit(batches.map(prepare) if in_dataset else batches, callbacks=ours(), verbose=0)


def adapt_alone(layer, rows):
    layer.adapt(rows)


@pytest.mark.core
def test_vocabulary_that_differs_in_the_dataset_is_refused(pool):
    pool.fail(
        lambda: fit_on_prepared_data("vocabulary", adapt_alone),
        kps.MismatchError,
        "vocabulary of 'text_vectorization",
        "kps.adapt",
    )


@pytest.mark.parametrize("kind", ["vocabulary", "statistics", "bin boundaries"])
def test_layer_that_has_prepared_the_arrays_is_refused_only_if_it_differs(pool, kind):
    pool.run(lambda: fit_on_prepared_data(kind, kps.adapt, in_dataset=False))
    assert "differ" not in pool.logs[1]
    pool.fail(
        lambda: fit_on_prepared_data(kind, adapt_alone, in_dataset=False),
        kps.MismatchError,
        f"differ in the {kind} of",
    )


class Projection(layers.Layer):
    def __init__(self, rate=0.5, **options):
        super().__init__(**options)  # On torch, a tensor that is made in `build` has no values.
        make = {"tensorflow": lambda x: tf.Variable(x), "jax": np.array}.get(
            BACKEND, keras.ops.array
        )
        self.shift, self.rate = make(float(kps.rank())), rate

    def build(self, shape):
        self.matrix = np.random.default_rng(kps.rank()).normal(size=(6, 6)).astype("f")

    def call(self, x):
        return keras.ops.add(keras.ops.matmul(x, self.matrix), self.shift)


class Tokenizer(layers.Layer):
    def save_assets(self, folder):
        Path(folder, "merges.txt").write_text(str(kps.rank()))

    def call(self, x):
        return x


def test_constants_in_a_custom_layer_are_taken_and_numbers_are_refused(pool):
    def run(rate=0.5):
        model = keras.Sequential([Projection(rate, name="random"), layers.Dense(1)])
        model.compile(kps.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
        model.fit(*kps.shard((X, Y)), callbacks=ours(), verbose=0)
        return [model.predict_on_batch(X)]

    assert_same_bits(pool.run(run))
    assert "'matrix' of 'random', so the root's is taken" in pool.logs[1]
    pool.fail(lambda: run(0.5 + kps.rank()), kps.MismatchError, "'rate' of 'random'", "with _")


def one_hot():
    layer = layers.IntegerLookup(output_mode="one_hot", name="odd")
    layer.adapt(np.arange(3 + kps.rank()))
    return layer


@pytest.mark.parametrize(
    ("make", "mention"),
    [
        (one_hot, "vocabulary of 'odd'"),
        (
            lambda: layers.Normalization(mean=kps.rank(), variance=1, name="odd"),
            "arguments of 'odd'",
        ),
        (lambda: layers.Rescaling(1 / (1 + kps.rank()), name="odd"), "arguments of 'odd'"),
        (lambda: Tokenizer(name="odd"), "assets of 'odd'"),
    ],
    ids=["sizes", "statistics", "scale", "assets"],
)
def test_state_that_cannot_be_taken_is_refused(pool, make, mention):
    def run():
        model = keras.Sequential([make(), layers.Dense(1)])
        model.compile(kps.DistributedOptimizer("sgd"), "mse")
        model.fit(np.ones((4, 1), "int64"), np.ones(4), callbacks=ours(), verbose=0)

    pool.fail(run, kps.MismatchError, mention)


FORMS = {
    "array": lambda part: part,
    "list": lambda part: part.tolist(),
    "pandas": lambda part: pd.Series(part) if part.ndim == 1 else pd.DataFrame(part),
    "dataset": lambda part: parts.batched(part, np.zeros(len(part)), 3),
    "generator": lambda part: (part[i : i + 2] for i in range(0, len(part), 2)),
}
NUMBERS = np.random.default_rng(0).exponential(size=(1000, 3)).astype("f") + 1000
ADAPTED = {
    "normalization": (layers.Normalization, NUMBERS[:20]),
    "normalization of all": (lambda: layers.Normalization(None), NUMBERS[:24].reshape(8, 3, 3)),
    "discretization": (lambda: layers.Discretization(num_bins=7), NUMBERS[:, 0]),
    "integers": (lambda: layers.IntegerLookup(5), (NUMBERS[:30, 0] * 3).astype("int64")),
    "strings": (lambda: layers.StringLookup(mask_token=""), np.array(TEXT * 2)[:-2]),
    "text": (lambda: layers.TextVectorization(7, ngrams=2), np.array(TEXT)),
    "tf-idf": (lambda: layers.TextVectorization(output_mode="tf_idf"), np.array(TEXT)),
}


@pytest.mark.core
@pytest.mark.parametrize("kind", ADAPTED)
def test_adapt_gives_the_state_of_one_process_on_all_the_data(pool, kind):
    make, whole = ADAPTED[kind]

    def run():
        outputs = []
        for name, form in FORMS.items():
            if name != "pandas" or whole.ndim < 3:
                kps.adapt(layer := make(), form(np.split(whole, [0, 2])[kps.rank()]))
                outputs.append(np.asarray(layer(whole)))
        return outputs

    results = pool.run(run, 3)
    assert_same_bits(results)
    (layer := make()).adapt(whole)
    assert_close(results[0], [layer(whole)] * len(results[0]), 3e-4)


def test_adapt_on_more_values_than_are_sent(pool):
    def run():
        layer = layers.Discretization(num_bins=4)
        kps.adapt(layer, np.linspace(kps.rank(), 1 + 2 * kps.rank(), 2_500_000 * (1 + kps.rank())))
        return list(layer.bin_boundaries)

    assert_close(pool.run(run), [[0.75, 1.5, 2.25]] * 2, 1e-3)


@pytest.mark.parametrize(
    ("call", "kind", "mention"),
    [
        (lambda: kps.adapt(layers.Dense(1), X), TypeError, "takes a Normalization"),
        (lambda: kps.adapt(layers.Normalization(), X[:0]), ValueError, "no data"),
        (lambda: kps.adapt(layers.StringLookup(), []), ValueError, "no data"),
        (lambda: kps.adapt(layers.Normalization(), X[:, kps.rank() :]), kps.MismatchError, "5)"),
        (
            lambda: kps.adapt(
                layers.Normalization(), tf.data.Dataset.from_tensor_slices(X).repeat()
            ),
            ValueError,
            "take(",
        ),
        (
            lambda: kps.adapt(layers.Normalization(), tf.data.Dataset.from_tensor_slices({"a": X})),
            TypeError,
            "dict",
        ),
        (lambda: kps.adapt(layers.StringLookup(vocabulary=["a"]), TEXT), kps.ConfigError, "given"),
    ],
)
def test_what_cannot_be_adapted_is_explained(pool, call, kind, mention):
    def run():
        with pytest.raises(kind) as caught:
            call()
        return mention in str(caught.value), kps.push_pull(1, op="sum")

    assert pool.run(run) == [(True, 2)] * 2


def remembering(side, *middle, **options):
    model = mlp(side.rank, *middle)
    model.compile(side.wrap(keras.optimizers.SGD(0.1)), "mse", **options)
    batches = [[data(4), data(1, seed=1)], [data(2, seed=seed) for seed in (2, 3, 4)]]
    own = parts.own_batches(side, batches)
    history = model.fit(own, epochs=2, shuffle=False, verbose=0, callbacks=side.callbacks())
    return parts.outcome(model, history)


@pytest.mark.core
@pytest.mark.parametrize("mode", MODES)
def test_variables_combine_as_their_aggregation_says(pool, mode):
    def train(side):
        return remembering(side, *map(parts.Remembering, parts.UPDATES), **MODES[mode])

    results = pool.run(lambda: train(Together()))
    reset()
    parts.assert_like(results, train(Alone(2)))


def test_variable_with_no_aggregation_that_comes_to_differ_is_refused(pool):
    def train():
        model = mlp(0, parts.Remembering("last mean", "none", name="own"))
        model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
        Together().fit(model, *data(16), epochs=2)

    pool.fail(train, kps.MismatchError, "own/memory differs", "aggregation=")
