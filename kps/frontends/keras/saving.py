"""Loads a saved model for distributed training."""

import os
from typing import Any

import keras

from kps.frontends.dispatch import DistributedOptimizer
from kps.frontends.keras.replica import replica_of
from kps.frontends.keras.sharded import default
from kps.frontends.keras.tables import layer  # noqa: F401 - It tells Keras of its class.

_KERAS_OPTIONS = ("custom_objects", "compile", "safe_mode")


def load_model(path: str | os.PathLike[str], **options: Any) -> Any:
    """Keras's `load_model`, with the optimizer distributed again and its state kept.

    Not a collective: it is enough for the root to load, while the others build a new model.

    Args:
        path: A `.keras` file.
        **options: Those of `keras.saving.load_model` and of `kps.DistributedOptimizer`.
    """
    for_keras = {name: options.pop(name) for name in _KERAS_OPTIONS if name in options}
    with default.wrapping(options):
        model = load_plain(path, **for_keras)
    for optimizer in replica_of(model).optimizers():
        DistributedOptimizer(optimizer, **options)
    return model


def load_plain(path: str | os.PathLike[str], **options: Any) -> Any:
    if os.fspath(path).endswith((".h5", ".hdf5")) and options.get("compile", True):
        raise ValueError(
            f"Training cannot resume from {os.fspath(path)}: Keras 3 does not restore an optimizer "
            "from a whole-model .h5 file. Save as .keras. For the weights alone, pass "
            "compile=False, or use model.load_weights for a .weights.h5 file."
        )
    model = keras.saving.load_model(path, **options)
    replica_of(model).synchronize_batch_normalization()
    return model
