"""Makes each table of a model the root's, as a broadcast does with its weights."""

from collections.abc import Sequence

from kps.collectives.objects import survey
from kps.errors import MismatchError
from kps.runtime import session
from kps.tables.table import Identity, Table

_DROPPED = (
    "Rank %d has written rows to the table %s, which would be lost: rank %d has made its tables in "
    "another order, so its table is another.\n  Make the same layers on all workers."
)


def adopt_all(
    tables: Sequence[Table], reports: dict[int, list[Identity]], root: int, name: str
) -> None:
    """`reports` has each worker's identities of these."""
    wanted = reports[root]
    for rank, theirs in reports.items():
        if len(theirs) != len(wanted):
            problem = (
                f"The replicas differ: there are {len(wanted)} tables on rank {root}, but "
                f"{len(theirs)} on rank {rank}.\n  Every worker must build the same model."
            )
            raise session.current().fail(MismatchError(problem))
    for i, table in enumerate(tables):
        found = [own[i] for own in reports.values()]
        writes = {digest for each in found for digest in each.writes}
        table.absence.compare(writes, any(each.has_changed for each in found))
        if wanted[i].is_loaded:  # A loaded model is meant to replace all that the others have.
            continue
        for rank, each in zip(reports, found, strict=True):
            if each.id != wanted[i].id and set(each.writes) - set(wanted[i].writes):
                raise session.current().fail(MismatchError(_DROPPED % (rank, table.label, root)))
    if any(a.id != b.id for own in reports.values() for a, b in zip(own, wanted, strict=True)):
        for table in tables if session.rank() == root else ():
            table.serve()
        wanted = survey("the root's tables", [table.identity for table in tables], name)[root]
    for table, identity in zip(tables, wanted, strict=True):
        table.adopt(identity)
