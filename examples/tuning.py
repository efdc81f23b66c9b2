"""Searches for a width and a learning rate with KerasTuner. All workers train each trial together.

pip install '.[tensorflow,examples,tuning]'
kps run -n 2 examples/tuning.py searches  # goes on with the search in that directory, if any
"""

import argparse

import keras
import keras_tuner
import numpy as np
from sklearn.datasets import load_digits

import kps


def build_model(hp: keras_tuner.HyperParameters) -> keras.Model:
    width = hp.Int("width", 16, 128, step=16)
    rate = hp.Float("rate", 1e-3, 3e-2, sampling="log")
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(width, "relu"), keras.layers.Dense(10, "softmax")]
    )
    model.compile(
        optimizer=kps.DistributedOptimizer(keras.optimizers.Adam(rate)),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="where rank 0 keeps the trials")
    parser.add_argument("--trials", type=int, default=4)
    options = parser.parse_args()

    kps.init()
    x, y = load_digits(return_X_y=True)
    x, part = x.astype("float32") / 16, np.arange(len(y)) % 5
    tuner = keras_tuner.RandomSearch(
        build_model, "val_accuracy", options.trials, directory=options.directory
    )
    tuner.search(
        *kps.shard((x[part > 1], y[part > 1])),
        validation_data=kps.shard((x[part == 1], y[part == 1])),
        batch_size=max(1, 32 // kps.size()),
        epochs=8,
        callbacks=[
            kps.callbacks.BroadcastGlobalVariablesCallback(0),
            kps.callbacks.MetricAverageCallback(),
        ],
        verbose=2 if kps.rank() == 0 else 0,
    )

    (best,) = tuner.get_best_models()  # The same on every worker.
    guesses = kps.predict(best, x[part == 0], verbose=0).argmax(axis=1)
    if kps.rank() == 0:
        print("Best values:", tuner.get_best_hyperparameters()[0].values)
        print(f"Test accuracy: {np.mean(guesses == y[part == 0]):.4f}")


if __name__ == "__main__":
    main()
