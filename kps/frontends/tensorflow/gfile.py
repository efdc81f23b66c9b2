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
    def names(self, folder: str = "") -> list[str]:
        try:
            return [name.rstrip("/") for name in tf.io.gfile.listdir(self._url(folder))]
        except tf.errors.NotFoundError:
            return []

    def remove(self, name: str) -> None:
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.remove(self._url(name))

    def remove_folder(self, folder: str) -> None:
        if not self.names(folder):
            with contextlib.suppress(tf.errors.OpError):
                tf.io.gfile.rmtree(self._url(folder))

    def duplicate(self, name: str, copy: str) -> None:
        tf.io.gfile.copy(self._url(name), self._url(copy), overwrite=True)

    def _open(self, name: str, mode: str) -> Any:
        if mode == "wb":
            tf.io.gfile.makedirs(self._url(name.rpartition("/")[0]))
        return tf.io.gfile.GFile(self._url(name), mode)
