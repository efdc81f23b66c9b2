"""A job at one moment. The fields are those of `kps status --json`."""

import dataclasses
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Account = Mapping[str, Any]  # As a task's engine gives it.

_MOST_NAMES = 6
_IDLE_SECONDS = 10


@dataclass(frozen=True)
class TaskView:
    """What is None is unknown, or does not apply to a ps task."""

    task: str
    rank: int | None
    address: str
    state: str
    host: str | None = None
    pid: int | None = None
    step: int | None = None
    seconds_since_step: float | None = None
    steps_per_second: float | None = None
    waiting_share: float | None = None
    waits_for: list[str] = dataclasses.field(default_factory=list)
    waits_in: str | None = None
    waited_seconds: float | None = None


@dataclass(frozen=True)
class Picture:
    state: str
    why: str = ""
    generation: int = 0
    tasks: list[TaskView] = dataclasses.field(default_factory=list)
    script: str | None = None
    started: int | None = None  # In Unix time: when its oldest task began to join.

    def to_json(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def from_json(cls, text: str) -> "Picture":
        fields = json.loads(text)
        return cls(**fields | {"tasks": [TaskView(**task) for task in fields["tasks"]]})


@dataclass(frozen=True)
class Roll:
    """A generation's tasks, as accounts number them: workers in rank order come first."""

    names: list[str]
    addresses: list[str]
    workers: int
    generation: int


def negotiations(accounts: Iterable[Account]) -> Account:
    """The negotiators' word on who has left, and on who waits for whom."""
    each = [account["negotiations"] for account in accounts]
    waits = sorted((wait for own in each for wait in own["waits"]), key=lambda w: w["seconds"])
    return {"left": sorted({rank for own in each for rank in own["left"]}), "waits": waits}


def of_running(roll: Roll, accounts: Sequence[Account]) -> Picture:
    by_task, known = {each["task"]: each for each in accounts}, negotiations(accounts)
    waits = {rank: wait for wait in known["waits"] for rank in wait["ranks"]}

    def view(task: int) -> TaskView:
        account, wait, works = by_task.get(task), waits.get(task), task < roll.workers
        seen: dict[str, Any] = {}
        state = "silent"
        if account:
            state = "serving" if not works else "busy" if account["busy"] else "running"
            seen |= {"host": account["host"], "pid": account["pid"]}
        if account and works:
            seen |= {
                "step": account["step"],
                "seconds_since_step": round(float(account["since_step"]), 1),
                "steps_per_second": round(float(account["steps_per_second"]), 4),
                "waiting_share": round(float(account["waiting"]), 4),
            }
        if wait:
            state = "waiting" if account else state
            seen |= {
                "waits_for": [roll.names[rank] for rank in wait["missing"]],
                "waits_in": wait["what"],
                "waited_seconds": round(float(wait["seconds"]), 1),
            }
        state = "finished" if task in known["left"] else state
        rank = task if works else None
        return TaskView(roll.names[task], rank, roll.addresses[task], state, **seen)

    why = "" if 0 in by_task else f"{roll.names[0]}, which asks the others, does not answer"
    scripts = list(filter(None, (by_task[task]["script"] for task in sorted(by_task))))
    script = next(filter(None, (each["path"] for each in scripts)), None)
    started = min((each["started"] for each in scripts), default=None)
    tasks = list(map(view, range(len(roll.names))))
    return Picture("running", why, roll.generation, tasks, script, started)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def waits_in_words(picture: Picture) -> list[str]:
    groups: dict[tuple[str, str | None, float | None], list[str]] = {}
    for task in picture.tasks:
        if task.waits_for:
            wait = (listed(task.waits_for), task.waits_in, task.waited_seconds)
            groups.setdefault(wait, []).append(task.task)
    return [
        f"{listed(names)} {'has' if len(names) == 1 else 'have'} waited {seconds} s for {late}, "
        f"in {what}."
        for (late, what, seconds), names in groups.items()
    ]


def in_words(picture: Picture) -> str:
    rows = [("TASK", "HOST", "PID", "STATE", "STEP", "STEPS/S", "WAITING", "WAITS FOR")]
    for task in picture.tasks:
        rows.append(
            (
                task.task,
                task.host or task.address,
                _shown(task.pid, "d"),
                task.state,
                _shown(task.step, "d"),
                _shown(task.steps_per_second, ".2f"),
                _shown(task.waiting_share, ".0%"),
                listed(task.waits_for) or "-",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    where = f" at {picture.tasks[0].address}" if picture.tasks else ""
    verb = "has" if picture.state == "failed" else "is"
    lines = [
        f"The job{where} {verb} {picture.state}{picture.why and ': '}{picture.why.rstrip('.')}."
    ]
    if picture.generation > 1:
        lines[0] += f" Changes of members so far: {picture.generation - 1}."
    if picture.started is not None:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(picture.started))
        lines.append(
            f"It began at {when}{f', and runs {picture.script}' if picture.script else ''}."
        )
    lines += [*(table if picture.tasks else []), *waits_in_words(picture)]
    idle = min((task.seconds_since_step or 0 for task in picture.tasks if task.step), default=0)
    if idle > _IDLE_SECONDS:
        lines.append(f"No worker has made a step for {idle:.0f} s.")
    return "\n".join(lines)


def _shown(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)
