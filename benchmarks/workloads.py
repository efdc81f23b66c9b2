"""The tensors that are exchanged, all float32."""

import math

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
PERIOD = 251  # Of the values in each tensor.


def resnet50() -> list[Shape]:
    """The 161 trainable tensors of ResNet-50 (He et al., 2016)."""

    def convolution(size: int, inputs: int, outputs: int) -> list[Shape]:
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    shapes, channels = convolution(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(1, channels, 4 * width)
        for _ in range(blocks):
            shapes += convolution(1, channels, width) + convolution(3, width, width)
            shapes += convolution(1, width, channels := 4 * width)
    return [*shapes, (2048, 1000), (1000,)]


def transformer(layers: int = 6, width: int = 256, words: int = 8192) -> list[Shape]:
    """An encoder whose output shares the embedding."""

    def dense(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm: list[Shape] = [(width,), (width,)]
    attention, mixing = 4 * dense(width, width), dense(width, 4 * width) + dense(4 * width, width)
    return [(words, width), *layers * (attention + norm + mixing + norm)]


SHAPES: dict[str, list[Shape]] = {
    **{f"{size} KiB": [(size << 8,)] for size in (4, 32, 256)},
    **{f"{size} MiB": [(size << 18,)] for size in (1, 2, 4, 16, 64)},
    "ResNet-50": resnet50(),
    "transformer": transformer(),
    "83 tensors": [*transformer(5, words=1024), (256, 10), (10,)],  # 17 MB.
    "100 MB": [(1_000_000,)] * 25,
    "1 GB": [(10_000_000,)] * 25,
}


def size_of(workload: str) -> int:
    return 4 * sum(map(math.prod, SHAPES[workload]))


def arrays(workload: str, factor: float) -> list[NDArray[np.float32]]:
    """Small whole numbers times `factor`, so that sums are exact in any order."""
    pattern = np.arange(PERIOD, dtype="float32") * np.float32(factor)
    return [np.resize(pattern, shape) for shape in SHAPES[workload]]
