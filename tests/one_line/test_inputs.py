"""Each kind of input, and each argument of `fit`, under `kps.distribute()`."""

import os
import random
import warnings
from unittest import mock

import keras
import numpy as np
import pandas
import pytest
import scipy.sparse
from harness import one_line, parts
from harness.models import BACKEND, data, mlp
from harness.one_line import Counter, check, distributed

import kps
from kps.frontends.optional import tf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, Y = data(23)
OWN_FORMS = {"tensorflow": ["tf.data", "stream"], "torch": ["DataLoader", "Grain"], "jax": []}


def compiled(*middle, **options):
    model = mlp(0, *middle)
    model.compile(keras.optimizers.SGD(0.05, 0.5), "mse", metrics=["mae"], **options)
    return model


@pytest.mark.parametrize("form", ["arrays", "PyDataset", *OWN_FORMS[BACKEND]])
def test_fit_evaluate_and_predict_are_plain_keras(pool, form):
    def script():
        given = one_line.as_input(form, (X, Y), 7)  # The last batch has fewer rows than workers.
        model = compiled(keras.layers.BatchNormalization(momentum=0.5))
        validation = (X, Y) if form == "arrays" else given["x"]
        history = model.fit(**given, validation_data=validation, epochs=2, shuffle=False, verbose=0)
        results = model.evaluate(**given, verbose=0)
        outputs = model.predict(given["x"], batch_size=given.get("batch_size"), verbose=0)
        return parts.outcome(model, history) | {"results": results, "outputs": outputs}

    check(pool, script)


def test_frames_class_weights_and_a_split(pool):
    def script():
        model = mlp(0)
        model.compile(
            "sgd", keras.losses.BinaryCrossentropy(from_logits=True), weighted_metrics=["mse"]
        )
        frame, labels = pandas.DataFrame(X.astype(float)), pandas.Series(Y[:, 0] > 0).astype(int)
        options = {"class_weight": {0: 0.3, 1: 2.0}, "validation_split": 0.3, "shuffle": False}
        history = model.fit(frame, labels, 5, 4, 0, initial_epoch=1, validation_freq=2, **options)
        return parts.outcome(model, history)

    check(pool, script)


def test_sparse_rows(pool):
    def script():
        given = keras.Input((6,), sparse=BACKEND != "torch")
        keras.utils.set_random_seed(0)
        model = keras.Model(given, keras.layers.Dense(1)(given))
        model.compile("sgd", "mse")
        x = scipy.sparse.csr_matrix(X * (X > 0))
        return parts.outcome(model, model.fit(x, Y, 10, verbose=0, shuffle=False))

    check(pool, script, n=2)


@pytest.mark.parametrize("form", ["arrays", "generator"])
def test_a_pass_may_last_for_several_epochs(pool, form):
    def script():
        model, given = compiled(), one_line.as_input(form, (X, Y), 5)
        history = model.fit(**given, steps_per_epoch=2, epochs=4, shuffle=False, verbose=0)
        return parts.outcome(model, history)

    check(pool, script, n=2)


class SelfShuffling(keras.utils.PyDataset):
    """Its shuffle shares a generator with its augmentation."""

    def __init__(self, **options):
        super().__init__(**options)
        self.order = np.arange(40)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.order[7 * index : 7 * index + 7, None].astype("int32")
        return rows, np.random.random(rows.shape).astype("float32")

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def shuffled(form):
    rows = np.arange(40, dtype="int32")[:, None]
    if form == "arrays":
        return {"x": rows, "y": rows * 0.0, "batch_size": 7}
    if form in ("PyDataset", "processes"):
        return {
            "x": SelfShuffling(
                **{"workers": 2, "use_multiprocessing": True} if form == "processes" else {}
            )
        }
    if form == "tf.data":
        return {"x": tf.data.Dataset.from_tensor_slices((rows, rows * 0.0)).shuffle(40).batch(7)}
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((rows[i], np.float32([random.random()])) for i in torch.randperm(40).tolist())

    if form == "iterable":
        return {"x": torch.utils.data.DataLoader(Stream(), 7)}
    pairs = [(row, np.zeros(1, "f")) for row in rows]
    return {"x": torch.utils.data.DataLoader(pairs, 7, shuffle=True, num_workers=1)}


SHUFFLED = {"tensorflow": ["tf.data"], "torch": ["DataLoader", "iterable"], "jax": []}[BACKEND]


