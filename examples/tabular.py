"""Predicts one number of a table from its other columns, which may be numbers or categories.

kps run -n 2 examples/tabular.py                                   # scikit-learn's diabetes data
kps run -n 2 examples/tabular.py --data houses.csv --target price
"""

import argparse

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import NDArray

import kps

Columns = dict[str, tf.Tensor]


def load(path: str | None, target: str) -> pd.DataFrame:
    if not path:
        from sklearn.datasets import load_diabetes

        return load_diabetes(as_frame=True, scaled=False).frame.astype({"sex": str})
    frame = pd.read_csv(path, skipinitialspace=True).rename(columns=str.strip)
    if target not in frame.select_dtypes("number"):
        raise SystemExit(f"{path} has no column of numbers named {target!r}:\n{frame.dtypes}")
    if infinite := list(frame.columns[frame.isin([np.inf, -np.inf]).any()]):
        raise SystemExit(f"{path} has infinite values in {infinite}. Leave those cells empty.")
    return frame.dropna(subset=target).dropna(axis="columns", how="all")


def as_inputs(frame: pd.DataFrame, medians: pd.Series) -> Columns:
    """One input for all numbers, and one for each column of categories."""
    inputs = {"numbers": tf.constant(frame[medians.index].fillna(medians).to_numpy("float32"))}
    for number, name in enumerate(frame.columns.drop(medians.index)):
        inputs[f"category_{number}"] = tf.constant(
            np.char.strip(frame[[name]].fillna("").to_numpy(str))
        )
    return {name: values for name, values in inputs.items() if values.shape[1]}


def build_model(own: Columns, targets: NDArray[np.float32]) -> keras.Model:
    """Each worker passes its own rows, and all get the statistics and vocabularies of the whole."""
    inputs, features = {}, []
    for name, values in own.items():
        if name == "numbers":
            layer, dtype = keras.layers.Normalization(), "float32"
        else:
            layer, dtype = keras.layers.StringLookup(1000, output_mode="one_hot"), "string"
        kps.adapt(layer, values)
        inputs[name] = keras.Input(values.shape[1:], dtype=dtype, name=name)
        features.append(keras.ops.cast(layer(inputs[name]), "float32"))
    hidden = keras.layers.Dense(32, "relu")(keras.ops.concatenate(features, axis=1))
    in_units = keras.layers.Normalization(invert=True)
    kps.adapt(in_units, targets)
    return keras.Model(inputs, in_units(keras.layers.Dense(1)(hidden)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a CSV file whose first line names the columns")
    parser.add_argument("--target", default="target", help="the column to predict")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    kps.init()
    keras.utils.set_random_seed(0)
    # With a seed, so that every worker has the same order and the same held-out part.
    frame = load(options.data, options.target).sample(frac=1, random_state=0)
    y = frame.pop(options.target).to_numpy("float32")[:, None]
    held_out = len(frame) // 5
    medians = frame[held_out:].median(numeric_only=True).fillna(0)
    if kps.rank() == 0:  # One stray word makes a column of numbers one of categories.
        print("Categories:", frame.drop(columns=medians.index).nunique().to_dict())
    own_frame, own_y = kps.shard((frame[held_out:], y[held_out:]))
    own_x = as_inputs(own_frame, medians)

    model = build_model(own_x, own_y)
    model.compile(kps.DistributedOptimizer(keras.optimizers.Adam(0.003)), "mse")
    model.fit(
        own_x,
        own_y,
        batch_size=max(1, 32 // kps.size()),
        epochs=options.epochs,
        callbacks=[
            kps.callbacks.BroadcastGlobalVariablesCallback(0),
            kps.callbacks.MetricAverageCallback(),
        ],
        verbose=2 if kps.rank() == 0 else 0,
    )

    errors = kps.predict(model, as_inputs(frame[:held_out], medians), verbose=0) - y[:held_out]
    if kps.rank() == 0:
        print(f"Held-out variance explained: {1 - np.mean(errors**2) / y[:held_out].var():.4f}")


if __name__ == "__main__":
    main()
