"""Puts the tables right after a change of membership, before any worker uses them again.

An update that some server or worker has seen is completed everywhere: its pushes had all arrived
before anyone could commit it. Then each new home of a bucket fetches it from a task that holds it.
Rank 0 gives the orders, one for each block, and the rows go from server to server. No copy is
dropped until all have arrived, so all of it can be done again if it is cut short.
"""

import ctypes
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from kps.engine import tables
from kps.engine.tables import CBlock, CCommit, CHolding, CTable, Order
from kps.errors import KpsError
from kps.log import logger
from kps.runtime import encoding
from kps.runtime.job import Job

# How many blocks one task may be receiving at once, and how many sending. Each has up to 4 MiB.
_WINDOW = 4
_LOST = (
    "Rows of the table {} are lost: no task that held them is left.\n  Start the job again, and "
    "it goes on from its last checkpoint if it has kps.callbacks.BackupAndRestore. To outlast the "
    "loss of a server, give the table replicas=2 and the job two or more ps tasks."
)


@encoding.message
class Known(NamedTuple):
    """What a worker knows of one of its tables."""

    table: bytes
    last: bytes
    has_changed: bool


class _Move(NamedTuple):
    bucket: int
    source: int
    target: int


def known_here() -> list[Known]:
    states = map(tables.state_of, list(tables.handles))
    return [Known(bytes(table), bytes(last), n > 0) for table, last, n in states if n >= 0]


def rehome(job: Job, known: Iterable[Known]) -> None:
    """On rank 0, while the other workers wait."""
    by_id: dict[int, list[Known]] = {}
    for each in known:
        by_id.setdefault(CTable.from_buffer_copy(each.table).id, []).append(each)
    held: dict[int, dict[int, CHolding]] = {number: {} for number in by_id}
    for task in range(len(job.task_names)):
        for holding in tables.holdings_of(task):
            held.setdefault(holding.table.id, {})[task] = holding
    for number, holdings in held.items():
        reports = by_id.get(number, [])
        changed = [r.has_changed for r in reports] + [h.changed for h in holdings.values()]
        if reports and any(changed):
            _rehome(job, reports, holdings)
            continue
        for task, holding in holdings.items():  # No worker needs it, or it is made again.
            tables.ask(task, Order.DROP, holding.table, bucket=-1)


def _rehome(job: Job, reports: list[Known], holdings: dict[int, CHolding]) -> None:
    table = CTable.from_buffer_copy(reports[0].table)
    commits = [CCommit.from_buffer_copy(report.last) for report in reports]
    commits += [holding.last for holding in holdings.values()]
    last = max(commits, key=lambda each: (each.generation, each.round, each.number))
    homes = tables.homes_of(table)
    sources = [[t for t, h in holdings.items() if h.rows[b] >= 0] for b in range(len(homes))]
    if not all(sources):
        raise job.fail(KpsError(_LOST.format(table.label)))
    for task in holdings if last.optimizer else ():
        tables.ask(task, Order.COMMIT, table, last)
    tasks = {task for own in homes for task in own}
    for task in tasks:
        tables.ask(task, Order.OPEN, table)
    moves = _moves(homes, sources)
    copied = _carry_out(table, moves)
    for task in tasks:
        tables.ask(task, Order.SEAL, table, last)
    for task in holdings:
        spare = [b for b, own in enumerate(homes) if task in sources[b] and task not in own]
        orders = [tables.Asked(task, Order.DROP, table, bucket=b) for b in spare if task in tasks]
        for order in (
            orders if task in tasks else [tables.Asked(task, Order.DROP, table, bucket=-1)]
        ):
            order.answer()
    if len(homes[0]) < table.replicas:
        logger.warning(
            "The table %s has %d of its %d copies until another server joins.",
            *(table.label, len(homes[0]), table.replicas),
        )
    elif moves:
        logger.info("The table %s has all its copies: %d bytes were moved.", table.label, copied)


def _moves(homes: list[list[int]], sources: list[list[int]]) -> list[_Move]:
    """Lists the copies that are missing. The tasks that hold a bucket share the sending."""
    moves: list[_Move] = []
    given: Counter[int] = Counter()
    for bucket, (own, holders) in enumerate(zip(homes, sources, strict=True)):
        for target in (task for task in own if task not in holders):
            source = min(holders, key=given.__getitem__)
            given[source] += 1
            moves.append(_Move(bucket, source, target))
    return moves


def _carry_out(table: CTable, moves: list[_Move]) -> int:
    """Runs the moves side by side, each a block at a time. Returns how many bytes were moved."""
    running: deque[tuple[_Move, tables.Asked]] = deque()
    sending: Counter[int] = Counter()
    receiving: Counter[int] = Counter()

    def fetch(move: _Move, start: int) -> None:
        source, options = ctypes.c_int32(move.source), {"bucket": move.bucket, "start": start}
        running.append((move, tables.Asked(move.target, Order.FETCH, table, source, **options)))

    waiting, size = moves, 0
    while waiting or running:
        candidates, waiting = waiting, []
        for move in candidates:
            if sending[move.source] < _WINDOW and receiving[move.target] < _WINDOW:
                sending[move.source] += 1
                receiving[move.target] += 1
                fetch(move, tables.FIRST_KEY)
            else:
                waiting.append(move)
        move, asked = running.popleft()
        head = asked.answer()
        size += CBlock.from_buffer_copy(head).nbytes
        if (start := tables.next_start(head)) is not None:
            fetch(move, start)
        else:
            sending[move.source] -= 1
            receiving[move.target] -= 1
    return size
