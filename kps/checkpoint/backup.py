"""Saves the state of a `fit`, and resumes from it."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from kps.checkpoint.files import CheckpointDirectory, DamagedError, Manifest
from kps.checkpoint.keeper import Keeper
from kps.checkpoint.shards import OwnedParts, StoredState
from kps.checkpoint.tables import TableParts
from kps.checkpoint.writer import brief
from kps.collectives import objects
from kps.collectives.tensors import label_of
from kps.errors import ConfigError
from kps.log import logger
from kps.owners.moving import StateLostError
from kps.replica.interface import Callbacks, Logs, Order, Replica, Variable
from kps.replica.state import Kind, Saved, spread_shards, state_of
from kps.runtime import encoding, session
from kps.storage import parts
from kps.tables.table import surviving

_BESIDE_THE_WEIGHTS = ("layout", "callbacks", "metrics", "best weights", "outer state")


class WeightsFile(Protocol):
    """A front end's own format for a replica's weights and optimizer state."""

    def outline(self) -> dict[str, Any]:
        """Describes the model's variables as JSON, for `load` to compare."""

    def optimizer_kinds(self) -> list[str]: ...

    def layer_digests(self) -> dict[str, str]: ...

    def before_epoch_callbacks(self) -> None:
        """Notes the training weights, which those callbacks may swap for others."""

    def training_weights(self) -> contextlib.AbstractContextManager[None]: ...

    def contents(self, extras: Saved) -> bytes:
        """Returns the whole file, with the entries "best weights" and "outer state" of `extras`."""

    def load(self, path: Path, manifest: Manifest, stored: Mapping[int, StoredState]) -> Saved:
        """Returns those two entries. Raises ValueError if the checkpoint is of another model."""


@encoding.message
class Resumption(NamedTuple):
    epoch: int
    step: int
    metrics: list[Any]
    seeds: list[list[list[int]]]  # By rank.
    logs: Logs | None  # Of the last batch before the checkpoint.
    order: dict[str, Any] | None  # As `Order.order`.


