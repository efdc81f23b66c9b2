"""Looks into a `tf.data.Dataset`, without reading through it."""

import os
from collections.abc import Iterator
from typing import Any

from kps.frontends.arrays import fingerprints
from kps.frontends.optional import is_tf, tf

# Steps that pass on every element of their input, whatever the worker.
_KEEP_ALL = {"Shuffle", "Batch", "ParallelBatch", "PaddedBatch", "Prefetch", "Cache", "Repeat"}
_KEEP_ALL |= {"Options", "Map", "ParallelMap", "TensorSlice"}


def steps_of(dataset: Any) -> Iterator[Any]:
    """The dataset and all that it is made from."""
    yield dataset
    for source in sources_of(dataset):
        yield from steps_of(source)


def sources_of(step: Any) -> list[Any]:
    """A reader of files wraps the steps that it is made of."""
    return [step._impl] if hasattr(step, "_impl") else list(step._inputs())


def kind_of(step: Any) -> str:
    return type(step).__name__.strip("_").removesuffix("Dataset")


def seeds_of(step: Any) -> tuple[int, int]:
    """Returns a random step's global seed and its own. Both are 0 if it has none."""
    return int(step._seed), int(step._seed2)


def seeds_in(dataset: Any) -> list[tuple[int, int]]:
    kinds = ("Shuffle", "ShuffleAndRepeat", "Random")
    return [seeds_of(step) for step in steps_of(dataset) if kind_of(step) in kinds]


def follows_cores(step: Any) -> bool:
    """Returns whether it interleaves as many sources as the process has cores."""
    return "Interleave" in kind_of(step) and int(getattr(step, "_cycle_length", 1)) < 0


def cores_behind(dataset: Any) -> int:
    """Returns the number of cores if the dataset's order depends on it, and otherwise 0."""
    return len(os.sched_getaffinity(0)) if any(map(follows_cores, steps_of(dataset))) else 0


def reshuffles_while_read(dataset: Any) -> bool:
    """Returns whether a later pass's order may depend on how much of this one is read."""
    inputs = sources_of(dataset)
    is_shuffled = any(kind_of(step) == "Shuffle" for each in inputs for step in steps_of(each))
    reopens = kind_of(dataset) in ("Repeat", "Cache", "Concatenate")
    return (is_shuffled and reopens) or any(map(reshuffles_while_read, inputs))


def source_arrays(dataset: Any) -> list[Any]:
    """Returns the arrays that the dataset slices. Of paths, only the file names count."""
    slices = (step for step in steps_of(dataset) if kind_of(step) == "TensorSlice")
    return [_without_folders(array) for step in slices for array in _arrays_of(step)]


def source_fingerprints(dataset: Any) -> list[str]:
    return fingerprints(source_arrays(dataset))


def _arrays_of(step: Any) -> list[Any]:
    """What it slices. TensorFlow keeps ragged and sparse tensors encoded."""
    from tensorflow.python.data.util import structure

    specs = [spec._batch(None) for spec in tf.nest.flatten(step.element_spec)]
    arrays = structure.from_compatible_tensor_list(tuple(specs), step._tensors)
    return [getattr(a, "flat_values", getattr(a, "values", a)) for a in arrays if a is not None]


def row_splits_dtype(dataset: Any) -> Any:
    ragged = (
        s for s in tf.nest.flatten(dataset.element_spec) if isinstance(s, tf.RaggedTensorSpec)
    )
    return next((spec.row_splits_dtype for spec in ragged), tf.int64)


def _without_folders(array: Any) -> Any:
    # Hosts may keep the same files in different places.
    return tf.strings.regex_replace(array, "^.*/", "") if array.dtype == tf.string else array


def identity_of(data: Any) -> list[str]:
    """Equal on workers that read the same examples in any order. Empty where that is unknown."""
    if is_tf(data, "data.Dataset"):
        steps = list(steps_of(data))
        whole = all(kind_of(step) in _KEEP_ALL for step in steps)
        found = fingerprints(_arrays_of(steps[-1])) if whole else []
    else:
        found = fingerprints(data)
    return found if any(found) else []
