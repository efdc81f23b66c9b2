"""Runs kps under Ray Train, which sets TF_CONFIG. Needs `pip install 'ray[train]'`.

python examples/ray_train.py
"""

import keras
import ray.train
from ray.train.tensorflow import TensorflowTrainer
from sklearn.datasets import load_digits

import kps


def train() -> None:
    kps.distribute()
    x, y = load_digits(return_X_y=True)
    model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
    optimizer = keras.optimizers.Adam(0.01)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x / 16, y, batch_size=64, epochs=8, verbose=0)
    if kps.rank() == 0:
        print(f"Accuracy with {kps.size()} workers: {history.history['accuracy'][-1]:.4f}")
    kps.shutdown()  # Ray ends its workers without running Python's exit handlers.


if __name__ == "__main__":
    TensorflowTrainer(train, scaling_config=ray.train.ScalingConfig(num_workers=2)).fit()
