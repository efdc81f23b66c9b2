"""Saves the state of a `fit`, and finds the latest one among all workers' disks."""

import contextlib
import copy
import functools
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kps.checkpoint.files import DamagedError, Manifest, Shelf, age_of
from kps.checkpoint.tables import TableParts
from kps.checkpoint.writer import writer_for
from kps.collectives import objects
from kps.errors import ConfigError, PeerLostError
from kps.local.rounds import OuterState, rounds_of
from kps.log import logger
from kps.replica import sync
from kps.replica.interface import BestWeights, Callbacks, Replica
from kps.runtime import encoding, session
from kps.tables import table as tables


class WeightsFile(Protocol):
    """A front end's own format for a replica's weights and optimizer state."""

    def optimizer_kinds(self) -> list[str]: ...

    def layer_digests(self) -> dict[str, str]: ...

    def before_epoch_callbacks(self) -> None:
        """They may swap the training weights for others, which are not the ones to save."""

    def training_weights(self) -> contextlib.AbstractContextManager[None]: ...

    def contents(self, best: BestWeights, outer: OuterState) -> bytes:
        """The whole file."""

    def load(self, path: Path, manifest: Manifest) -> BestWeights:
        """Raises ValueError if it is of another model."""

    def outer_state(self, path: Path) -> OuterState:
        """Empty unless it was saved in local mode."""


@encoding.message
class Resumption(NamedTuple):
    epoch: int
    step: int
    metrics: list[Any]


@encoding.message
class _Offer(NamedTuple):
    names: list[str]
    steps: int | None


