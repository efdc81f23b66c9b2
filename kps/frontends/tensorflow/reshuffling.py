"""Moves a shard to before a shuffle that has a new order in each pass.

TensorFlow counts the passes inside such a shuffle. Once one worker has begun one more than the
others, if only to look at a batch, their orders differ for good, and so shards taken after it would
overlap. Taken before it, they cannot.
"""

from collections.abc import Callable
from typing import Any

from tensorflow.python.data.util import structure
from tensorflow.python.eager import context

from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.tensorflow import datasets

_CYCLE = 16  # In place of the number of cores, which differs between machines.


def is_reshuffled(dataset: Any) -> bool:
    steps = datasets.steps_of(dataset)
    return any(datasets.kind_of(s) == "Shuffle" and s._reshuffle_each_iteration for s in steps)


def cut_first(dataset: Any, cut: Callable[[Any], Any]) -> Any:
    """The same steps, on the part that `cut` takes of what enters the first such shuffle."""
    if not is_reshuffled(dataset):
        return cut(dataset)
    if hasattr(dataset, "_impl"):
        return cut_first(dataset._impl, cut)
    kind = datasets.kind_of(dataset)
    if kind not in STEPS or (kind == "Cache" and dataset._filename != ""):
        raise ConfigError(
            f"This dataset is shuffled anew in each pass, and then has a {kind} step. Its shards "
            "would overlap once one worker had looked at a batch.\n  Shard first and shuffle "
            "after, as in kps.shard(dataset).shuffle(n), or pass reshuffle_each_iteration=False."
        )
    return STEPS[kind](dataset, cut_first(dataset._input_dataset, cut))


def _traced(wrapper: Any) -> Callable[..., Any]:
    """The function as it was traced then. Python's closures may have changed since."""
    spec = wrapper._input_structure

    def call(*element: Any) -> Any:
        tensors = structure.to_tensor_list(spec, element if type(spec) is tuple else element[0])
        results = wrapper.function(*tensors)
        return structure.from_compatible_tensor_list(wrapper.output_structure, results)

    return call


def _calls(step: Any) -> Any:
    return getattr(step, "_num_parallel_calls", None)


def _batch(step: Any, source: Any, size: int = 0) -> Any:
    return source.batch(size or step._batch_size, step._drop_remainder, _calls(step))


def _padded_batch(step: Any, source: Any, size: int = 0) -> Any:
    padding = step._padded_shapes, step._padding_values
    return source.padded_batch(size or step._batch_size, *padding, step._drop_remainder)


def _map(step: Any, source: Any) -> Any:
    return source.map(_traced(step._map_func), _calls(step))


def _interleave(step: Any, source: Any) -> Any:
    cycle = _CYCLE if datasets.follows_cores(step) else int(step._cycle_length)
    lengths = cycle, int(step._block_length)
    return source.interleave(_traced(step._map_func), *lengths, _calls(step))


def shuffle(step: Any, source: Any, seeds: tuple[int, int] | None = None) -> Any:
    first, second = seeds or datasets.seeds_of(step)
    with hooks.replaced(context.context(), "_seed", first):  # Setting it would drop all kernels.
        return source.shuffle(step._buffer_size, second, step._reshuffle_each_iteration)


# Steps whose output on all the parts together is their output on the whole, but for its order and
# how it is batched. Each function makes that step again, on another source.
STEPS: dict[str, Callable[..., Any]] = {
    "Batch": _batch,
    "Cache": lambda step, source: source.cache(),
    "DenseToRagged": lambda step, source: type(step)(source, datasets.row_splits_dtype(step)),
    "Filter": lambda step, source: source.filter(_traced(step._predicate)),
    "FlatMap": lambda step, source: source.flat_map(_traced(step._map_func)),
    "Interleave": _interleave,
    "Map": _map,
    "Options": lambda step, source: source.with_options(step.options()),
    "PaddedBatch": _padded_batch,
    "ParallelBatch": _batch,
    "ParallelInterleave": _interleave,
    "ParallelMap": _map,
    "Prefetch": lambda step, source: source.prefetch(step._buffer_size),
    "Repeat": lambda step, source: source.repeat(step._count),
    "Restructured": lambda step, source: type(step)(source, step.element_spec),
    "Shuffle": shuffle,
    "Unbatch": lambda step, source: source.unbatch(),
}
