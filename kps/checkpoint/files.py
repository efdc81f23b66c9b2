"""The files of `BackupAndRestore`. docs/formats.md describes their format."""

import contextlib
import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kps.errors import ConfigError
from kps.runtime import encoding
from kps.storage.directory import UNFINISHED, Storage, located
from kps.storage.parts import CHECKPOINT

FORMAT = 4
_MANIFEST, _WEIGHTS = "manifest.json", "model.weights.h5"
LOOP_STATE = "state.npz"  # In place of the weights, for `kps.Loop`.
_EXAMPLE = "checkpoint-000000000-0000-00000000"
_INSIDE = re.compile(
    rf"({UNFINISHED})?"
    r"(manifest\.json|model\.weights\.h5|state\.npz|(rows|owned)-[0-9a-f]{8}-\d+)"
)
# Formats 1 and 2 have no folders. The names of their files begin with that of the checkpoint.
_FLAT = re.compile(rf"(?:{UNFINISHED})?({CHECKPOINT})\.(?:weights\.h5|json|(rows)-\d+)")


class DamagedError(Exception):
    pass


@encoding.message
class Manifest(NamedTuple):
    epoch: int  # The one to go on with,
    step: int  # and how many of its batches are done.
    steps: int | None  # How many it has on rank 0, if that is known.
    workers: int
    updates: int
    optimizers: list[list[int] | None]
    callbacks: dict[str, Any]
    metrics: list[Any]
    # Earlier formats may lack the rest.
    optimizer_kinds: list[str] | None = None
    layers: dict[str, str] | None = None
    tables: dict[str, Any] | None = None  # See kps.checkpoint.tables.
    model: dict[str, Any] | None = None  # As `WeightsFile.outline`.
    logs: dict[str, Any] | None = None
    seeds: list[list[list[int]]] | None = None  # By rank, the state of each random generator.
    order: dict[str, Any] | None = None  # As `Order.order`.
    sharded: dict[str, Any] | None = None  # See kps.checkpoint.shards.

    def new_name(self) -> str:
        return f"checkpoint-{self.updates:09d}-{self.epoch:04d}-{secrets.token_hex(4)}"


def age_of(name: str) -> tuple[int, int, str]:
    """Sorts the names of checkpoints from the oldest to the newest."""
    _, updates, epoch, suffix = name.split("-")
    return int(updates), int(epoch), suffix


