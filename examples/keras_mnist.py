"""Trains a small convolutional network on handwritten digits, on any number of workers.

python examples/keras_mnist.py                             # alone
kps run -n 2 examples/keras_mnist.py                       # two workers on this machine
kps run -n 2 examples/keras_mnist.py --data fashion_mnist  # downloads the full set
"""

import argparse
import gzip
import struct
from pathlib import Path

import keras
import numpy as np
from numpy.typing import NDArray

import kps

Split = tuple[NDArray[np.generic], NDArray[np.generic]]


def read_idx(folder: Path, part: str, content: str) -> NDArray[np.uint8]:
    found = sorted(p for p in folder.glob(f"{part}-{content}[-.]idx?-ubyte*") if p.is_file())
    if not found:
        raise SystemExit(f"{folder} has no IDX file named like {part}-{content}-idx*-ubyte[.gz].")
    try:
        data = found[0].read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        if not data.startswith(b"\0\0\x08"):
            raise ValueError("it does not start like one")
        shape = struct.unpack_from(f">{data[3]}I", data, 4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error) as error:
        raise SystemExit(f"{found[0]} is not a whole IDX file of bytes: {error}.") from None


def load(source: str) -> tuple[Split, Split]:
    """The training and test sets, with pixels from 0 to 1."""
    if source == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, test = digits.images.astype("float32") / 16, np.arange(len(digits.target)) % 5 == 0
        return (images[~test], digits.target[~test]), (images[test], digits.target[test])
    if source in ("mnist", "fashion_mnist"):
        splits = getattr(keras.datasets, source).load_data()
    elif Path(source).is_dir():
        splits = [
            (read_idx(Path(source), part, "images"), read_idx(Path(source), part, "labels"))
            for part in ("train", "t10k")
        ]
    else:
        raise SystemExit(f"--data is digits, mnist, fashion_mnist or a directory, not {source!r}.")
    train_split, test_split = ((x.astype("float32") / 255, y) for x, y in splits)
    return train_split, test_split


def build_model(height: int, width: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((height, width)),
            keras.layers.Reshape((height, width, 1)),
            keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="digits", help="digits, mnist, fashion_mnist or DIR")
    parser.add_argument("--epochs", type=int, help="by default 15 for digits, else 4")
    parser.add_argument("--batch-size", type=int, default=128, help="of all workers together")
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()

    kps.distribute()
    if options.seed is not None:
        keras.utils.set_random_seed(options.seed)
    train, test = load(options.data)
    model = build_model(*train[0].shape[1:])
    model.compile(
        optimizer=keras.optimizers.Adam(0.002),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    history = model.fit(
        *train,
        validation_data=test,
        batch_size=options.batch_size,
        epochs=options.epochs or (15 if options.data == "digits" else 4),
    )
    if kps.rank() == 0:
        accuracy = history.history["val_accuracy"][-1]
        print(f"Test accuracy with {kps.size()} worker(s): {accuracy:.4f}")


if __name__ == "__main__":
    main()
