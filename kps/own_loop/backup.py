"""The checkpoints of a `kps.Loop`. docs/formats.md describes their format."""

import functools
import io
from collections.abc import Callable

import numpy as np

from kps.checkpoint.files import LOOP_STATE, CheckpointDirectory, Manifest
from kps.checkpoint.keeper import Keeper
from kps.collectives import objects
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
        if self._tolerated is None:  # A mask may hold such values on purpose.
            self._tolerated = _count_non_finite(state)

    def restore(self, state: LoopState) -> tuple[Where, Flat] | None:
        """Returns the latest good checkpoint on all workers, if there is one."""
        read: list[Flat] = []

        def load(name: str) -> Where:
            with self._directory.open(name) as (manifest, path, _), np.load(path) as arrays:
                assert manifest.model and manifest.order
                flat = Flat(manifest.model["outline"], manifest.model["plain"] | dict(arrays))
            state.load(flat)
            read[:] = [flat]
            return Where(**manifest.order)

        if not (found := self._latest(load, everywhere=False)):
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

        def contents() -> bytes:
            if spoilt:
                raise ValueError(f"training has diverged, and {spoilt[0]} is not finite")
            np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
            return file.getvalue()

        if spoilt:  # So that no good state that waits its turn gives way to this.
            self._writer.finish()
        self._writer.start(functools.partial(self._write, manifest, contents))

    def end(self) -> None:
        self.finish_saving()
        self._writer.close(whole_job=self._job.rank == 0)

    def _write(self, manifest: Manifest, contents: Callable[[], bytes]) -> str:
        data, name = contents(), manifest.new_name()
        self._make_room()
        self._directory.add(name, manifest, data)
        return name


def _count_non_finite(state: LoopState) -> dict[str, int]:
    """Leaves out gradients, which overflow under loss scaling, and scores such as a best loss."""
    arrays = {
        name: trees.as_numbers(leaf)
        for name, leaf in state.of_script().leaves.items()
        if getattr(leaf, "shape", ()) and not name.startswith("gradients/")
    }
    floats = {name: array for name, array in arrays.items() if "float" in array.dtype.name}
    return {name: int(a.size - np.count_nonzero(np.isfinite(a))) for name, a in floats.items()}