@pytest.mark.parametrize("form", ["arrays", "PyDataset", "processes", *SHUFFLED])
def test_a_shuffle_depends_on_the_seed_and_the_epoch_alone(pool, form):
    def script(seed=3):
        keras.utils.set_random_seed(seed)
        return Counter(40).batches_of(**shuffled(form), epochs=2)

    three = pool.run(distributed(script), 3)[0]
    for epoch in (three[:6], three[6:]):
        assert sorted(row for batch in epoch for row in batch) == list(range(40))
    assert three[:6] != three[6:]
    assert pool.run(distributed(script), 1)[0] == three
    assert pool.run(distributed(lambda: script(4)), 1)[0] != three


@pytest.mark.skipif(BACKEND != "torch", reason="It needs a torch DataLoader.")
def test_each_worker_loads_its_own_examples_with_their_own_draws(pool):
    import torch

    class Examples(torch.utils.data.Dataset):
        def __init__(self):
            self.drawn = {}

        def __len__(self):
            return 60

        def __getitem__(self, index):
            self.drawn[index] = np.random.random()
            return np.int32([index]), np.zeros(1, "f")

    def script():
        examples = Examples()
        forget = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: examples.drawn.clear())
        Counter(60).fit(torch.utils.data.DataLoader(examples, 12), verbose=0, callbacks=[forget])
        return examples.drawn

    drawn = pool.run(distributed(script), 3)
    assert list(map(len, drawn)) == [20] * 3
    together = drawn[0] | drawn[1] | drawn[2]
    assert len(set(together.values())) == 60 and together == pool.run(distributed(script), 1)[0]


def test_a_script_with_no_seed_gets_one(pool, tmp_path):
    def script():
        random.seed(), np.random.seed()
        with mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path)):
            kps.distribute()
        return [random.random(), np.random.random(), np.random.default_rng().random()]

    first, second = pool.run(script)
    assert first == second and not set(first) & set(pool.run(script)[0])
    assert pool.run(script, seed=5) == pool.run(script, 2, seed=5)


def test_a_seed_from_before_the_line_is_kept(pool):
    def script():
        np.random.seed(11)
        kps.distribute()
        return np.random.random()

    assert pool.run(script) == [np.random.RandomState(11).random()] * 2


@pytest.mark.parametrize("form", ["arrays", "PyDataset", *OWN_FORMS[BACKEND][:1]])
def test_data_that_differs_is_an_error(pool, form):
    def script():
        order = np.arange(len(X))
        order[[3, 20]] = order[[20, 3]] if kps.rank() else order[[3, 20]]
        compiled().fit(**one_line.as_input(form, (X[order], Y[order]), 5), shuffle=False, verbose=0)

    pool.fail(distributed(script), kps.KpsError, "must have the same data")


def test_a_stream_that_differs_later_is_an_error(pool):
    def script():
        def batches():
            for i in range(0, 20, 4):
                yield X[i : i + 4] + (i == 12) * kps.rank(), Y[i : i + 4]

        compiled().fit(batches(), verbose=0)

    pool.fail(distributed(script), kps.KpsError, "their batches differ")


def test_a_stream_that_ends_sooner_is_an_error(pool):
    def script():
        batches = ((X[i : i + 4], Y[i : i + 4]) for i in range(0, 20 - 4 * kps.rank(), 4))
        compiled().fit(batches, verbose=0)

    pool.fail(distributed(script), kps.KpsError, "must have the same data")


def test_a_spent_generator_is_an_error(pool):
    def script():
        with warnings.catch_warnings(), pytest.raises(ValueError, match="no batch left"):
            compiled().fit((batch for batch in [(X, Y)]), epochs=2, verbose=0)

    pool.run(distributed(script))


def test_shard_is_refused(pool):
    pool.fail(distributed(lambda: kps.shard(X)), kps.ConfigError, "divide the data twice")


@pytest.mark.parametrize(
    ("options", "kind", "mention"),
    [
        ({"micro_batch_size": 0}, ValueError, "whole number from 1"),
        ({"micro_batch_size": "8"}, ValueError, "whole number from 1"),
        ({"min_workers": 2}, TypeError, r"kps.init\(min_workers"),
        ({"overlap": "sideways"}, ValueError, "overlap must be"),
    ],
)
def test_wrong_arguments(options, kind, mention):
    with pytest.raises(kind, match=mention):
        kps.distribute(**options)
