"""A text model whose embedding travels as rows. It tells a class from a function by its summary.

The text is the first line of each docstring in some of Python's own modules.

kps run -n 2 examples/text_embedding.py
"""

import importlib
import inspect

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

import kps

MODULES = "argparse ast asyncio builtins decimal email.errors inspect io logging os socket typing"
VOCABULARY, WORDS = 100_000, 12


def sentences() -> dict[str, bool]:
    found = {}
    for module in map(importlib.import_module, MODULES.split()):
        for _, member in inspect.getmembers(module, callable):
            if isinstance(member.__doc__, str) and member.__doc__.strip():
                found[member.__doc__.strip().splitlines()[0]] = inspect.isclass(member)
    return found


def load() -> list[tuple[NDArray[np.generic], NDArray[np.generic]]]:
    """The training and the held-out sentences, as ids, with their labels."""
    labelled = sentences()
    words = tf.strings.split(tf.strings.lower(list(labelled))).to_tensor(shape=(None, WORDS))
    # Hashing needs no shared vocabulary. For one that does, see masked_language_model.py.
    ids = keras.layers.Hashing(VOCABULARY, mask_value="")(words).numpy()
    labels = np.array(list(labelled.values()), "float32")
    held_out = np.arange(len(ids)) % 5 == 0
    return [(ids[rows], labels[rows]) for rows in (~held_out, held_out)]


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.layers.Embedding(VOCABULARY, 16, mask_zero=True),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(1, "sigmoid"),
        ]
    )


def main() -> None:
    kps.distribute()
    (train, held_out), model = load(), build_model()
    model.compile(keras.optimizers.Adam(0.03), "bce", metrics=["accuracy"])
    history = model.fit(*train, validation_data=held_out, batch_size=32, epochs=4, verbose=2)
    if kps.rank() == 0:
        print(f"Held-out accuracy: {history.history['val_accuracy'][-1]:.4f}")


if __name__ == "__main__":
    main()
