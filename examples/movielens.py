"""A two-tower model that predicts MovieLens ratings, with its tables on the ps tasks.

It reads a CSV file with the columns userId, movieId and rating, as GroupLens publishes them (Harper
and Konstan, 2015). Debian's r-cran-dslabs has 100,004 of those:

Rscript -e 'write.csv(dslabs::movielens, "ratings.csv")'
kps run -n 2 --servers 2 --min-workers 2 --max-restarts 1 examples/movielens.py ratings.csv
python examples/movielens.py ratings.csv --plain
"""

import argparse
import csv
import functools
from pathlib import Path
from typing import Any

import kps

COLUMNS = ("userId", "movieId", "rating")
WIDTH, JOINED_BATCH = 32, 512


def read(path: Path) -> list[list[float]]:
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        rows = csv.DictReader(file)
        if missing := set(COLUMNS) - set(rows.fieldnames or ()):
            raise SystemExit(f"{path} has no column {', '.join(sorted(missing))}.")
        return [[float(row[name]) for name in COLUMNS] for row in rows]


def two_towers(embedding: Any, users: int, movies: int, mean: float) -> Any:
    import keras

    inputs, vectors, biases = [], [], []
    for name, count in (("users", users), ("movies", movies)):
        inputs.append(keys := keras.Input((), dtype="int32"))
        rows = embedding(count, WIDTH, name=name)(keys)
        vectors.append(keras.layers.Dense(WIDTH)(keras.layers.Dense(WIDTH, "relu")(rows)))
        biases.append(embedding(count, 1, "zeros", name=f"{name}_bias")(keys))
    return keras.Model(inputs, keras.layers.Dot(1)(vectors) + biases[0] + biases[1] + mean)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--plain", action="store_true", help="use plain Keras, in one process")
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()
    if not options.ratings.is_file():
        parser.error(f"there is no file {options.ratings}")
    kps.init()  # A ps task stays in here, and so never loads Keras.
    import keras
    import numpy as np

    table = np.random.default_rng(0).permutation(np.array(read(options.ratings)))
    users, movies, ratings = table[:, 0].astype("int32"), table[:, 1].astype("int32"), table[:, 2]
    end = len(table) * 9 // 10
    train = (users[:end], movies[:end]), ratings[:end]
    test = (users[end:], movies[end:]), ratings[end:]

    keras.utils.set_random_seed(0)
    sharded = functools.partial(kps.layers.ShardedEmbedding, replicas=2)
    embedding = keras.layers.Embedding if options.plain else sharded
    model = two_towers(
        embedding, int(users.max()) + 1, int(movies.max()) + 1, float(train[1].mean())
    )
    optimizer = keras.optimizers.Adagrad(0.03, initial_accumulator_value=1e-3)
    model.compile(
        optimizer if options.plain else kps.DistributedOptimizer(optimizer),
        "mse",
        metrics=[keras.metrics.RootMeanSquaredError("rmse")],
    )
    ours = kps.callbacks.BroadcastGlobalVariablesCallback(0), kps.callbacks.MetricAverageCallback()
    model.fit(
        *kps.shard(train),
        batch_size=JOINED_BATCH // kps.size(),
        epochs=options.epochs,
        shuffle=False,
        callbacks=[] if options.plain else list(ours),
        verbose=2 if kps.rank() == 0 else 0,
    )
    if kps.rank() == 0:  # Alone: the ps tasks stay for as long as any worker does.
        error = model.evaluate(*test, batch_size=4096, verbose=0, return_dict=True)["rmse"]
        print(f"RMSE of always guessing the mean: {np.std(test[1]):.4f}")
        print(f"Test RMSE: {error:.4f}")


if __name__ == "__main__":
    main()
