"""Checks the keys in each batch of a dataset, before Keras converts the batch."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kps.frontends.keras import internals
from kps.frontends.keras.tables import keys
from kps.frontends.optional import tf


def watch(model: Any, x: Any, adapter: Any) -> None:
    """`adapter` is the object through which Keras reads `x` for `model`."""
    if isinstance(adapter, internals.ArrayAdapter):  # Arrays are checked whole, at the start.
        return
    source, handler = _WAYS[internals.BACKEND]
    source.set(adapter, functools.partial(handler, model, x, adapter, source(adapter)))


@dataclasses.dataclass
class _Checked:
    model: Any
    batches: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches:
            keys.check(self.model, _inputs_of(batch))
            yield batch


def _for_tensorflow(model: Any, _: Any, __: Any, plain: Any) -> Any:
    def passes(conversion: keys.Conversion, values: Any) -> bool:
        conversion.check(values)
        return True

    def checked(*parts: Any) -> Any:
        batch = parts if isinstance(dataset.element_spec, tuple) else parts[0]
        checks = [
            tf.numpy_function(
                functools.partial(passes, each._replace(leaf=None)), [each.leaf], bool
            )
            for each in keys.conversions(model, _inputs_of(batch))
        ]
        has_checks.append(bool(checks))
        return batch  # The checks are stateful, so they run though nothing uses their results.

    has_checks: list[bool] = []
    if not isinstance(dataset := plain(), tf.data.Dataset):
        return dataset
    watched = dataset.map(tf.autograph.experimental.do_not_convert(checked))
    return watched if any(has_checks) else dataset


def _for_jax(model: Any, _: Any, __: Any, plain: Any, super_batch: int | None = None) -> Any:
    batches = iter(_Checked(model, plain()))
    # Keras would stack them with JAX, which cuts 64-bit keys.
    return internals.stacked(batches, super_batch, np.stack) if super_batch else batches


def _for_torch(model: Any, x: Any, adapter: Any, plain: Any) -> Any:
    if (loader := plain()) is x:
        return _Checked(model, loader)
    # Any other loader is Keras's own, which converts each batch as it reads it.
    return internals.torch_loader_of(_Checked(model, internals.numpy_batches(adapter)()))


def _inputs_of(batch: Any) -> Any:
    is_tuple = isinstance(batch, tuple | list) and 1 <= len(batch) <= 3
    return keras.utils.unpack_x_y_sample_weight(batch)[0] if is_tuple else batch


_WAYS: dict[str, tuple[internals.Private, Any]] = {
    "tensorflow": (internals.tf_batches, _for_tensorflow),
    "jax": (internals.jax_batches, _for_jax),
    "torch": (internals.torch_batches, _for_torch),
}
