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
from kps.storage.directory import Storage, located

_PLAIN_FORMAT, FORMAT = 1, 2  # The second has tables.
_KEPT = 2
_WEIGHTS, _MANIFEST = ".weights.h5", ".json"
_FILE = re.compile(
    r"(?:unfinished-)?(checkpoint-(\d+)-(\d+)-[0-9a-f]{8})\.(?:weights\.h5|json|rows-\d+)"
)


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
    # The first release did not write these two.
    optimizer_kinds: list[str] | None = None
    layers: dict[str, str] | None = None
    tables: dict[str, Any] | None = None  # See kps.checkpoint.tables.

    def new_name(self) -> str:
        return f"checkpoint-{self.updates:09d}-{self.epoch:04d}-{secrets.token_hex(4)}"


def age_of(name: str) -> tuple[int, int]:
    """Higher for a later checkpoint."""
    _, updates, epoch, _ = name.split("-")
    return int(updates), int(epoch)


class Shelf:
    """A checkpoint exists once its manifest does, and that is written last."""

    def __init__(self, directory: str, storage: Storage) -> None:
        self.directory, self.location = directory, located(directory)
        self.damaged: set[str] = set()
        self._storage = storage

    def names(self) -> list[str]:
        return [name for name, file in self._files() if file == name + _MANIFEST]

    def has(self, files: Iterable[str]) -> bool:
        return set(files) <= set(self._storage.names())

    @contextlib.contextmanager
    def probe(self) -> Iterator[str]:
        """Writes a small file, which is there meanwhile under this name."""
        name = f"checkpoint-0-0-{secrets.token_hex(4)}{_WEIGHTS}"
        with self._storage.writing(name) as path:
            path.write_bytes(b"kps")
        try:
            yield name
        finally:
            self._storage.remove(name)

    def tidy(self) -> None:
        """What a killed save has left may be filling the disk."""
        self._keep_only(self.names())

    def add(self, manifest: Manifest, weights: bytes, name: str = "") -> str:
        """With `name`, the caller has tidied up, and has had the tables written under that."""
        if not name:
            name = manifest.new_name()
            self.tidy()
        with self._storage.writing(name + _WEIGHTS) as path:
            path.write_bytes(weights)
        digest = hashlib.sha256(weights).hexdigest()
        fields = {"format": FORMAT, "weights_sha256": digest, **manifest._asdict()}
        if not fields["tables"]:  # So that an earlier kps can read it.
            del fields["tables"]
            fields["format"] = _PLAIN_FORMAT
        with self._storage.writing(name + _MANIFEST) as path:
            path.write_text(json.dumps({**fields, "sha256": _digest(fields)}))
        earlier = sorted(set(self.names()) - self.damaged - {name}, key=age_of)
        self._keep_only([name, *earlier[1 - _KEPT :]])
        return name

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[tuple[Manifest, Path]]:
        """The manifest and a local path of the weights, both checked."""
        with self._storage.reading(name + _MANIFEST) as path:
            fields = _checked(path.read_bytes(), f"{self.directory}/{name}")
        if name + _WEIGHTS not in self._storage.names():
            raise DamagedError("its weights file is missing")
        with self._storage.reading(name + _WEIGHTS) as path:
            if _digest_of(path) != fields["weights_sha256"]:
                raise DamagedError("its weights file is not the one that was written")
            yield (
                Manifest(**{name: fields[name] for name in fields.keys() & Manifest._fields}),
                path,
            )

    def clear(self) -> None:
        self._keep_only([])

    def _files(self) -> list[tuple[str, str]]:
        return [
            (found[1], found[0]) for found in map(_FILE.fullmatch, self._storage.names()) if found
        ]

    def _keep_only(self, names: list[str]) -> None:
        spare = [(name, file) for name, file in self._files() if name not in names]
        has_rows = any(".rows-" in file for _, file in spare)
        needed = {file for name in names if has_rows for file in self._rows_of(name)}
        # Manifests first, so that a kill in between leaves nothing that looks damaged.
        for _, file in sorted(spare, key=lambda f: (not f[1].endswith(_MANIFEST), age_of(f[0]))):
            if file not in needed:
                self._storage.remove(file)

    def _rows_of(self, name: str) -> list[str]:
        """A checkpoint's rows may lie in the files of earlier ones."""
        try:
            with self._storage.reading(name + _MANIFEST) as path:
                tables = _checked(path.read_bytes(), name).get("tables")
        except DamagedError:
            return []
        return [file for save in tables["saves"] for file, _ in save] if tables else []


def _checked(text: bytes, where: str) -> dict[str, Any]:
    try:
        fields = dict(json.loads(text))
        intact = fields.pop("sha256") == _digest(fields)
    except (ValueError, TypeError, KeyError):
        raise DamagedError("its manifest cannot be read") from None
    if not intact:
        raise DamagedError("its manifest is not the one that was written")
    if fields["format"] not in (_PLAIN_FORMAT, FORMAT):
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
