"""The public functions that serve several frameworks. Each loads only the one that it is given."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from kps.collectives.backend import not_rewritten
from kps.collectives.gradients import Options
from kps.collectives.objects import checked_name
from kps.engine.codecs import codec_of
from kps.errors import ConfigError
from kps.frontends.optional import is_tf
from kps.runtime import session
from kps.runtime.groups import Group


def DistributedOptimizer(
    optimizer: Any,
    *,
    shard_state: bool = False,
    compression: object = None,
    mode: str = "sync",
    max_staleness: int | None = None,
    overlap: str = "backward",
    sync_every: int | None = None,
    outer_optimizer: Any = None,
    name: str | None = None,
) -> Any:
    """Makes `optimizer` apply the mean of all workers' gradients.

    In Keras, each worker counts by its part of the compiled loss: its rows, unmasked positions or
    weights. In a loop of your own all count alike, unless that is a
    `kps.Loop`. The mean is taken first, so clipping, weight decay
    and loss scaling see what they would see in one process with the joined batch.

    Args:
        optimizer: Any Keras optimizer or the name of one, a `torch.optim.Optimizer`, or an Optax
            transformation. It may have state.
        shard_state: Whether each worker keeps and updates only a part of the optimizer's state.
            The result is the same, and takes less memory. It calls `kps.init()`.
        compression: One of `kps.compression`, for gradients that travel between hosts.
        mode: With `"async"`, a worker applies its own gradients, pushes the change of its weights
            and pulls the servers' weights, without waiting for the others. With `"local"`, each
            host trains on its own, and only now and then do the hosts exchange how the weights have
            changed. Nobody waits for that.
        max_staleness: In asynchronous mode, how many updates a worker may be ahead of the slowest.
            By default any number.
        overlap: With `"backward"`, gradients travel while the rest of them are computed. With
            `"forward"`, the next step also starts on the first layers while the later ones'
            gradients are still in flight. The weights are the same bits either way.
        sync_every: In local mode, the fastest host's steps between two exchanges. By default 50.
        outer_optimizer: In local mode, what applies the hosts' mean change as its gradient: a Keras
            or torch optimizer, of which only the class and settings count. By default SGD with a
            rate and a Nesterov momentum of 0.7.
        name: Needed only where threads train several models at once.

    Returns:
        `optimizer` itself. It keeps its class and its state, and is saved as a plain optimizer.
        For Optax, a new transformation with the same state.
    """
    options = options_for(name, compression, shard_state)
    if shard_state:
        session.init()  # The state must be divided before it is made.
    is_optax = all(callable(getattr(optimizer, each, None)) for each in ("init", "update"))
    home = "jax" if is_optax else "torch" if _is_torch(optimizer) else "keras"
    front = _module(f"{home}.optimizer")
    outer = outer_optimizer
    if outer is not None and not is_optax:
        home = (
            "torch"
            if _is_torch(outer) or (_is_torch(optimizer) and "keras" not in sys.modules)
            else "keras"
        )
        outer = _module(f"{home}.outer").recipe_for(outer)
    return front.distribute(optimizer, options, mode, max_staleness, overlap, sync_every, outer)


def options_for(name: str | None, compression: object, shard_state: bool) -> Options:
    if not isinstance(shard_state, bool):
        raise TypeError(f"shard_state must be True or False, but is {shard_state!r}.")
    codec = codec_of(compression)
    return Options(checked_name(name), codec=codec, weighs=True, shards_state=shard_state)


@not_rewritten
def broadcast_variables(
    variables: Any, root_rank: int = 0, *, name: str | None = None, group: Group | None = None
) -> Any:
    """Gives `variables` the root's values on every worker.

    Where they are all the weights of a Keras model, an eager call also gives it the root's
    vocabularies and bin boundaries. Random-seed state is left alone, since workers should draw
    different masks.

    Args:
        variables: Keras or TensorFlow variables, such as `model.variables`. Or PyTorch's: a module,
            its `state_dict()`, its parameters, or an optimizer. Or a pytree of JAX's arrays.
        root_rank: The worker that sends.
        name: As for `push_pull`.
        group: As for `push_pull`.

    Returns:
        For a pytree, the root's, since JAX's arrays cannot change. Otherwise None.
    """
    variables = list(variables) if isinstance(variables, Iterator) else variables
    if (jax := sys.modules.get("jax")) and any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(variables)
    ):
        return _module("jax.optimizer").broadcast_variables(variables, root_rank, name, group)
    first = next(iter(variables.values()), None) if isinstance(variables, Mapping) else variables
    while isinstance(first, list | tuple) and first:
        first = first[-1]
    has_keras = "keras" in sys.modules or "tensorflow" in sys.modules
    if _is_torch(first) or ("torch" in sys.modules and not has_keras):
        return _module("torch.variables").broadcast_variables(variables, root_rank, name, group)
    _module("keras.spreading").broadcast_variables(variables, root_rank, name=name, group=group)


def shard(data: Any) -> Any:
    """Returns this worker's part of `data`: elements `rank()`, `rank() + size()`, and so on.

    Every worker calls it, with the same data in the same order, and they check that they did. A
    dataset that is shuffled anew in each pass is divided before that shuffle.

    Args:
        data: A `tf.data.Dataset`, a `keras.utils.PyDataset`, a torch `Dataset` or `DataLoader`, an
            array, a list of rows, a pandas frame or series, or a nest of the last four. A list of
            arrays is a nest.

    Raises:
        ConfigError: The workers' data is shuffled differently, so that their parts would overlap.
    """
    if session.current().dealing:
        raise ConfigError(
            "Under kps.distribute(), fit and evaluate divide each batch among the workers, so "
            "kps.shard would divide the data twice.\n  Pass them the whole data."
        )
    _module("shards").dividing.add(session.current())
    if "torch" in sys.modules and _module("torch.sharding").takes(data):
        return _module("torch.sharding").shard(data)
    if "keras" in sys.modules and isinstance(data, sys.modules["keras"].utils.PyDataset):
        return _module("keras.sharding").shard(data)
    return _module("tensorflow.sharding" if is_tf(data, "data.Dataset") else "shards").shard(data)


def _is_torch(value: Any) -> bool:
    # On its torch back end, Keras's layers and optimizers are torch's too.
    homes = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return "torch" in homes and "keras" not in homes


def _module(name: str) -> Any:
    return importlib.import_module(f"kps.frontends.{name}")