class CheckpointDirectory:
    """Has a folder for each checkpoint. One exists once its manifest does, which is written last.

    Attributes:
        path: As the script gave it.
        location: As another process would have to name it.
        damaged: The checkpoints that have failed to load.
    """

    def __init__(self, path: str, storage: Storage, weights: str = _WEIGHTS) -> None:
        self._weights = weights
        self.path, self.location, self.storage = path, located(path), storage
        self.damaged: set[str] = set()

    def names(self) -> list[str]:
        entries = self.storage.names()
        flat = [found[1] for found in map(_FLAT.fullmatch, entries) if found]
        whole = [name for name in _folders(entries) if _MANIFEST in self.storage.names(name)]
        return sorted({*whole, *(name for name in flat if f"{name}.json" in entries)}, key=age_of)

    def refuse_misplaced(self) -> None:
        """Raises if there is a checkpoint that a resume would overlook, and no other."""
        if self.names():
            return
        if self._is_checkpoint(""):
            raise ConfigError(
                f"{self.path} is one checkpoint, but backup_dir must be a directory of them.\n  To "
                f"resume from it, give the directory that holds it under a name like {_EXAMPLE}."
            )
        for entry in filter(self._is_checkpoint, self.storage.names()):
            raise ConfigError(
                f"{self.path}/{entry} is a checkpoint whose name has been changed.\n  To resume "
                f"from it, name it {_EXAMPLE}. To train from the start, move it away."
            )

    def newest(self) -> list[str]:
        """Returns the checkpoint that the next save leaves in place, if there is one."""
        return [name for name in self.names() if name not in self.damaged][-1:]

    def tidy(self) -> None:
        """Removes what a killed or failed save has left, which may be filling the disk."""
        self._keep_only(self.names())

    def add(
        self, name: str, manifest: Manifest, weights: bytes, inherited: Iterable[str] = ()
    ) -> None:
        """Completes a checkpoint, and then removes all others but the one before it.

        Args:
            inherited: Files of another checkpoint that this one needs too.
        """
        previous = self.newest()
        for file in inherited:
            self.storage.duplicate(file, f"{name}/{Path(file).name}")
        with self.storage.writing(f"{name}/{self._weights}") as path:
            path.write_bytes(weights)
        digest = hashlib.sha256(weights).hexdigest()
        # Only sharded state needs the latest format, so an older kps can read any other.
        fields = {
            "format": FORMAT if manifest.sharded else 3,
            "weights_sha256": digest,
            **manifest._asdict(),
        }
        with self.storage.writing(f"{name}/{_MANIFEST}") as path:
            path.write_text(json.dumps({**fields, "sha256": _digest(fields)}))
        self._keep_only([name, *previous])

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[tuple[Manifest, Path, str]]:
        """Yields the checked manifest, a local path of the checked weights, and their folder."""
        folder, manifest, weights = name, _MANIFEST, self._weights
        if f"{name}.json" in self.storage.names():
            folder, manifest, weights = "", f"{name}.json", f"{name}.weights.h5"
        with self.storage.reading(str(Path(folder, manifest))) as path:
            fields = _checked(path.read_bytes(), f"{self.path}/{name}")
        if weights not in (present := self.storage.names(folder)):
            if {_WEIGHTS, LOOP_STATE} & set(present):
                raise ValueError("only one of the two is a kps.Loop's")
            raise DamagedError("its weights file is missing")
        with self.storage.reading(str(Path(folder, weights))) as path:
            if _digest_of(path) != fields["weights_sha256"]:
                raise DamagedError("its weights file is not the one that was written")
            known = {key: fields[key] for key in fields.keys() & Manifest._fields}
            yield Manifest(**known), path, folder

    def clear(self) -> None:
        self._keep_only([])

    def _is_checkpoint(self, folder: str) -> bool:
        with contextlib.suppress(NotADirectoryError, PermissionError):
            return {_MANIFEST, self._weights} <= set(self.storage.names(folder))
        return False

    def _keep_only(self, kept: list[str]) -> None:
        entries = self.storage.names()
        files: dict[str, list[str]] = {}
        # In format 2, a checkpoint's rows may lie in the files of any earlier one.
        needs_flat_rows = any(f"{name}.json" in entries for name in kept)
        for found in filter(None, map(_FLAT.fullmatch, entries)):
            if found[1] not in kept and not (found[2] and needs_flat_rows):
                files.setdefault(found[1], []).append(found[0])
        folders = set(_folders(entries)) - set(kept)
        for name in folders:
            inside = filter(_INSIDE.fullmatch, self.storage.names(name))
            files.setdefault(name, []).extend(f"{name}/{file}" for file in inside)
        # Manifests go first, the oldest first, so that a kill leaves nothing that looks damaged.
        in_order = [file for name in sorted(files, key=age_of) for file in files[name]]
        for file in sorted(in_order, key=lambda file: not file.endswith(".json")):
            self.storage.remove(file)
        for name in folders:
            self.storage.remove_folder(name)


def _folders(entries: list[str]) -> list[str]:
    return [entry for entry in entries if re.fullmatch(CHECKPOINT, entry)]


def _checked(text: bytes, where: str) -> dict[str, Any]:
    try:
        fields = dict(json.loads(text))
        intact = fields.pop("sha256") == _digest(fields)
    except (ValueError, TypeError, KeyError):
        raise DamagedError("its manifest cannot be read") from None
    if not intact:
        raise DamagedError("its manifest is not the one that was written")
    if fields["format"] not in range(1, FORMAT + 1):
        raise ConfigError(
            f"{where} has format {fields['format']}, and this kps reads up to format {FORMAT}. "
            "Upgrade kps, or use another backup_dir."
        )
    return fields


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
