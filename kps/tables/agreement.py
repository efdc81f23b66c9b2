"""Makes each table of a model the root's, as a broadcast does with its weights."""

from collections.abc import Sequence

from kps.collectives.objects import survey
from kps.errors import MismatchError
from kps.log import logger
from kps.runtime import session
from kps.tables.table import Identity, Table

_DROPPED = (
    "Rank %d has written rows to the table %s, but takes that of rank %d in its place, which is "
    "another. To fill one table from several workers, make the same layers on all of them."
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
    if any(a.id != b.id for own in reports.values() for a, b in zip(own, wanted, strict=True)):
        for table in tables if session.rank() == root else ():
            table.serve()
        wanted = survey("the root's tables", [table.identity for table in tables], name)[root]
    for table, identity in zip(tables, wanted, strict=True):
        if table.identity.has_changed and table.identity.id != identity.id:
            logger.warning(_DROPPED, session.rank(), table.label, root)
        table.adopt(identity)