class Backup:
    def __init__(
        self,
        shelf: Shelf,
        replica: Replica,
        callbacks: Callbacks,
        file: WeightsFile,
        *,
        each_epoch: bool,
        deletes: bool,
    ) -> None:
        self.each_epoch, self._deletes, self.file = each_epoch, deletes, file
        self._shelf, self._replica, self._callbacks = shelf, replica, callbacks
        self._writer = writer_for(shelf.directory, session.current().settings.stall_timeout)
        self._parts = TableParts(shelf, replica.tables)

    def save(self, epoch: int, step: int, steps: int | None) -> None:
        """Rank 0 copies the state, and writes that in the background. It waits for the tables."""
        if session.rank() != 0:
            return
        replica, file = self._replica, self.file
        replica.finish_update()
        manifest = Manifest(
            epoch=epoch,
            step=step,
            steps=steps,
            workers=session.size(),
            updates=replica.updates(),
            optimizers=replica.optimizer_layout(),
            callbacks=copy.deepcopy(self._callbacks.states()),
            metrics=[v.numpy().tolist() for v in replica.metric_state()] if step else [],
            optimizer_kinds=file.optimizer_kinds(),
            layers=file.layer_digests(),
        )
        best, rounds = self._callbacks.best_weights(), rounds_of(replica)
        try:
            with file.training_weights():
                contents, name = file.contents(best, rounds.outer_state() if rounds else []), ""
            if replica.tables():
                self.finish_saving()  # It removes the files that no manifest names.
                self._shelf.tidy()
                manifest = manifest._replace(tables=self._parts.save(name := manifest.new_name()))
            self._writer.start(functools.partial(self._write, manifest, contents, name))
        except Exception as error:  # A layer may save itself in its own way.
            self._writer.start(functools.partial(self._report, _brief(repr(error))))

    def finish_saving(self) -> str:
        """Returns a sentence on how the last save went."""
        return self._writer.finish()

    def restore(self, steps: int | None) -> Resumption | None:
        """Gives all workers and their callbacks the latest good checkpoint, if there is one."""
        shelf, replica, job = self._shelf, self._replica, session.current()
        self.finish_saving()
        try:
            own = shelf.names()
            if replica.tables():
                tables.serve_parts()
                objects.survey("the wait for the servers of tables", None)
            if job.rank == 0 and replica.tables():
                self._parts.check_shared()
            elif job.rank == 0 and not own:
                with shelf.probe():
                    pass
        except PeerLostError:
            raise
        except Exception as error:
            problem = f"{job.name} cannot use {shelf.directory}: {_brief(error)}."
            raise job.fail(ConfigError(problem)) from error
        offers = objects.survey("the search for checkpoints", _Offer(own, steps))
        holders = {name: rank for rank in reversed(offers) for name in offers[rank].names}
        for name in sorted(holders, key=lambda name: (age_of(name), name), reverse=True):
            loaded = self._load(name) if job.rank == holders[name] else None
            if not (loaded := objects.survey("loading a checkpoint", loaded)[holders[name]]):
                shelf.damaged.add(name)
                continue
            manifest, best = loaded
            replica.build_optimizers([manifest.optimizers])
            sync.spread(sync.state(replica), holders[name])
            self._callbacks.set_states(manifest.callbacks)
            self._callbacks.set_best_weights(best, -1 if manifest.step else manifest.epoch)
            step = _step_now(manifest, offers[0].steps)
            if job.rank == 0:
                position = f"epoch {manifest.epoch + 1}, batch {step + 1}"
                logger.info("Resuming at %s, from %s/%s.", position, shelf.directory, name)
            return Resumption(manifest.epoch, step, manifest.metrics)
        if holders:
            advice = "To train from the start, move them away."
            raise job.fail(
                ConfigError(f"Every checkpoint in {shelf.directory} is damaged. {advice}")
            )
        return None

    def end(self) -> None:
        if not self._deletes:
            return
        try:
            self._shelf.clear()
        except Exception as error:
            logger.warning("Cannot empty %s: %s.", self._shelf.directory, _brief(error))

    def _write(self, manifest: Manifest, weights: bytes, name: str) -> str:
        try:
            return f"Saved {self._shelf.directory}/{self._shelf.add(manifest, weights, name)}."
        except Exception as error:  # Each file system has classes of its own.
            return self._report(_brief(error))

    def _report(self, why: str) -> str:
        failure = f"Cannot save a checkpoint in {self._shelf.directory}: {why}."
        logger.error("%s Earlier ones are kept.", failure)
        return failure

    def _load(self, name: str) -> tuple[Manifest, BestWeights] | None:
        where = f"{self._shelf.directory}/{name}"
        try:
            with self._shelf.open(name) as (manifest, weights):
                self._parts.check_fit(manifest.tables)
                self._replica.build_optimizers([manifest.optimizers])
                best = self.file.load(weights, manifest)
                if (rounds := rounds_of(self._replica)) and (
                    outer := self.file.outer_state(weights)
                ):
                    rounds.load_outer_state(outer)
            if self._replica.updates() != manifest.updates:  # Keras only warns.
                raise ValueError("its optimizer is not this one")
            if manifest.tables:
                self._parts.load(manifest.tables)
        except PeerLostError:
            raise
        except DamagedError as damage:
            logger.warning("%s is damaged: %s. Trying the one before it.", where, damage)
            return None
        except ConfigError as error:
            raise session.current().fail(error) from None
        except ValueError as error:
            problem = (
                f"{where} does not fit this model: {_brief(error)}.\n"
                "  Its files are kept. Use another backup_dir."
            )
            raise session.current().fail(ConfigError(problem)) from error
        except Exception as error:  # It may be good, so an older one must not take its place.
            problem = (
                f"{session.current().name} cannot read {where}: {_brief(error)}.\n"
                "  Its files are kept. Make them readable, or move them away."
            )
            raise session.current().fail(ConfigError(problem)) from error
        return manifest, best


def _step_now(manifest: Manifest, steps: int | None) -> int:
    """The same part of the epoch, though it may have more or fewer batches now."""
    if steps and manifest.steps:
        return manifest.step * steps // manifest.steps
    return manifest.step * manifest.workers // session.size()


def _brief(error: object) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
