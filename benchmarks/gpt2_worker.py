"""GPT-2's shape in Keras, on the words of a dictionary, under the one line."""

import collections
import gzip
import os
import re
import sys
import time
from typing import Any

import keras
import numpy as np

import kps
from benchmarks.chaos_worker import say

TEXT = "/usr/share/dictd/gcide.dict.dz"
WORDS, PLACES, WIDTH, BLOCKS, HEADS = 50257, 1024, 768, 12, 12
LENGTH, BATCH = 16, 12


class Words(keras.layers.Layer):
    """The table of words both embeds and scores them."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = (
            self.add_weight((rows, WIDTH), keras.initializers.RandomNormal(stddev=0.02))
            for rows in (WORDS, PLACES)
        )

    def call(self, x: Any, scores: bool = False) -> Any:
        if scores:
            return keras.ops.einsum("btw,vw->btv", x, self.words)
        return keras.ops.take(self.words, x, axis=0) + self.places[:LENGTH]


def gpt2() -> Any:
    layers, words = keras.layers, Words()
    states = words(given := keras.Input((LENGTH,), dtype="int32"))
    for _ in range(BLOCKS):
        x = layers.LayerNormalization()(states)
        states += layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x, use_causal_mask=True)
        x = layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(states))
        states += layers.Dense(WIDTH)(x)
    return keras.Model(given, words(layers.LayerNormalization()(states), scores=True))


def text(rows: int) -> Any:
    with gzip.open(TEXT, "rt", errors="replace") as file:
        words = re.findall(r"[a-z]+|[.,;]", file.read(2 << 20).lower())
    numbers = {
        w: n for n, (w, _) in enumerate(collections.Counter(words).most_common(WORDS - 1), 1)
    }
    found = np.array([numbers.get(word, 0) for word in words], "int32")
    starts = np.random.default_rng(0).integers(len(found) - LENGTH, size=rows)
    return found[starts[:, None] + np.arange(LENGTH + 1)]


def main(way: str, steps: int) -> None:
    say("pid", os.getpid())
    if way != "alone":
        kps.distribute(shard_state=way == "sharded")
    keras.utils.set_random_seed(0)
    rows, model = text(steps * BATCH), gpt2()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-4), loss)

    def report(batch: int, logs: dict[str, Any]) -> None:
        say("begin", batch, time.monotonic(), float(logs["loss"]))

    reporter = keras.callbacks.LambdaCallback(on_train_batch_end=report)
    model.fit(rows[:, :-1], rows[:, 1:], BATCH, verbose=0, callbacks=[reporter], shuffle=False)
    say("end", model.count_params(), kps.size() if way != "alone" else 1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
