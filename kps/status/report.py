"""The report on a job that has stalled or failed, from its tasks' full accounts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from kps.status import picture, stacks
from kps.status.picture import Account, Roll, listed

T = TypeVar("T")

_MOST_GROUPS = 8


def tells_much(accounts: Sequence[Account]) -> bool:
    """Before the first exchange, the error says it all."""
    return any(account["exchanges"] for account in accounts)


def of_idleness(roll: Roll, accounts: Sequence[Account], seconds: float) -> str:
    """The report on a job in which no worker exchanges or waits: all are in their own code."""
    by_task, left = (
        {each["task"]: each for each in accounts},
        picture.negotiations(accounts)["left"],
    )
    lines = [f"No worker has made an exchange for {seconds:.0f} s, and none waits for another."]
    if left:
        lines.append(f"At the end of the script: {listed([roll.names[task] for task in left])}.")
    working = [rank for rank in range(roll.workers) if rank in by_task and rank not in left]
    lines += _stacks("In the script", roll, {rank: by_task[rank] for rank in working})
    return "\n  ".join(["Report on the job, which may hang:", *lines])


def compose(roll: Roll, accounts: Sequence[Account], error: str = "") -> str:
    """With no error, it is on a stall."""
    by_task = {account["task"]: account for account in accounts}
    known = picture.negotiations(accounts)
    workers = {rank: by_task[rank]["exchanges"] for rank in range(roll.workers) if rank in by_task}
    absent = [task for task in range(len(roll.names)) if task not in by_task]
    late = sorted({rank for wait in known["waits"] for rank in wait["missing"]} & by_task.keys())

    def names(tasks: Iterable[int]) -> str:
        return listed([roll.names[task] for task in tasks])

    lines = [f"Cause: {error.splitlines()[0]}"] if error else []
    lines += picture.waits_in_words(picture.of_running(roll, accounts))
    if finished := [task for task in absent if task in known["left"]]:
        lines.append(f"At the end of the script: {names(finished)}.")
    if silent := [task for task in absent if task not in finished]:
        lines.append(f"No word from {names(silent)}.")
    for history, ranks in _grouped({r: tuple(map(_entry, each)) for r, each in workers.items()}):
        lines += [f"Last exchanges of {names(ranks)}:", *(history or ["  none"])]
    if sides := next(_differences(workers), None):
        lines.append("The first place where they differ:")
        lines += [f"  {names(ranks)}: {side}" for side, ranks in sides]
    lines += _stacks("Late", roll, {rank: by_task[rank] for rank in late})
    event = "failed" if error else "stalled"
    return "\n  ".join([f"Report on the job, which has {event}:", *lines])


def _stacks(heading: str, roll: Roll, by_rank: dict[int, Account]) -> Iterator[str]:
    shown = {rank: tuple(stacks.shown(account["stacks"])) for rank, account in by_rank.items()}
    for frames, ranks in _grouped(shown):
        if frames:
            first, names = by_rank[ranks[0]], listed([roll.names[rank] for rank in ranks])
            yield (
                f"{heading}: {names}. Process {first['pid']} on {first['host']} is at step "
                f"{first['step']}, here (most recent call last):"
            )
            yield from (f"  {frame}" for frame in frames)


def _grouped(by_rank: dict[int, T]) -> list[tuple[T, list[int]]]:
    """Ranks that have the same value. If there are too many groups, the small ones tell most."""
    groups: dict[T, list[int]] = {}
    for rank, value in by_rank.items():
        groups.setdefault(value, []).append(rank)
    kept = sorted(groups, key=lambda value: len(groups[value]))
    kept = kept[: _MOST_GROUPS - 1] + kept[-1:]
    return [(value, ranks) for value, ranks in groups.items() if value in kept]


def _described(exchange: Account) -> str:
    return ", ".join(filter(None, (exchange["what"], exchange["form"])))


def _entry(exchange: Account) -> str:
    return f"  {'done' if exchange['done'] else 'open'}  {_described(exchange)}"


def _differences(workers: dict[int, list[Account]]) -> Iterator[list[tuple[str, list[int]]]]:
    """What the workers did at each exchange that is open, where that is not the same."""
    still_open = [each for history in workers.values() for each in history if not each["done"]]
    # A barrier comes last in its round.
    still_open.sort(key=lambda each: (each["round"], each["name"] == " barrier", each["count"]))
    for exchange in still_open:
        sides = {rank: _side(exchange, history) for rank, history in workers.items()}
        if len(groups := _grouped(sides)) > 1:
            yield groups


def _side(exchange: Account, history: list[Account]) -> str:
    """What the worker with this history did in the place of that exchange."""
    for own in history:
        if (own["round"], own["name"]) == (exchange["round"], exchange["name"]):
            if own["count"] >= exchange["count"]:  # A later one, if it is past what is kept.
                return _described(own if own["count"] == exchange["count"] else exchange)
        elif own["round"] > exchange["round"]:
            return _described(exchange)
    return next((_described(own) for own in history if not own["done"]), "has not come to it")
