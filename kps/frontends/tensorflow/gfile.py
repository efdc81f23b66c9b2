"""TensorFlow's own file systems, for checkpoints."""

import contextlib
import importlib.util
import warnings
from typing import Any

from kps.frontends.optional import tf
from kps.storage.directory import Remote, Storage

# tensorflow-io 0.37 is built for this TensorFlow. On later ones its import only warns.
_TENSORFLOW_OF_TFIO = "2.16."


def open_url(directory: str, scheme: str) -> Storage | None:
    if not importlib.util.find_spec("tensorflow"):
        return None
    if tf.__version__.startswith(_TENSORFLOW_OF_TFIO) and importlib.util.find_spec("tensorflow_io"):
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("tensorflow_io")  # It registers its file systems.
    return _GFile(directory) if scheme in tf.io.gfile.get_registered_schemes() else None


class _GFile(Remote):
    def names(self) -> list[str]:
        try:
            return list(tf.io.gfile.listdir(self._directory))
        except tf.errors.NotFoundError:
            return []

    def remove(self, name: str) -> None:
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.remove(f"{self._directory}/{name}")

    def _open(self, name: str, mode: str) -> Any:
        if mode == "wb":
            tf.io.gfile.makedirs(self._directory)
        return tf.io.gfile.GFile(f"{self._directory}/{name}", mode)
