"""Finds a job's latest good checkpoint among all workers' disks, and watches over its saves."""

from collections.abc import Callable
from typing import Any, TypeVar

from kps.checkpoint.files import CheckpointDirectory, DamagedError, age_of
from kps.checkpoint.writer import Writer, brief
from kps.collectives import objects
from kps.errors import ConfigError, PeerLostError
from kps.log import logger
from kps.runtime import session

T = TypeVar("T")


class Keeper:
    """Every worker has one, and rank 0's writes. A subclass knows what a checkpoint holds."""

    _writer: Writer

    def __init__(self, directory: CheckpointDirectory) -> None:
        self._directory, self._job = directory, session.current()

    def check(self) -> None:
        """Ends the job if its saves keep failing."""
        if failure := self._writer.failure():
            raise self._writer.fail(ConfigError(failure))

    def finish_saving(self, occasion: str = "") -> str:
        """Waits for the last save, and returns its path. Ends the job if that save has failed."""
        if failure := self._writer.finish():
            raise self._writer.fail(ConfigError(occasion + failure))
        return f"{self._directory.path}/{self._writer.saved}"

    def _open(self) -> None:
        self._writer = Writer(self._directory)
        self._writer.keep_claim()

    def _latest(self, load: Callable[[str], T], everywhere: bool) -> tuple[str, int, T] | None:
        """Has one worker `load` checkpoints, from the newest on, until one is not damaged.

        Args:
            load: It raises ValueError if the checkpoint is of another model.
            everywhere: Whether all workers load, as each must where it owns a part of the state.

        Returns:
            On all workers: that checkpoint's name, the worker's rank and what `load` has returned.
        """
        offers = objects.survey("the search for checkpoints", self._take_stock())
        holders = {name: rank for rank in reversed(offers) for name in offers[rank]}
        for name in sorted(holders, key=age_of, reverse=True):
            is_holder = self._job.rank == holders[name]
            own = self._try(load, name) if is_holder or everywhere else None
            reports = objects.survey("loading a checkpoint", own if is_holder else bool(own))
            loaded: Any = reports[holders[name]]
            if loaded and (not everywhere or all(reports.values())):
                return name, holders[name], loaded
            self._directory.damaged.add(name)
        if holders:
            advice = "To train from the start, move them away."
            raise self._writer.fail(
                ConfigError(f"Every checkpoint in {self._directory.path} is damaged. {advice}")
            )
        return None

    def _check_directory(self) -> None:
        """Called on all workers once the directory is claimed."""

    def _make_room(self) -> None:
        self._writer.claim.hold()
        self._directory.tidy()

    def _take_stock(self) -> list[str]:
        """Claims the directory, and returns the checkpoints that this worker sees there."""
        job, claim = self._job, self._writer.claim
        try:
            if job.rank == 0:
                claim.hold()
            else:
                claim.check()
            self._check_directory()
            self._directory.refuse_misplaced()
            return self._directory.names()
        except PeerLostError:
            raise
        except ConfigError as error:
            raise self._writer.fail(error) from None
        except Exception as error:
            problem = f"{job.name} cannot use {self._directory.path}: {brief(error)}."
            raise self._writer.fail(ConfigError(problem)) from error

    def _try(self, load: Callable[[str], T], name: str) -> T | None:
        where = f"{self._directory.path}/{name}"
        try:
            return load(name)
        except PeerLostError:
            raise
        except DamagedError as damage:
            logger.warning("%s is damaged: %s. Trying the one before it.", where, damage)
            return None
        except ConfigError as error:
            raise self._writer.fail(error) from None
        except ValueError as error:
            problem = (
                f"{where} does not fit this model: {brief(error)}.\n"
                "  Its files are kept. Build the model as it was, or use another backup_dir."
            )
            raise self._writer.fail(ConfigError(problem)) from error
        except Exception as error:  # It may be good, so an older one must not take its place.
            problem = (
                f"{self._job.name} cannot read {where}: {brief(error)}.\n"
                "  Its files are kept. Make them readable, or move them away."
            )
            raise self._writer.fail(ConfigError(problem)) from error
