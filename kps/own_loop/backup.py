"""The checkpoints of a `kps.Loop`. docs/formats.md describes their format."""

import functools
import io
from collections.abc import Callable
from typing import Any

import numpy as np

from kps.checkpoint.files import LOOP_STATE, CheckpointDirectory, Manifest
from kps.checkpoint.keeper import Keeper
from kps.checkpoint.shards import OwnedParts, StoredState, slots_of
from kps.checkpoint.writer import brief
from kps.collectives import objects
from kps.engine.arrays import Array
from kps.log import logger
from kps.own_loop import trees
from kps.own_loop.progress import Where
from kps.own_loop.state import LoopState
from kps.own_loop.trees import Flat
from kps.storage.directory import open_storage


class LoopBackup(Keeper):
    """
    Attributes:
        found: Where the checkpoint is from, until the script has come there.
    """

    def __init__(self, path: str, every: int | None) -> None:
        super().__init__(CheckpointDirectory(path, open_storage(path), LOOP_STATE))
        self.every, self.has_looked = every, False
        self.found: tuple[Where, Flat] | None = None
        self._tolerated: dict[str, int] | None = None

    def begin(self, state: LoopState) -> None:
        self._open()
        self._owned, self._shards = OwnedParts(self._directory, state.shards.find), state.shards
        self._owned.begin()
        if self._tolerated is None:  # A mask may hold such values on purpose.
            self._tolerated = _count_non_finite(state)

    def restore(self, state: LoopState) -> tuple[Where, Flat] | None:
        """Returns the latest good checkpoint on all workers, if there is one."""
        read: list[Flat] = []

        def load(name: str) -> Where:
            with (
                self._directory.open(name) as (manifest, path, folder),
                np.load(path) as arrays,
                self._owned.open(folder, manifest.sharded) as stored,
            ):
                assert manifest.model and manifest.order
                readers = {key: functools.partial(arrays.__getitem__, key) for key in arrays}
                for key, (place, slot) in manifest.model.get("sharded", {}).items():
                    readers[key] = functools.partial(_whole, stored[place], slot)
                late = state.sharded_names(readers)
                leaves = {key: each if key in late else each() for key, each in readers.items()}
                state.load(
                    flat := Flat(manifest.model["outline"], manifest.model["plain"] | leaves)
                )
            for shards in state.shards.find().values():
                shards.origin, shards.is_lost = name[-8:], False
            read[:] = [state.whole() if state.shards.find() else flat]
            return Where(**manifest.order)

        if not (found := self._latest(load, everywhere=bool(state.shards.find()))):
            return None
        name, holder, where = found
        flat = objects.broadcast_object(read[0] if read else None, holder)
        if self._job.rank == 0:
            step = flat.leaves["progress/step"]
            logger.info("Resuming after %d steps, from %s/%s.", step, self._directory.path, name)
        return where, flat

    def save(self, state: LoopState, where: Where) -> None:
        """Copies the state on rank 0, and writes it in the background."""
        if self._job.rank != 0:
            return
        tolerated, flat = self._tolerated or {}, state.whole()
        spoilt = [n for n, count in _count_non_finite(state).items() if count > tolerated.get(n, 0)]
        arrays = {n: leaf for n, leaf in flat.leaves.items() if isinstance(leaf, np.ndarray)}
        plain = {name: leaf for name, leaf in flat.leaves.items() if name not in arrays}
        manifest = Manifest(
            epoch=where.epoch,
            step=max(where.step, 0),
            steps=None,
            workers=self._job.size,
            updates=state.progress.step,
            optimizers=[],
            callbacks={},
            metrics=[],
            model={"outline": flat.outline, "plain": plain},
            order=where._asdict(),
        )

        name, failure = manifest.new_name(), ""
        if state.shards.find():
            self._writer.finish()  # The write under way removes all unfinished checkpoints.
            try:
                self._make_room()
                manifest = _with_parts(manifest, state, self._owned.save(name))
            except Exception as error:  # Each file system has classes of its own.
                self._job.check()
                failure = brief(error)

        def contents() -> bytes:
            if failure:
                raise OSError(failure)
            if spoilt:
                raise ValueError(f"training has diverged, and {spoilt[0]} is not finite")
            np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
            return file.getvalue()

        if spoilt:  # So that no good state that waits its turn gives way to this.
            self._writer.finish()
        self._writer.start(functools.partial(self._write, name, manifest, contents))

    def end(self) -> None:
        self.finish_saving()
        self._writer.close(whole_job=self._job.rank == 0)

    def _check_directory(self) -> None:
        if self._shards.find():
            self._owned.check_shared()

    def _write(self, name: str, manifest: Manifest, contents: Callable[[], bytes]) -> str:
        data = contents()
        if not manifest.sharded:
            self._make_room()
        self._directory.add(name, manifest, data)
        return name


def _with_parts(manifest: Manifest, state: LoopState, record: dict[str, Any]) -> Manifest:
    slots = {int(place): slots_of(own) for place, own in record.items()}
    outline, places = state.with_slots(slots)
    model = (manifest.model or {}) | {"outline": outline, "sharded": places}
    return manifest._replace(model=model, sharded=record)


def _whole(stored: StoredState, name: str) -> Array:
    """In the form that `trees.portable` gives."""
    slot = next(slot for slot in stored.slots if slot.name == name)
    dtype = slot.dtype if slot.dtype in ("float16", "float32", "float64") else f"i{slot.itemsize}"
    return stored.read(slot, [(0, slot.nbytes)]).view(dtype).reshape(slot.shape)


def _count_non_finite(state: LoopState) -> dict[str, int]:
    """Leaves out gradients, which overflow under loss scaling, and scores such as a best loss."""
    arrays = {
        name: trees.as_numbers(leaf)
        for name, leaf in state.of_script().leaves.items()
        if getattr(leaf, "shape", ()) and not name.startswith("gradients/")
    }
    floats = {name: array for name, array in arrays.items() if "float" in array.dtype.name}
    return {name: int(a.size - np.count_nonzero(np.isfinite(a))) for name, a in floats.items()}
