"""The tables of a checkpoint, which their servers write and read.

A checkpoint takes over the files of the one before last, which it replaces, and the servers add the
rows that have changed since then. So the two checkpoints that are kept never share a file.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kps.checkpoint.files import CheckpointDirectory, DamagedError
from kps.engine import tables as engine
from kps.runtime import session
from kps.storage import parts
from kps.storage.parts import Json
from kps.tables.table import Table

# All is written anew once the earlier saves are this many, or this many times the first one's size.
_MOST_SAVES, _MOST_GROWTH = 32, 2


class _Record(NamedTuple):
    """The `tables` of a manifest."""

    forms: list[dict[str, int | None]]
    steps: list[int]
    saves: list[list[tuple[str, int]]]  # Oldest first: each one's files, and their sizes.


class TableParts:
    def __init__(
        self, directory: CheckpointDirectory, find_tables: Callable[[], Sequence[Table]]
    ) -> None:
        self._directory, self._find_tables = directory, find_tables
        # By name, the checkpoints that these tables have passed through, with the tables' ids.
        self._ancestors: dict[str, tuple[list[int], _Record]] = {}

    @property
    def _tables(self) -> Sequence[Table]:
        return self._find_tables()  # A model may make its layers when it is built.

    def check_shared(self) -> None:
        """Called on rank 0, once it has claimed the directory."""
        answers = self._have_done("look", {task: {} for task in self._shares()})
        if blind := [_name_of(task) for task, answer in answers.items() if not answer["found"]]:
            raise OSError(
                f"{', '.join(blind[:4])} cannot see its files. Servers save the tables themselves, "
                "so it must be on a shared file system or in an object store"
            )

    def save(self, name: str) -> tuple[Json, list[str]]:
        """Has the servers write their rows. Training must stand still meanwhile.

        Returns:
            The manifest's `tables`, and the files of an earlier checkpoint that this one needs.
        """
        for table in self._tables:
            table.make()
        base, earlier = self._to_build_on()
        shares = self._shares(earlier.steps if earlier else None, first_copy_only=True)
        files = {task: f"rows-{name.rpartition('-')[2]}-{i}" for i, task in enumerate(shares)}
        chores = {t: {"name": f"{name}/{files[t]}", "shares": shares[t]} for t in shares}
        answers = self._have_done("save", chores)
        is_whole = all(answer["is_whole"] for answer in answers.values())
        inherited = earlier.saves if earlier and not is_whole else []
        record = _Record(
            [table.spec.form for table in self._tables],
            list(map(max, zip(*(answer["steps"] for answer in answers.values()), strict=True))),
            [*inherited, [(files[task], answer["size"]) for task, answer in answers.items()]],
        )
        self._ancestors[name] = self._ids(), record
        return record._asdict(), [f"{base}/{file}" for save in inherited for file, _ in save]

    def check_fit(self, saved: Json | None) -> None:
        theirs, own = (saved or {}).get("forms", []), [table.spec.form for table in self._tables]
        if len(theirs) != len(own):
            raise ValueError(f"it has {len(theirs)} sharded tables, and this has {len(own)}")
        for table, form in zip(self._tables, theirs, strict=True):
            check_form(table, form)

    def load(self, folder: str, saved: Json) -> None:
        """Loads the rows of the checkpoint in `folder`, which is empty for format 2."""
        record = _Record(**saved)
        files = [(str(Path(folder, file)), size) for save in record.saves for file, size in save]
        shares = self._shares().items()
        self._have_done("load", {task: {"files": files, "shares": own} for task, own in shares})
        for table in self._tables:
            table.adopt(table.identity._replace(has_changed=True))
        self._ancestors = {folder: (self._ids(), record)}

    def _ids(self) -> list[int]:
        return [table.identity.id for table in self._tables]

    def _to_build_on(self) -> tuple[str, _Record | None]:
        """Returns the checkpoint that the next one replaces, if that can take over its files."""
        directory = self._directory
        self._ancestors = {n: self._ancestors[n] for n in directory.names() if n in self._ancestors}
        for name in self._ancestors.keys() - directory.newest():
            ids, record = self._ancestors[name]
            sizes = [sum(size for _, size in save) for save in record.saves]
            is_short = len(sizes) < _MOST_SAVES and sum(sizes) < _MOST_GROWTH * sizes[0]
            files = {file for save in record.saves for file, _ in save}
            if ids == self._ids() and is_short and files <= set(directory.storage.names(name)):
                return name, record
        return "", None

    def _shares(
        self, steps: Sequence[int] | None = None, first_copy_only: bool = False
    ) -> dict[int, list[parts.Share]]:
        specs = [table.spec for table in self._tables]
        homes = [engine.buckets_by_task(spec, first_copy_only) for spec in specs]
        rows = list(zip(specs, homes, steps or [engine.ALWAYS] * len(specs), strict=True))
        return {
            task: [(bytes(spec).hex(), own.get(task, []), step) for spec, own, step in rows]
            for task in sorted({task for own in homes for task in own})
        }

    def _have_done(self, kind: str, arguments: dict[int, dict[str, Any]]) -> dict[int, Json]:
        chore = {"kind": kind, "directory": self._directory.location}
        answers = parts.have_done({t: chore | {"arguments": own} for t, own in arguments.items()})
        for task, answer in answers.items():
            if "error" in answer:
                raise OSError(f"on {_name_of(task)}: {answer['error']}")
        for answer in answers.values():
            if "damage" in answer:
                raise DamagedError(answer["damage"])
        return answers


def check_form(table: Table, saved: dict[str, Any]) -> None:
    for name, value in table.spec.form.items():
        if saved[name] != value:
            raise ValueError(
                f"the table {table.label} was saved with {name}={saved[name]}, and this one "
                f"has {name}={value}"
            )


def _name_of(task: int) -> str:
    return session.current().task_names[task] if task >= 0 else session.current().name
