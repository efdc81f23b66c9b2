"""`kps.distribute()`: the one line that converts a single-process Keras script."""

import numbers
from typing import Any

from kps.dealing.setting import Dealing
from kps.errors import ConfigError
from kps.frontends.dispatch import options_for
from kps.one_line import seeding
from kps.ops.numpy import backend
from kps.owners import asking
from kps.runtime import imports, session
from kps.training import strategies

_OPTIONS = (
    "shard_state",
    "compression",
    "mode",
    "max_staleness",
    "overlap",
    "sync_every",
    "outer_optimizer",
)


def distribute(*, micro_batch_size: int | None = None, **optimizer_options: Any) -> None:
    """Makes a single-process Keras script act as one process on all workers.

    Put it at the top of the script. It calls `kps.init()`. From then on `fit`, `evaluate` and
    `predict` take the whole data and the whole job's `batch_size`, and each worker computes its
    rows of each batch. Files are written once, and a script with no seed gets one.

    Args:
        micro_batch_size: Cuts each batch into pieces of so many rows, which a worker computes in
            turn. Dropout and batch normalisation then follow the pieces, so the result and each
            worker's memory do not depend on the number of workers.
        **optimizer_options: Those of `kps.DistributedOptimizer`, for every optimizer.
    """
    size = micro_batch_size
    is_whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    if size is not None and not (is_whole and size > 0):
        raise ValueError(
            f"micro_batch_size must be None or a whole number from 1, but is {size!r}."
        )
    for name in optimizer_options.keys() - set(_OPTIONS):
        raise TypeError(
            f"kps.distribute has no option {name!r}. It takes micro_batch_size, "
            f"{', '.join(_OPTIONS)}. For a setting, call kps.init({name}=...) before it."
        )
    if size and optimizer_options.get("mode", "sync") != "sync":
        raise ValueError("micro_batch_size is for workers that make their steps together.")
    choices = dict(optimizer_options)
    options = options_for(None, choices.pop("compression", None), choices.pop("shard_state", False))
    strategies.choose(backend, options, **choices)
    session.init()
    job, size = session.current(), size and int(size)
    if job.dealing and (job.dealing.micro_batch_size, job.dealing.optimizer_options) != (
        size,
        optimizer_options,
    ):
        raise ConfigError("kps.distribute() has been called with other arguments. Call it once.")
    if job.dealing or job.forked:
        return
    job.dealing = Dealing(
        size, optimizer_options, seeding.seed_script(repr((size, sorted(optimizer_options))))
    )
    imports.follow("keras", "kps.one_line.methods")
    if options.shards_state:
        asking.enrol()
        imports.follow("keras", "kps.one_line.sharded")
