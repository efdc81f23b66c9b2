"""Two real tasks that are small enough for four workers on two cores."""

import functools
import gzip
import runpy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.crew import ROOT
from benchmarks.training import FASHION_MNIST

_TEXT = "/usr/share/dictd/gcide.dict.dz"
_LETTERS, _LENGTH, _WIDTH = 96, 32, 128
Split = tuple[Any, Any]


class Task(NamedTuple):
    """
    Attributes:
        batch: On each worker.
        goal: From the synchronous run's score, what counts as reaching it.
    """

    title: str
    data: Callable[[], tuple[Split, Split]]
    network: Callable[[], Any]
    steps: int
    warm_up: int
    batch: int
    rate: float
    by_loss: bool
    goal: Callable[[float], float]

    def score(self, model: Any, test: Split) -> float:
        loss, accuracy = model.evaluate(*test, batch_size=250, verbose=0)
        return float(loss if self.by_loss else 100 * accuracy)


@functools.cache
def _images() -> tuple[Split, Split]:
    train, test = runpy.run_path(str(ROOT / "examples" / "keras_mnist.py"))["load"](FASHION_MNIST)
    return train, test


def image_network() -> Any:
    """The example's, with strides for pooling, so that the link is the limit and not the cores."""
    import keras

    return keras.Sequential(
        [
            keras.Input((28, 28)),
            keras.layers.Reshape((28, 28, 1)),
            keras.layers.Conv2D(16, 3, strides=2, padding="same", activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )


@functools.cache
def _text() -> tuple[Split, Split]:
    """Pieces of a dictionary that do not overlap, and each one's next characters."""
    with gzip.open(_TEXT) as file:
        letters = np.frombuffer(b" ".join(file.read(8 << 20).split()), "uint8")
    rows = letters[: len(letters) // (_LENGTH + 1) * (_LENGTH + 1)].reshape(-1, _LENGTH + 1)
    rows = np.random.default_rng(0).permutation(rows).astype("int32").clip(32, 127) - 32
    train, test = rows[2000:], rows[:2000]
    return (train[:, :-1], train[:, 1:]), (test[:, :-1], test[:, 1:])


def _transformer() -> Any:
    import keras
    from keras import layers

    class Placed(layers.Layer):
        def build(self, shape: Any) -> None:
            self.places = self.add_weight(shape=shape[1:], initializer="uniform")

        def call(self, x: Any) -> Any:
            return x + self.places

    def normed(x: Any) -> Any:
        return layers.LayerNormalization(center=False)(x)

    letters = keras.Input((_LENGTH,), dtype="int32")
    x = Placed()(layers.Embedding(_LETTERS, _WIDTH)(letters))
    for _ in range(2):
        attend, y = layers.MultiHeadAttention(4, _WIDTH // 4, use_bias=False), normed(x)
        x += attend(y, y, use_causal_mask=True)
        hidden = layers.Dense(4 * _WIDTH, "relu", use_bias=False)(normed(x))
        x += layers.Dense(_WIDTH, use_bias=False)(hidden)
    return keras.Model(letters, layers.Dense(_LETTERS, "softmax")(normed(x)))


TASKS = {
    "images": Task(
        "Fashion-MNIST: test accuracy, %",
        _images,
        image_network,
        1170,
        0,
        64,
        0.004,
        False,
        lambda s: s - 0.5,
    ),
    "text": Task(
        "A transformer on text: validation loss",
        _text,
        _transformer,
        4000,
        100,
        4,
        0.002,
        True,
        lambda s: s * 1.02,
    ),
}
