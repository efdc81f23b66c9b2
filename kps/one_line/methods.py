"""What `fit`, `evaluate` and `predict` do under `kps.distribute()`. Importing it patches them."""

import contextlib
import functools
import inspect
import os
from typing import Any

import keras

from kps import callbacks as ours
from kps.dealing import chance, setting
from kps.errors import ConfigError
from kps.frontends import arrays, hooks
from kps.frontends.keras import fit, internals, predicting
from kps.frontends.keras.dealt import parts, probing, sources
from kps.frontends.keras.replica import replica_of
from kps.one_line import files, seeding
from kps.runtime import session

_WRITERS = "CSVLogger ModelCheckpoint OrbaxCheckpoint ProgbarLogger RemoteMonitor TensorBoard"
_OLD_BACKUP = (
    "%s holds a backup of plain Keras's, which kps does not resume from.\n  Load its "
    "latest.weights.h5 with model.load_weights, pass initial_epoch to fit, and use a new "
    "backup_dir."
)


def _fit_or_evaluate(name: str, plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    given = fit.arguments(name, model, args, kwargs)
    if not setting.for_this_call() or fit.running_validation(given.get("callbacks")):
        return plain(model, *args, **kwargs)
    callbacks = given["callbacks"] = _callbacks(
        given.get("callbacks"), given.get("verbose", "auto")
    )
    with contextlib.ExitStack() as stack:
        for each in callbacks:
            if name == "fit" and isinstance(each, ours.BackupAndRestore):
                stack.enter_context(seeding.remembered_until_done(each.backup_dir))
        return plain(given.pop("model"), **given)


def _callbacks(given: Any, verbose: Any) -> list[Any]:
    given = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given
    found = list(keras.tree.flatten(given) if given else ())
    if verbose != 0 and not any(isinstance(x, keras.callbacks.ProgbarLogger) for x in found):
        found.append(keras.callbacks.ProgbarLogger())
    return [ours.MetricAverageCallback(), *map(_for_workers, found)]


def _for_workers(callback: Any) -> Any:
    if type(callback) is keras.callbacks.BackupAndRestore:
        folder, frequency = os.fspath(callback.backup_dir), callback.save_freq
        if os.path.exists(os.path.join(folder, "latest.weights.h5")):
            raise ConfigError(_OLD_BACKUP % folder)
        return ours.BackupAndRestore(
            folder, frequency, delete_checkpoint=callback.delete_checkpoint
        )
    writers = tuple(getattr(keras.callbacks, name, ()) for name in _WRITERS.split())
    return ours.OnRankZero(callback) if isinstance(callback, writers) else callback


def _predict(plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    dealing = setting.for_this_call()
    if not dealing or not session.has_peers():
        return plain(model, *args, **kwargs)
    call = inspect.signature(plain).bind(model, *args, **kwargs)
    call.apply_defaults()
    _, x, size, verbose, steps, callbacks = call.arguments.values()
    with setting.solo(), chance.kept():  # Each worker loads other batches.
        if model.built and not callbacks and not _is_stateful(model):
            own = _own_batch_size(model, x, size, steps, dealing.micro_batch_size)
            if own != 0:
                return predicting.predict(model, x, batch_size=own, verbose=verbose, steps=steps)
        return plain(model, x, size, 0 if session.rank() else verbose, steps, callbacks)


def _is_stateful(model: Any) -> bool:
    return any(getattr(layer, "stateful", False) for layer in internals.layers_of(model))


def _own_batch_size(model: Any, x: Any, size: Any, steps: Any, most: int | None) -> int | None:
    """Returns 0 where every worker is to predict all of `x`, and None for data that has batches."""
    leaves = arrays.leaves(x)
    if not all(len(getattr(leaf, "shape", ())) for leaf in leaves):
        return 0 if any(isinstance(leaf, list | tuple) for leaf in leaves) else None
    size = size or 32
    # For one batch, comparing the workers' models would take longer than the batch does.
    if steps or not leaves or arrays.length(leaves[0]) <= size:
        return 0
    if replica_of(model).tables():
        return int(size)
    data = x, None, None
    options = {"batch_size": 2, "steps_per_epoch": None, "shuffle": False, "class_weight": None}
    first = sources.source_of(data, sources.all_rows, **options).first(0)
    assert first
    example = keras.utils.unpack_x_y_sample_weight(parts.converted(first.take(0, 2)))[0]
    if probing.mixes_rows(model, example):
        return int(size)
    return int(min(-(-size // session.size()), most or size))


for _name in ("fit", "evaluate"):
    hooks.patch(keras.Model, _name, functools.partial(_fit_or_evaluate, _name))
hooks.patch(keras.Model, "predict", _predict)
files.install()
