"""`predict`, divided among the workers."""

import hashlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kps.collectives import objects
from kps.collectives.backend import backend_for
from kps.collectives.tensors import SEED_STATE
from kps.errors import ConfigError, PeerLostError
from kps.frontends import arrays, shards
from kps.frontends.keras import internals, layer_state, outputs
from kps.frontends.keras.backends import native
from kps.frontends.keras.sharding import PyDatasetPart
from kps.frontends.keras.tables import links
from kps.frontends.optional import is_grain, is_tf
from kps.replica import sync
from kps.runtime import encoding, session
from kps.tables import newcomers

_BATCH_SIZE = 32  # Keras's default.


@encoding.message
class _Share(NamedTuple):
    """
    Attributes:
        place: The rank and size for which it was cut.
        seen: Equal on workers that were given the same data.
        results: By the number of the first batch of each.
        failure: Whether it is a ValueError, and its text.
    """

    place: tuple[int, int]
    seen: list[Any]
    results: dict[int, Any]
    failure: tuple[bool, str] | None = None


def predict(
    model: Any,
    x: Any,
    *,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Any:
    """`model.predict`, with the batches divided among the workers.

    Every worker calls it, with the same weights and the same `x`, and gets all results in the
    order of `x`. So do not pass it what `kps.shard` returns.

    Args:
        model: A Keras model that is built.
        x: Arrays, a nest of them, a frame, a `tf.data.Dataset`, a `PyDataset`, a torch `DataLoader`
            or a generator. Each worker loads only its own batches of a `PyDataset`, or of a
            `DataLoader` with the default sampler. It reads through all of any other dataset.
        batch_size: For arrays, as in Keras. It is each worker's.
        verbose: Only rank 0 shows progress, for its own batches.
        steps: The number of batches for all workers together.
        callbacks: They see each worker's own batches.

    Raises:
        ConfigError: The workers' weights or data differ, or a layer is stateful.
    """
    options = {"batch_size": batch_size, "verbose": verbose, "callbacks": callbacks}
    if session.current().alone:
        return model.predict(x, steps=steps, **options)
    _check_model(model)
    while True:
        shares = _all_shares(model, x, steps, options)
        if [share.place for share in shares.values()] == [
            (i, len(shares)) for i in range(len(shares))
        ]:
            break
        if isinstance(x, Iterator):
            raise PeerLostError(
                "The workers changed during kps.predict, and a generator cannot be read again. "
                "Pass a dataset or arrays."
            )
    _check_data({rank: share.seen for rank, share in shares.items()})
    results = {at: each for share in shares.values() for at, each in share.results.items()}
    if not results:
        raise ValueError("kps.predict got no batch at all.")
    return outputs.joined([results[at] for at in sorted(results)])


def _all_shares(
    model: Any, x: Any, steps: int | None, options: dict[str, Any]
) -> dict[int, _Share]:
    """An error on one worker is raised on all, so that a script can catch it and go on."""
    place = session.rank(), session.size()
    if newcomers.is_outside() and links.tables_in(model):
        # It cannot read the rows. If it is let in at this call, its share makes all begin again.
        return _gathered(_Share((-1, -1), [], {}))
    try:
        own = _share(model, x, steps, options | ({"verbose": 0} if place[0] else {}))
    except Exception as error:
        failure = isinstance(error, ValueError), f"{type(error).__name__}: {error}"
        objects.survey("kps.predict", _Share(place, [], {}, failure))
        raise
    return _gathered(_Share(place, *own))


def _gathered(own: _Share) -> dict[int, _Share]:
    shares = objects.survey("kps.predict", own)
    for rank, share in shares.items():
        if share.failure:
            kind = ValueError if share.failure[0] else RuntimeError
            raise kind(f"kps.predict failed on rank {rank} with {share.failure[1]}")
    return shares


def _share(
    model: Any, x: Any, steps: int | None, options: dict[str, Any]
) -> tuple[list[Any], dict[int, Any]]:
    """The `seen` and `results` of a `_Share`."""
    part: Any
    if isinstance(x, keras.utils.PyDataset):
        if x.num_batches is None and steps is None:
            raise ValueError("This PyDataset is endless. Pass steps.")
        own = _own_batches(steps if x.num_batches is None else x.num_batches, steps)
        seen = [x.num_batches, *(arrays.fingerprints(x[0]) if x.num_batches != 0 else ())]
        part = PyDatasetPart(x, own)
    elif "torch" in sys.modules and isinstance(x, sys.modules["torch"].utils.data.DataLoader):
        from kps.frontends.torch import sharding

        if not sharding.is_in_order(x):
            return _in_turns(model, x, steps, options)
        own = _own_batches(len(x), steps)
        seen, part = [sharding.identity(x.dataset)], sharding.some_batches(x, own)
    elif isinstance(x, Iterator) or is_tf(x, "data.Dataset") or is_grain(x):
        return _in_turns(model, x, steps, options)
    else:
        rows, each = shards.length_of(x, "kps.predict"), options["batch_size"] or _BATCH_SIZE
        own, seen = _own_batches(-(-rows // each), steps), [rows, *arrays.fingerprints(x)]
        wanted = slice(own.start * each, own.stop * each)
        part = arrays.map_arrays(lambda leaf: arrays.take_rows(leaf, wanted), x)
    return seen, {own.start: outputs.packed(model.predict(part, **options))} if own else {}


def _own_batches(count: Any, steps: int | None) -> range:
    count, rank, size = (
        count if steps is None else min(count, steps),
        session.rank(),
        session.size(),
    )
    return range(-(-count * rank // size), -(-count * (rank + 1) // size))


def _in_turns(
    model: Any, batches: Iterable[Any], steps: int | None, options: dict[str, Any]
) -> tuple[list[Any], dict[int, Any]]:
    """For data that can only be read from its start."""
    if is_tf(batches, "data.Dataset") and steps is None and batches.cardinality() == -1:  # type: ignore[attr-defined]
        raise ValueError("This dataset is endless. Pass steps.")
    verbose = 1 if options["verbose"] == "auto" else options["verbose"]
    callbacks = keras.callbacks.CallbackList(
        options["callbacks"],
        add_progbar=bool(verbose),
        model=model,
        verbose=verbose,
        epochs=1,
        steps=None,
    )
    rank, size, seen = session.rank(), session.size(), hashlib.sha256()
    results: dict[int, Any] = {}
    callbacks.on_predict_begin()
    for number, batch in enumerate(itertools.islice(batches, steps)):
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        seen.update(b"|" + b"".join(map(_first_row, keras.tree.flatten(x))))
        if number % size == rank:
            callbacks.on_predict_batch_begin(len(results))
            result = model.predict_on_batch(keras.tree.map_structure(_for_backend, x))
            callbacks.on_predict_batch_end(len(results), {"outputs": result})
            results[number] = outputs.packed(result)
    callbacks.on_predict_end()
    return [seen.digest()], results


def _first_row(leaf: Any) -> bytes:
    if is_tf(leaf, "RaggedTensor", "SparseTensor"):
        return _first_row(leaf.values)
    if not getattr(leaf, "shape", None) or not hasattr(leaf, "__array__"):
        return b""
    if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        return repr(leaf[:1].tolist()).encode()
    return backend_for([leaf]).fingerprint(leaf[:1])


def _for_backend(leaf: Any) -> Any:
    is_foreign = hasattr(leaf, "numpy") and not native.backend.claims([leaf])
    return encoding.to_array(leaf) if is_foreign else leaf


def _check_model(model: Any) -> None:
    if not model.built:
        raise ValueError("kps.predict needs a model that is built, and so has its weights.")
    layers = internals.layers_of(model)
    for layer in (layer for layer in layers if getattr(layer, "stateful", False)):
        raise ConfigError(
            f"The layer {layer.name} is stateful, so its batches cannot be divided. Call "
            "model.predict on one worker."
        )
    pieces = layer_state.pieces_of(layers).values()
    own = [layer_state.digest(p) for p in pieces if not isinstance(p, layer_state.Attribute)]
    weights = sync.checksum([weight for weight in model.weights if weight.name != SEED_STATE])
    reports = objects.survey("kps.predict's comparison of models", [weights, own])
    for rank in (rank for rank, theirs in reports.items() if theirs != reports[min(reports)]):
        raise ConfigError(
            f"kps.predict needs the same model on every worker, but rank {rank} and rank "
            f"{min(reports)} differ in their weights or vocabularies.\n  Load the model on all of "
            "them, or first call kps.broadcast_variables(model.weights)."
        )


def _check_data(seen: dict[int, list[Any]]) -> None:
    first = seen[min(seen)]
    for rank, theirs in seen.items():
        if theirs[0] != first[0] or not shards.look_alike(theirs[1:], first[1:]):
            raise ConfigError(
                f"kps.predict needs the same data in the same order on every worker, but that of "
                f"rank {rank} and rank {min(seen)} differ.\n  Pass all of it, with no kps.shard, "
                f"no shuffle and no random augmentation. {shards.KERAS_LOADERS}"
            )
