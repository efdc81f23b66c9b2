"""`shard`, and every kind of input that `fit` takes."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from harness.models import Together, check_like_one_process, data, mlp, reset, state

import kps
from kps.frontends.optional import tf


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, batch, **options):
        super().__init__(**options)
        self.x, self.y, self.batch = x, y, batch

    def __len__(self):
        return len(self.x) // self.batch

    def __getitem__(self, index):
        rows = slice(index * self.batch, (index + 1) * self.batch)
        return self.x[rows], self.y[rows]


@pytest.mark.core
@pytest.mark.parametrize("form", ["dataset", "generator", "pydataset", "multiprocessing"])
def test_inputs(pool, form):
    def train(side):
        model, (x, y) = mlp(side.rank), data(48)
        model.compile(side.wrap(keras.optimizers.Adam(0.01)), "mse")
        if form == "dataset":
            given = side.shard(tf.data.Dataset.from_tensor_slices((x, y))).batch(side.batch)
        elif form == "generator":
            batches = Batches(*side.shard((x, y)), side.batch)
            given = (batches[i] for i in range(len(batches)))
        else:
            forks = form == "multiprocessing" and isinstance(side, Together)
            options = {"workers": 2, "use_multiprocessing": True} if forks else {}
            given = side.shard(Batches(x, y, side.batch, **options))
        epochs = 1 if form == "generator" else 2
        # Plain Keras 3.8 counts one more iteration when it finds the end of a generator.
        steps = 6 if form == "generator" and not isinstance(side, Together) else None
        model.fit(
            given,
            epochs=epochs,
            steps_per_epoch=steps,
            shuffle=False,
            callbacks=side.callbacks(),
            verbose=0,
        )
        return state(model)

    check_like_one_process(pool, train)


@pytest.mark.core
def test_shards_cover_each_element_once_and_keep_their_length(pool):
    def parts():
        dataset = kps.shard(tf.data.Dataset.range(10).shuffle(10, seed=3))
        nest = kps.shard({"a": np.arange(10), "b": (tf.range(10), None)})
        batches = kps.shard(Batches(np.arange(10), np.arange(10), 1))
        assert len(dataset) == len(nest["a"]) == len(batches) == len(range(kps.rank(), 10, 3))
        epochs = [[int(x) for x in dataset] for _ in range(2)]
        by_index = [batches[i][0][0] for i in range(len(batches))]
        return [*epochs, nest["a"], nest["b"][0].numpy(), by_index]

    for shards in zip(*pool.run(parts, 3), strict=True):
        assert sorted(np.concatenate(shards)) == list(range(10))


def shuffled(folder):
    numbers = tf.data.Dataset.range(50)
    order = np.random.default_rng(kps.rank()).permutation(50)
    reset()  # Workers that have imported it also reset their seeds before the next test.
    return {
        "no seed": lambda: numbers.shuffle(50).map(lambda x: x + 1),
        "seed by rank": lambda: numbers.shuffle(50, seed=kps.rank()),
        "global seed by rank": lambda: tf.random.set_seed(kps.rank()) or numbers.shuffle(50),
        "list_files": lambda: tf.data.Dataset.list_files(f"{folder}/*"),
        "not deterministic": lambda: numbers.map(lambda x: x, 2, deterministic=False),
        "arrays": lambda: (order, np.ones(50)),
        "sliced arrays": lambda: tf.data.Dataset.from_tensor_slices(order).batch(2),
        "pydataset": lambda: Batches(order, order, 10),
    }


@pytest.mark.core
@pytest.mark.parametrize(
    "case",
    [
        "no seed",
        "seed by rank",
        "global seed by rank",
        "list_files",
        "not deterministic",
        "arrays",
        "sliced arrays",
        "pydataset",
    ],
)
def test_data_shuffled_differently_on_each_worker_is_refused(pool, tmp_path, case):
    for name in "abc":
        (tmp_path / name).touch()
    pool.fail(lambda: kps.shard(shuffled(tmp_path)[case]()), kps.ConfigError, "Shard ")


def test_augmented_arrays_and_files_in_other_folders_are_accepted(pool):
    def lengths():
        noisy = np.random.default_rng(kps.rank()).normal(size=10)
        files = tf.data.Dataset.from_tensor_slices([f"/disk{kps.rank()}/{i}" for i in range(4)])
        return len(kps.shard((noisy, np.arange(10)))[0]), len(kps.shard(files))

    assert pool.run(lengths) == [(5, 2), (5, 2)]


def test_what_cannot_be_sharded_is_explained(pool):
    pool.fail(lambda: kps.shard(x for x in range(4)), TypeError, "generator", "islice")
    pool.fail(lambda: kps.shard((np.ones(3), np.ones(4))), ValueError, "[3, 4]")


def plain(value):
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(value)
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    return np.asarray(value.toarray() if scipy.sparse.issparse(value) else value).tolist()


RAGGED = [[1], [2, 3], [], [4, 5, 6], [7]]
MATRIX = np.arange(10).reshape(5, 2) % 3 * np.arange(10).reshape(5, 2)
CONTAINERS = {
    "ragged": lambda order: tf.ragged.constant([RAGGED[i] for i in order]),
    "sparse": lambda order: tf.sparse.from_dense(MATRIX[order]),
    "scipy": lambda order: scipy.sparse.coo_matrix(MATRIX[order]),
    "list": lambda order: [f"line {i}" for i in order],
    "list of lists": lambda order: MATRIX[order].tolist(),
    "range": lambda order: range(order[0], 5),
    "series": lambda order: pd.Series(order, index=list("edcba"), dtype="category"),
    "frame": lambda order: pd.DataFrame({"n": order, "text": [f"line {i}" for i in order]}),
}


@pytest.mark.core
@pytest.mark.parametrize("kind", CONTAINERS)
def test_kinds_of_rows(pool, kind):
    def parts():
        whole = CONTAINERS[kind]([0, 1, 2, 3, 4])
        found = [kps.shard(whole), kps.shard({"x": whole, "y": list("abcde")})["x"]]
        assert all(isinstance(part, type(whole)) for part in found) or kind == "scipy"
        found = list(map(plain, found))
        if kind in ("ragged", "sparse"):
            found.append(list(map(plain, kps.shard(tf.data.Dataset.from_tensor_slices(whole)))))
        return found

    whole = plain(CONTAINERS[kind]([0, 1, 2, 3, 4]))
    for rank, found in enumerate(pool.run(parts)):
        assert found == [whole[rank::2]] * len(found)


@pytest.mark.parametrize("kind", ["ragged", "sparse", "list", "frame"])
def test_such_rows_in_another_order_are_refused(pool, kind):
    def shard():
        whole = CONTAINERS[kind](np.roll(np.arange(5), kps.rank()))
        encoded = kind in ("ragged", "sparse")
        kps.shard(tf.data.Dataset.from_tensor_slices(whole) if encoded else whole)

    pool.fail(shard, kps.ConfigError, "same order")


def pipelines():
    shuffled = tf.data.Dataset.range(50).shuffle(50, seed=1)
    lists = shuffled.map(lambda i: {"ids": tf.fill([1 + i % 3], i)})
    for step in (2, -2):  # A closure that has changed by the time of the shard.
        shuffled = shuffled.map(lambda i: i + step, tf.data.AUTOTUNE)  # noqa: B023
    return {
        "plain": shuffled,
        "batched": shuffled.batch(4).with_options(tf.data.Options()).prefetch(2),
        "padded": lists.padded_batch(4).map(lambda batch: batch["ids"][:, 0]),
        "ragged": lists.ragged_batch(4).map(lambda batch: tf.reduce_max(batch["ids"], 1)),
        "files": shuffled.filter(lambda i: i < 25).interleave(
            lambda i: tf.data.Dataset.range(i, 50, 25), 2
        ),
        "rebatched": shuffled.batch(3).unbatch().cache().repeat(1),
    }


@pytest.mark.core
def test_seeded_shuffle_covers_each_row_once_after_one_worker_has_looked(pool):
    def epochs():
        found = {}
        for name, whole in pipelines().items():
            for _ in range(kps.rank()):
                next(iter(whole))
            part = kps.shard(whole)
            if kps.rank() == 0:
                next(iter(part))
            found[name] = [np.hstack(list(part)).tolist() for _ in range(2)]
        return found

    results = pool.run(epochs, 3)
    for name, own in results[0].items():
        assert (own[0] != own[1]) == (name != "rebatched")
        for epoch in range(2):
            assert sorted(i for theirs in results for i in theirs[name][epoch]) == list(range(50))


def test_reshuffle_that_the_shard_cannot_go_before_is_refused(pool):
    pool.fail(
        lambda: kps.shard(pipelines()["plain"].take(9)), kps.ConfigError, "Take", "Shard first"
    )


def test_images_from_a_directory_need_their_seed(pool, tmp_path):
    for i in range(12):
        (tmp_path / str(i % 2)).mkdir(exist_ok=True)
        image = tf.io.encode_png(np.full((2, 2, 3), i, "uint8"))
        (tmp_path / str(i % 2) / f"{i}.png").write_bytes(image.numpy())

    def pixels(seed):
        np.random.seed(kps.rank())
        load = keras.utils.image_dataset_from_directory
        whole = load(tmp_path, batch_size=4, image_size=(2, 2), seed=seed, verbose=False)
        for _ in range(kps.rank()):
            next(iter(whole))
        return [int(image[0, 0, 0]) for images, _ in kps.shard(whole) for image in images]

    pool.fail(lambda: pixels(None), kps.ConfigError, "image_dataset_from_directory", "seed=")
    assert sorted(np.concatenate(pool.run(lambda: pixels(7)))) == list(range(12))
