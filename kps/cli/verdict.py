"""Finds the cause of a job's failure among the ends of its processes, and puts it into words."""

import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kps.cli.vote_store import Life
from kps.errors import DeadlineError, MismatchError
from kps.runtime.signals import TERMINATED_STATUS

_SSH_STATUSES = {
    255: "Check that ssh reaches that host with no password and no question",
    127: "It needs the same Python, kps and working directory, at the same paths",
}


class Verdict(NamedTuple):
    status: int
    lines: list[str]


NOBODY_JOINED = Verdict(
    1,
    [
        "no worker has joined the job, so each has run the script alone. Call kps.init() at its "
        "start, and wrap the optimizer in kps.DistributedOptimizer."
    ],
)


def of_absence(life: Life) -> Verdict:
    return Verdict(1, [f"{life.name} failed first: it ended without calling kps.init()."])


def of_failure(failures: Sequence[Life], lives: Mapping[str, Life]) -> Verdict:
    """
    Args:
        failures: The processes whose failure counts. There is at least one.
        lives: The last process of each task.
    """
    # A task that only reports an error of the whole job comes after one that has its own.
    seen_first = min(failures, key=lambda life: (life.culprit is not None, life.troubled_at))
    known = {**lives, seen_first.name: seen_first}
    name = _culprit(seen_first.name, known)
    if seen_first.leaving == "waited":
        name = next((life.name for life in lives.values() if not (life.stage or life.serves)), name)
    culprit = known.get(name)
    witnesses = [culprit, *(life for life in lives.values() if life.culprit == name)]
    error = next((life.error for life in witnesses if life and life.error), "")
    failed = culprit if culprit and culprit in failures else None
    if not culprit:
        how = "is another machine's task, and this one followed it"
    elif failed:
        how = ending(failed)
    elif culprit.leaving == "failed":
        how = "raised an exception"
    elif seen_first.leaving == "waited":
        how = "did not call kps.init() in time"
    elif error.startswith(DeadlineError.__name__):
        how = "did not come to the others' exchange in time"
    elif culprit.is_stopped:
        how = "stopped responding"
    else:
        how = "ended before the others were done"
    last = f"{name} failed first: it {how}."
    if error.startswith(MismatchError.__name__):
        last = "the job has failed because its workers disagree."
    return Verdict(_shell_status(failed or seen_first), [*filter(None, [error]), last])


def of_stop(number: int, lives: Mapping[str, Life]) -> Verdict:
    """For a job that the launcher has ended on that signal."""
    name = signal.Signals(number).name
    workers = [life for life in lives.values() if life.is_stopped and not life.serves]
    for life in workers if number == signal.SIGTERM else ():
        culprit = lives.get(life.culprit or "", life)
        follows_the_signal = culprit.status in (-signal.SIGTERM, TERMINATED_STATUS)
        if life.status and not follows_the_signal:
            line = f"stopped by {name}, but {life.name} {ending(life)}, and may not have saved."
            return Verdict(_shell_status(life), [*filter(None, [life.error]), line])
    return Verdict(128 + number, [f"stopped by {name}."])


def ending(life: Life) -> str:
    status, where = life.status or 0, f" on {life.host}" if life.host else ""
    if life.out_of_memory:
        return f"ran out of memory{where}, so the kernel killed it"
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"
    if life.host and status in _SSH_STATUSES and not life.leaving:
        return f"could not be run on {life.host}. {_SSH_STATUSES[status]}"
    return f"exited with status {status}{where}"


def _shell_status(life: Life) -> int:
    assert life.status
    return life.status if life.status > 0 else 128 - life.status


def _culprit(task: str, lives: Mapping[str, Life]) -> str:
    """A task that was still connecting knows only whom it could not reach, and that one knows why.

    Where tasks blame each other, as across a broken link, the first one's word stands.
    """
    chain = [task]
    while (life := lives.get(chain[-1])) and life.culprit and life.culprit != chain[-1]:
        if life.culprit in chain:
            return chain[1]
        chain.append(life.culprit)
    return chain[-1]
