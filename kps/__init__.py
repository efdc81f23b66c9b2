"""Train Keras 3 models on many machines, through parameter servers."""

import importlib
from typing import TYPE_CHECKING, Any

from kps.cluster.resolver import ClusterResolver
from kps.errors import ConfigError, DeadlineError, KpsError, MismatchError, PeerLostError
from kps.runtime import imports
from kps.runtime.asking import size
from kps.runtime.session import init, local_rank, local_size, rank, role, shutdown, stats
from kps.version import VERSION

if TYPE_CHECKING:
    from kps import callbacks, compression, layers
    from kps.cli.launching import launch
    from kps.collectives.groups import group
    from kps.collectives.objects import allgather_object, barrier, broadcast_object
    from kps.collectives.scattering import alltoall, reducescatter
    from kps.collectives.tensors import allgather, broadcast, push_pull
    from kps.frontends.dispatch import DistributedOptimizer, broadcast_variables, shard
    from kps.frontends.keras.adapting import adapt
    from kps.frontends.keras.predicting import predict
    from kps.frontends.keras.saving import load_model
    from kps.frontends.keras.tape import DistributedGradientTape
    from kps.one_line import distribute
    from kps.own_loop import Loop

__version__ = VERSION
imports.follow("keras", "kps.frontends.all_layers")  # A script may make layers before `init`.

__all__ = [
    "ClusterResolver",
    "ConfigError",
    "DeadlineError",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "KpsError",
    "Loop",
    "MismatchError",
    "PeerLostError",
    "adapt",
    "allgather",
    "allgather_object",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "compression",
    "distribute",
    "group",
    "init",
    "launch",
    "layers",
    "load_model",
    "local_rank",
    "local_size",
    "predict",
    "push_pull",
    "rank",
    "reducescatter",
    "role",
    "shard",
    "shutdown",
    "size",
    "stats",
]

# These load on first use, so that a ps task never imports TensorFlow or NumPy.
_SUBMODULES = ("callbacks", "compression", "layers")
_HOMES = {
    "DistributedGradientTape": "frontends.keras.tape",
    "DistributedOptimizer": "frontends.dispatch",
    "Loop": "own_loop",
    "adapt": "frontends.keras.adapting",
    "allgather": "collectives.tensors",
    "allgather_object": "collectives.objects",
    "alltoall": "collectives.scattering",
    "barrier": "collectives.objects",
    "broadcast": "collectives.tensors",
    "broadcast_object": "collectives.objects",
    "broadcast_variables": "frontends.dispatch",
    "distribute": "one_line",
    "group": "collectives.groups",
    "launch": "cli.launching",
    "load_model": "frontends.keras.saving",
    "predict": "frontends.keras.predicting",
    "push_pull": "collectives.tensors",
    "reducescatter": "collectives.scattering",
    "shard": "frontends.dispatch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"kps.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'kps' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"kps.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