class Backup(Keeper):
    """The checkpoints of one `fit`."""

    def __init__(
        self,
        directory: CheckpointDirectory,
        replica: Replica,
        callbacks: Callbacks,
        file: WeightsFile,
        *,
        each_epoch: bool,
        deletes: bool,
    ) -> None:
        super().__init__(directory)
        self.each_epoch, self._deletes, self.file = each_epoch, deletes, file
        self._replica, self._callbacks = replica, callbacks
        self._parts = TableParts(directory, replica.tables)
        self._owned = OwnedParts(directory, replica.sharded)
        self._state = state_of(replica, callbacks)
        self._trained = self._state.only(Kind.TRAINED)
        self._seeds: dict[int, Any] = {}  # By rank, as of the last `collect_seeds`.
        self._outline: dict[str, Any] = {}
        self._tolerated: dict[int, int] = {}

    def begin(self, order: Order | None) -> None:
        """Called on every worker, also on one that joins late, once the model is built."""
        self._order = order
        self._open()
        self._owned.begin()
        # Taken now, since a callback may freeze layers later and will do so again after a resume.
        self._outline = self.file.outline()
        self._note_non_finite()
        if self._replica.tables() and self._job.id:
            parts.take_chores(self._job)

    def restore(self, steps: int | None) -> Resumption | None:
        """Gives all workers and their callbacks the latest good checkpoint, if there is one."""
        with contextlib.suppress(StateLostError):  # A checkpoint may make up for that.
            spread_shards(self._replica)
        if not (found := self._latest(self._load, everywhere=bool(self._replica.sharded()))):
            return None
        name, holder, (manifest, best) = found
        self._state.load({"callbacks": manifest.callbacks, "best weights": best})
        self._trained.sync_from(holder)
        self._callbacks.make_up_best_weights(-1 if manifest.step else manifest.epoch)
        self._note_non_finite()
        step = manifest.step
        if not manifest.order:
            step = _step_now(manifest, objects.survey("the length of an epoch", steps)[0])
        if self._job.rank == 0:
            position = f"epoch {manifest.epoch + 1}, batch {step + 1}"
            logger.info("Resuming at %s, from %s/%s.", position, self._directory.path, name)
        seeds = manifest.seeds or []
        return Resumption(
            manifest.epoch, step, manifest.metrics, seeds, manifest.logs, manifest.order
        )

    def collect_seeds(self) -> None:
        """Tells rank 0 the random state of each worker, for the next save. All present call it."""
        self._seeds |= objects.survey("the seeds for a checkpoint", self._own_seeds())

    def save(self, epoch: int, step: int, steps: int | None, logs: Logs | None = None) -> None:
        """Copies the state on rank 0, and writes it in the background. It waits for any parts."""
        if self._job.rank != 0:
            return
        replica, file = self._replica, self.file
        replica.finish_update()
        saved, seeds = self._state.only(*_BESIDE_THE_WEIGHTS).save(), self._seeds
        manifest = Manifest(
            epoch=epoch,
            step=step,
            steps=steps,
            workers=self._job.size,
            updates=replica.updates(),
            optimizers=saved["layout"],
            callbacks=copy.deepcopy(saved["callbacks"]),
            metrics=[array.tolist() for array in saved["metrics"]] if step else [],
            optimizer_kinds=file.optimizer_kinds(),
            layers=file.layer_digests(),
            model=self._outline,
            order=self._order.order() if self._order else None,
            logs=_numbers_in(logs) if step and logs else None,
            seeds=[self._own_seeds(), *(seeds.get(rank, []) for rank in range(1, self._job.size))],
        )
        name = manifest.new_name()
        try:
            with file.training_weights():
                if label := self._first_non_finite(self._trained.variables()):
                    raise ValueError(f"training has diverged, and {label} is not finite")
                contents = file.contents(saved)
            inherited: list[str] = []
            if replica.tables() or replica.sharded():
                self._writer.finish()  # The write under way removes all unfinished checkpoints.
                self._make_room()
            if replica.sharded():
                manifest = manifest._replace(sharded=self._owned.save(name))
            if replica.tables():
                record, inherited = surviving(lambda: self._parts.save(name))
                manifest = manifest._replace(tables=record)
            self._writer.start(functools.partial(self._write, name, manifest, contents, inherited))
        except Exception as error:  # A layer may save itself in its own way.
            if replica.sharded():
                self._job.check()
            self._writer.finish()  # So that no good state that waits its turn gives way to this.
            self._writer.start(functools.partial(_raise, error))
            self._writer.finish()

    def conclude(self) -> None:
        """Called at the end of training. Ends the job unless its checkpoints may be let go of."""
        self.finish_saving()
        if self._job.rank == 0 and (label := self._first_non_finite(self._replica.weights())):
            kept = f"The checkpoints in {self._directory.path} are kept."
            raise self._writer.fail(
                ConfigError(f"Training has diverged, and {label} is not finite. {kept}")
            )

    def end(self, keeps: bool) -> None:
        """`keeps` is for a newcomer that passes a fit which the others have not finished."""
        try:
            # With no shared disk, another job's rank 0 may have come to use this host's directory.
            if self._deletes and not keeps and not self._writer.claim.has_rivals():
                self._directory.clear()
        except Exception as error:  # Raising would cost the script the model that it has trained.
            logger.warning("Cannot empty %s: %s.", self._directory.path, brief(error))
        self._writer.close(whole_job=self._job.rank == 0)

    def _check_directory(self) -> None:
        if self._replica.sharded():
            self._owned.check_shared()
        if self._replica.tables():
            objects.survey("the wait for the servers of tables", None)
            if self._job.rank == 0:
                self._parts.check_shared()

    def _own_seeds(self) -> Any:
        return self._state.only("seeds").save()["seeds"]

    def _write(self, name: str, manifest: Manifest, weights: bytes, inherited: list[str]) -> str:
        if not (manifest.tables or manifest.sharded):
            self._make_room()
        self._directory.add(name, manifest, weights, inherited)
        return name

    def _note_non_finite(self) -> None:
        """Counts the first values that are not finite, which a mask may hold on purpose."""
        if self._job.rank == 0 or self._job.presence:
            self._tolerated = {id(v): _count_non_finite(v) for v in self._trained.variables()}

    def _first_non_finite(self, variables: list[Variable]) -> str:
        bad = (v for v in variables if _count_non_finite(v) > self._tolerated.get(id(v), 0))
        return next((label_of(variable) or "a variable" for variable in bad), "")

    def _load(self, name: str) -> tuple[Manifest, Any]:
        with (
            self._directory.open(name) as (manifest, weights, folder),
            self._owned.open(folder, manifest.sharded) as stored,
        ):
            extras = self.file.load(weights, manifest, stored)
        self._parts.check_fit(manifest.tables)
        if self._replica.updates() != manifest.updates:  # Keras only warns.
            raise ValueError("its optimizer is not this one")
        # Formats 1 and 2 were written without this check.
        if not folder and (label := self._first_non_finite(self._trained.variables())):
            raise DamagedError(f"its {label} is not finite")
        if manifest.tables:
            self._parts.load(folder, manifest.tables)
        self._state.load(extras)
        return manifest, extras["best weights"]


def _step_now(manifest: Manifest, steps: int | None) -> int:
    """Returns the same part of the epoch, for a checkpoint that does not tell its shards."""
    if steps and manifest.steps:
        return manifest.step * steps // manifest.steps
    return manifest.step * manifest.workers // session.size()


def _count_non_finite(variable: Variable) -> int:
    if "float" not in str(variable.dtype):
        return 0
    values = variable.numpy()
    return int(np.size(values) - np.count_nonzero(np.isfinite(values)))


def _numbers_in(logs: Logs) -> Logs:
    """Returns the logs as JSON, without those that are not numbers."""
    nested = {name: _numbers_in(dict(v)) for name, v in logs.items() if isinstance(v, Mapping)}
    arrays = {name: encoding.to_array(v) for name, v in logs.items() if name not in nested}
    numbers = {name: a for name, a in arrays.items() if a.dtype.kind not in "OSUTc"}
    return nested | {name: a.astype(float).tolist() for name, a in numbers.items()}


def _raise(error: Exception) -> str:
    raise error
