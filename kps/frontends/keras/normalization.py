"""Batch normalisation over all workers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from kps.collectives.request import Tensor
from kps.collectives.tensors import push_pull
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native
from kps.runtime import session

_Plain = keras.layers.BatchNormalization


class SyncBatchNormalization(_Plain):  # type: ignore[valid-type,misc]
    """`keras.layers.BatchNormalization`, with the statistics of all workers' batches together.

    It takes the same arguments, and costs one small exchange in each direction of a training step
    (on JAX, two forward).
    It is saved as Keras's own layer with `synchronized=True`, which `kps.load_model` turns back.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"synchronized": True})


@contextlib.contextmanager
def frozen(layers: list[Any]) -> Iterator[None]:
    """Has those layers use their moving statistics in a trial, where each row must be its own."""

    def moving(layer: Any, *_: Any) -> tuple[Tensor, ...]:
        return tuple(map(native.backend.convert, (layer.moving_mean, layer.moving_variance)))

    with contextlib.ExitStack() as stack:
        for layer in (each for each in layers if isinstance(each, _Plain)):
            stack.enter_context(internals.moments.around(layer, functools.partial(moving, layer)))
        yield


def joining(layer: Any) -> contextlib.AbstractContextManager[None]:
    """Has a plain layer take all workers' statistics for a while."""
    plain = internals.moments(type(layer))
    return internals.moments.around(layer, lambda _, *args: _joined_moments(plain, layer, *args))


def _joined_moments(plain: Any, layer: Any, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    with hooks.replaced(layer, "synchronized", False):
        mean, variance = plain(layer, inputs, mask)
    if not session.has_peers():
        return mean, variance
    cast, channels = native.backend.cast, inputs.shape[layer.axis]
    count = native.size(inputs) / channels if mask is None else ops.count_nonzero(mask)
    # In float64 the difference of squares below loses nothing that matters. On torch, `keras.ops`
    # would make that float32 again.
    own = (ops.reshape(x, [channels]) for x in (mean, variance))
    count, own_mean, own_variance = (cast(x, native.WIDE) for x in (count, *own))

    def joined(*moments: Tensor) -> list[Tensor]:
        total, *sums = push_pull([count, *(moment * count for moment in moments)], op="sum")
        return [each / (total + cast(total == 0, native.WIDE)) for each in sums]

    centre = 0 if native.WIDE == "float64" else joined(ops.stop_gradient(own_mean))[0]
    first, second = joined(own_mean - centre, own_variance + (own_mean - centre) ** 2)
    dtype = native.backend.spec(mean).dtype
    return cast(centre + first, dtype), ops.relu(cast(second - first**2, dtype))


def _init(plain: Any, layer: Any, *args: Any, synchronized: bool = False, **kwargs: Any) -> None:
    """Keras refuses that argument on these back ends, also when it loads or clones the layer."""
    plain(layer, *args, **kwargs)
    layer.synchronized = layer.synchronized or synchronized
    if synchronized and type(layer) is _Plain:
        layer.__class__ = SyncBatchNormalization


if internals.BACKEND != "tensorflow":
    hooks.patch(_Plain, "__init__", _init)
internals.moments.patch(_joined_moments, SyncBatchNormalization)
# Keras writes these two into saved files, which must open where kps is not installed.
SyncBatchNormalization.__name__ = _Plain.__name__
SyncBatchNormalization.__module__ = _Plain.__module__
