"""What holds while a model computes on only some rows of a batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kps.collectives.request import Tensor
from kps.collectives.tensors import SEED_STATE
from kps.frontends.keras import internals, normalization
from kps.frontends.keras.backends import native as keras_native
from kps.frontends.keras.dealt.backends import native

backend = keras_native.backend


class Region:
    """The layers of a model that is built, as far as they look beyond a row."""

    def __init__(self, model: Any) -> None:
        self.seeds = [variable for variable in model.variables if variable.name == SEED_STATE]
        if internals.BACKEND != "jax":  # There a step cannot draw from it.
            self.seeds.append(internals.global_seed())
        layers = internals.layers_of(model)
        self.batch_norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]

    @contextlib.contextmanager
    def drawing_apart(self, salt: Tensor, advance: int = 0) -> Iterator[None]:
        """Gives these rows draws of their own, and leaves the seeds the same on all workers.

        Args:
            salt: An integer that is another for each step and first row.
            advance: How many draws further the seeds are afterwards.
        """
        before: list[Tensor] = list(map(backend.convert, self.seeds))
        shift = self.seeds and backend.cast(salt * np.array([1, 0], "int32"), self.seeds[0].dtype)
        for seed, value in zip(self.seeds, before, strict=True):
            seed.assign(value + shift)
        try:
            with native.drawing_apart(salt):
                yield
        finally:
            for seed, value in zip(self.seeds, before, strict=True):
                after = (
                    value + backend.cast(np.array([0, advance]), seed.dtype) if advance else value
                )
                seed.assign(after)

    def join_statistics(self, stack: contextlib.ExitStack) -> None:
        """Has batch normalisation see all workers' rows."""
        for layer in self.batch_norms:
            if not isinstance(layer, normalization.SyncBatchNormalization):
                stack.enter_context(normalization.joining(layer))
