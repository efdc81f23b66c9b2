"""The tables of a checkpoint. Each server writes what has changed since the last one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kps.checkpoint.files import DamagedError, Shelf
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
    def __init__(self, shelf: Shelf, find_tables: Callable[[], Sequence[Table]]) -> None:
        self._shelf, self._find_tables = shelf, find_tables
        self._last: tuple[list[int], _Record] | None = None  # With the tables' ids.

    @property
    def _tables(self) -> Sequence[Table]:
        return self._find_tables()  # A model may make its layers when it is built.

    def check_shared(self) -> None:
        """On one worker."""
        with self._shelf.probe() as name:
            answers = self._have_done("look", {task: {"name": name} for task in self._shares()})
        if blind := [_name_of(task) for task, answer in answers.items() if not answer["found"]]:
            raise OSError(
                f"{', '.join(blind[:4])} cannot see its files. Servers save the tables themselves, "
                "so it must be on a shared file system or in an object store"
            )

    def save(self, name: str) -> Json:
        """Training must stand still meanwhile. Returns the manifest's `tables`."""
        for table in self._tables:
            table.make()
        earlier = self._to_build_on()
        shares = self._shares(earlier.steps if earlier else None, first_copy_only=True)
        names = {task: f"{name}.rows-{number}" for number, task in enumerate(shares)}
        chores = {task: {"name": names[task], "shares": shares[task]} for task in shares}
        answers = self._have_done("save", chores)
        is_whole = all(answer["is_whole"] for answer in answers.values())
        record = _Record(
            [table.spec.form for table in self._tables],
            list(map(max, zip(*(answer["steps"] for answer in answers.values()), strict=True))),
            [
                *(earlier.saves if earlier and not is_whole else []),
                [(names[task], answer["size"]) for task, answer in answers.items()],
            ],
        )
        self._last = self._ids(), record
        return record._asdict()

    def check_fit(self, saved: Json | None) -> None:
        theirs, own = (saved or {}).get("forms", []), [table.spec.form for table in self._tables]
        if len(theirs) != len(own):
            raise ValueError(f"it has {len(theirs)} sharded tables, and this has {len(own)}")
        for table, form in zip(self._tables, theirs, strict=True):
            check_form(table, form)

    def load(self, saved: Json) -> None:
        record = _Record(**saved)
        files = [file for save in record.saves for file in save]
        shares = self._shares().items()
        self._have_done("load", {task: {"files": files, "shares": own} for task, own in shares})
        for table in self._tables:
            table.adopt(table.identity._replace(has_changed=True))
        self._last = self._ids(), record

    def _ids(self) -> list[int]:
        return [table.identity.id for table in self._tables]

    def _to_build_on(self) -> _Record | None:
        if not self._last or self._last[0] != self._ids():
            return None
        saves = self._last[1].saves
        sizes = [sum(size for _, size in save) for save in saves]
        if len(saves) >= _MOST_SAVES or sum(sizes) >= _MOST_GROWTH * sizes[0]:
            return None
        return self._last[1] if self._shelf.has(name for s in saves for name, _ in s) else None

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
        chore = {"kind": kind, "directory": self._shelf.location}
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
