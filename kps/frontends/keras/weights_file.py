"""The weights file of a checkpoint, and whether a checkpoint is of this model and optimizer."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from kps.checkpoint.files import Manifest
from kps.checkpoint.shards import StoredState
from kps.dealing import setting
from kps.frontends.keras import layer_state, outline
from kps.frontends.keras.callback_state import running
from kps.frontends.keras.in_memory import saved_in_memory
from kps.frontends.keras.optimizer import innermost
from kps.frontends.keras.replica import KerasReplica
from kps.frontends.keras.sharded import files
from kps.frontends.keras.sharded.slots import whole_shape
from kps.frontends.keras.tables import saving
from kps.replica import sync
from kps.replica.state import Saved

# Keras does not look at these groups.
_BEST, _OUTER, _UNLISTED = "kps_best_weights", "kps_outer_state", "kps_optimizer_state"


class KerasWeightsFile:
    """The `WeightsFile` of `kps.checkpoint.backup`."""

    def __init__(self, replica: KerasReplica, callbacks: Iterable[Any]) -> None:
        self._replica, self._model, self._callbacks = replica, replica.model, callbacks
        self._unswapped: sync.Snapshot = []

    def outline(self) -> outline.Outline:
        return outline.outline_of(self._model)

    def optimizer_kinds(self) -> list[str]:
        """Names each optimizer's class and slots, since Keras loads any state of those shapes."""
        kinds = []
        for optimizer in self._replica.optimizers():
            classes = dict.fromkeys(type(each).__name__ for each in _parts(optimizer))
            slots = (v.name.rpartition("_")[2] for v in optimizer.variables if whole_shape(v))
            kinds.append(f"{' of '.join(classes)}({', '.join(dict.fromkeys(slots))})")
        return kinds

    def layer_digests(self) -> dict[str, str]:
        """Covers what the weights were trained with but their file lacks, such as vocabularies."""
        pieces = layer_state.pieces_of(self._replica.layers()).items()
        kept = ((key, p) for key, p in pieces if not isinstance(p, layer_state.Attribute))
        return {key: layer_state.digest(piece) for key, piece in kept}

    def before_epoch_callbacks(self) -> None:
        kind = keras.callbacks.SwapEMAWeights
        if any(isinstance(c, kind) and c.swap_on_epoch for c in running(self._callbacks)):
            averages = [v for v in self._replica.optimizer_state() if v.name.endswith("average")]
            self._unswapped = sync.snapshot(self._model.trainable_weights + averages)

    @contextlib.contextmanager
    def training_weights(self) -> Iterator[None]:
        earlier, self._unswapped = self._unswapped, []
        present = sync.snapshot([variable for variable, _ in earlier])
        try:
            sync.restore(earlier)
            yield
        finally:
            sync.restore(present)

    def contents(self, extras: Saved) -> bytes:
        best, outer = extras["best weights"], extras["outer state"]
        with saving.without_rows(), files.without_slots():
            memory = saved_in_memory(self._model)
        unlisted = [variable.numpy() for variable in self._replica.unlisted_state()]
        if best or outer or unlisted:
            with h5py.File(memory, "a") as file:
                file.create_group(_UNLISTED).update(_numbered(unlisted))
                for number, arrays in enumerate(outer):
                    file.create_group(f"{_OUTER}/{number}").update(_numbered(arrays))
                for name, arrays in best.items():
                    for i, array in enumerate(arrays):  # As bytes, since HDF5 has no bfloat16.
                        file[f"{_BEST}/{name}/{i}"] = np.frombuffer(array.tobytes(), "uint8")
        return memory.getvalue()

    def load(self, path: Path, manifest: Manifest, stored: Mapping[int, StoredState]) -> Saved:
        if manifest.model:
            outline.check_same(manifest.model, self.outline())
        self._replica.build_optimizers([manifest.optimizers])
        self._check_fit(path, manifest)
        optimizers = list(map(innermost, self._replica.optimizers()))
        slots = files.slots_from(stored, optimizers, self._replica.sharded())
        with saving.without_rows(), setting.solo(), slots:
            self._model.load_weights(str(path))
        with h5py.File(path, "r") as file:
            best = {
                name: [
                    group[str(i)][()].view(weight.dtype).reshape(weight.shape)
                    for i, weight in enumerate(self._model.weights)
                ]
                for name, group in file.get(_BEST, {}).items()
            }
            unlisted = (each[()] for each in _in_order(file.get(_UNLISTED, {})))
            sync.restore(list(zip(self._replica.unlisted_state(), unlisted, strict=False)))
            groups = _in_order(file.get(_OUTER, {}))
            outer = [[np.asarray(each[()]) for each in _in_order(group)] for group in groups]
        return {"best weights": best, "outer state": outer}

    def _check_fit(self, path: Path, manifest: Manifest) -> None:
        own, saved = self.optimizer_kinds(), manifest.optimizer_kinds
        if saved is None:
            saved = _other_kinds(self._replica, path) or own
        if saved != own:
            theirs, ours = ", ".join(saved), ", ".join(own)
            raise ValueError(f"it was trained with the optimizer {theirs}, and this is {ours}")
        layouts = zip(manifest.optimizers, self._replica.optimizer_layout(), strict=False)
        if any(then and now and then != now for then, now in layouts):
            raise ValueError("its optimizer trained other variables, as if a layer was frozen")
        pieces = layer_state.pieces_of(self._replica.layers())
        for key, digest in self.layer_digests().items():
            if (manifest.layers or {}).get(key, digest) != digest:
                raise ValueError(f"it differs in the {pieces[key].name}")


def _numbered(items: list[Any]) -> dict[str, Any]:
    return {str(i): item for i, item in enumerate(items)}


def _in_order(group: Any) -> list[Any]:
    return [group[str(i)] for i in range(len(group))]


def _parts(optimizer: Any) -> list[Any]:
    inner = innermost(optimizer)
    return [optimizer, inner, *getattr(inner, "optimizers", ())]


def _other_kinds(replica: KerasReplica, path: Path) -> list[str]:
    """Returns Keras's optimizers that a file of format 1 names, and that the model lacks."""
    names = set()

    def note(place: str, item: Any) -> None:
        if "optimizer" in place:
            names.add(_stem(str(item.attrs.get("name", ""))))

    with h5py.File(path, "r") as file:
        file.visititems(note)
    for part in (part for optimizer in replica.optimizers() for part in _parts(optimizer)):
        names -= {_stem(part.name), _stem(type(part).__name__)}
    return [name for name in vars(keras.optimizers) if name[0].isupper() and _stem(name) in names]


def _stem(name: str) -> str:
    return re.sub(r"[\d_]", "", name.lower())
