"""`kps.DistributedOptimizer` and `kps.broadcast_variables` for Optax and pytrees."""

import functools
import importlib
from collections.abc import Callable, MutableMapping, MutableSequence
from typing import Any

import jax
import jax.experimental
import numpy as np

from kps.collectives import tensors
from kps.collectives.gradients import Options
from kps.collectives.guard import require_worker
from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.errors import ConfigError
from kps.frontends.jax import sharded
from kps.ops.jax import autodiff, backend
from kps.runtime import session
from kps.runtime.groups import Group
from kps.training import strategies

_NEEDS_A_LOOP = (
    "Under KPS_MIN_WORKERS an Optax loop needs kps.Loop. Without it, a lost worker's rows would be "
    "dropped for good.\n  Take the batches from kps.Loop, or unset KPS_MIN_WORKERS."
)


class _Leaf:
    """Stands for one array of the gradients, where the exchange expects its variable."""

    assign = None

    def __init__(self, name: str, gradient: Tensor) -> None:
        self.name, self.shape, self.dtype = name, gradient.shape, gradient.dtype


def distribute(transformation: Any, options: Options, *choices: Any) -> Any:
    """Returns a transformation with the same state, which first averages the gradients."""
    optax = importlib.import_module("optax")
    strategy = strategies.choose(backend, options, *choices)
    if (
        not isinstance(strategy, strategies.Synchronous)
        or not strategy.in_step
        or options.codec.is_low_rank
    ):
        raise ConfigError(
            'With Optax, kps.DistributedOptimizer has no mode, no overlap="forward" and no '
            "PowerSGD, since those keep a state between the steps."
        )
    autodiff.crossing_factor = functools.partial(_when_run, _crossing_factor)
    inner = optax.with_extra_args_support(transformation)
    known: dict[object, list[_Leaf]] = {}
    divided = sharded.Transformation(inner, options, _Leaf) if options.shards_state else None

    def init(params: Any) -> Any:
        return (divided if divided and session.has_peers() else inner).init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        require_worker()
        if "value_fn" in extra and session.has_peers():
            raise ConfigError("A line search would see only this worker's loss, so kps refuses it.")
        leaves = jax.tree.leaves([updates, state], sharded.is_part)
        values = sum(np.size(leaf) for leaf in leaves if not sharded.is_part(leaf))
        count = _when_run(functools.partial(_count, values))
        if session.has_peers() and "value" in extra:  # A schedule may follow the loss.
            weighted, weight = tensors.push_pull([extra["value"] * count, count])
            extra["value"] = weighted / weight
        if divided and sharded.parts_in(state):
            return divided.update(updates, state, params, count, extra)
        if divided and session.has_peers():
            divided.refuse_whole(updates)
        if session.has_peers():
            named, structure = jax.tree.flatten_with_path(updates)
            floats = {
                i: g
                for i, (_, g) in enumerate(named)
                if jax.dtypes.issubdtype(g.dtype, np.floating)
            }
            if any(jax.dtypes.issubdtype(g.dtype, np.complexfloating) for _, g in named):
                raise TypeError("kps averages real gradients. Split complex ones into two arrays.")
            key = structure, *((g.shape, g.dtype) for g in floats.values())
            if key not in known:
                known[key] = [
                    _Leaf(jax.tree_util.keystr(named[i][0]), g) for i, g in floats.items()
                ]
            means, _ = strategy.average(list(floats.values()), known[key], count)
            by_place = dict(zip(floats, means, strict=True))
            updates = structure.unflatten([by_place.get(i, g) for i, (_, g) in enumerate(named)])
        return inner.update(updates, state, params, **extra)

    class Distributed(optax.GradientTransformationExtraArgs):  # type: ignore[name-defined]
        whole_state = staticmethod(sharded.whole_state)

        @staticmethod
        def sharded_state(whole: Any, params: Any) -> Any:
            return (
                divided.sharded_state(whole, params) if divided and session.has_peers() else whole
            )

    return Distributed(init, update)


def broadcast_variables(tree: Any, root: int, name: str | None, group: Group | None) -> Any:
    """Returns the root's pytree. A dict or a list is also changed in place."""
    leaves, structure = jax.tree.flatten(tree, sharded.is_part)

    def is_key(leaf: Any) -> bool:
        return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )

    # Random keys stay each worker's own, as Keras's seeds do.
    arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "dtype") and not is_key(x)}
    taken = tensors.broadcast(list(arrays.values()), root, name=name, group=group)
    by_place = dict(zip(arrays, taken, strict=True))
    result = structure.unflatten([by_place.get(i, leaf) for i, leaf in enumerate(leaves)])
    if isinstance(tree, MutableMapping):
        tree.update(result)
    elif isinstance(tree, MutableSequence):
        tree[:] = result
    return result


def _when_run(number: Callable[[], Array]) -> Tensor:
    """A trace outlasts the batch that it was made for."""
    if not backend.is_tracing():
        return number()
    return jax.experimental.io_callback(number, jax.ShapeDtypeStruct((), "float32"), ordered=True)


def _crossing_factor() -> Array:
    job = session.current_if_any()
    step = job and job.own_step
    return np.array(step.crossing_factor() if step else 1, "float32")


def _count(values: int) -> Array:
    job = session.current()
    if job.own_step:
        job.own_step.trains, job.own_step.optax_values = True, values
    elif job.replay:
        raise ConfigError(_NEEDS_A_LOOP)
    return np.array(job.own_step.count if job.own_step else 1, "float32")
