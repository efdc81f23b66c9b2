"""Tells the launcher and the other tasks why a worker leaves: it has finished, failed or is lost.

A job under KPS_MIN_WORKERS goes on without a lost worker. It must not go on without one whose
script has failed, since the work that only that worker did would be missing from a success.
"""

import functools
import re
from typing import TYPE_CHECKING, cast

from kps.control.membership import Membership
from kps.control.messages import name_in
from kps.errors import ConfigError, KpsError, MismatchError, PeerLostError
from kps.runtime import launcher, regrouping
from kps.runtime.job import Job

if TYPE_CHECKING:
    from kps.runtime.replay import ReplayLog

_MOST_CHARACTERS = 300


def is_lost(job: Job, crash: BaseException | None) -> bool:
    """Whether this worker of an elastic job leaves for a reason that lies outside its script."""
    if not (presence := job.presence):
        return False
    log = cast("ReplayLog | None", job.replay)
    if not log or log.fatal or not presence.has_state:
        return True  # The job has dropped this worker, or never depended on it.
    try:
        presence.check()
    except KpsError:
        return True
    if crash:
        return isinstance(crash, KeyboardInterrupt)
    is_halted = log.in_fit and job.failure_raised
    return is_halted or job.termination.has_ended_script(log.in_fit)


def leave(job: Job, crash: BaseException | None) -> None:
    """Leaves the job, after an exception if there is a `crash`.

    Raises:
        KpsError: Another task has failed, and no earlier call has said so.
    """
    if job.alone or job.forked:
        return job.leave(crash)
    presence, lost = job.presence, is_lost(job, crash)
    # The launcher hears first, since the other tasks may exit before this process does.
    launcher.tell("leaving", "lost" if lost else "failed" if crash else "finished")
    if isinstance(crash, MismatchError | ConfigError) and not lost:
        launcher.blame(job.name, "", f"{type(crash).__name__}: {crash}")
    if presence and lost:
        presence.leave(0)
    elif presence and crash:
        summary = f"{type(crash).__name__}: {crash}".strip(": \n").splitlines()[0]
        presence.leave(0, f"{job.engine.who} failed with {summary[:_MOST_CHARACTERS]}")
    elif presence:
        presence.leave(max(presence.point, 1))
    job.leave(crash)
    if presence and not (lost or crash):
        presence.watch(functools.partial(_refuse_failure, job), 0)


def _refuse_failure(job: Job, membership: Membership) -> None:
    """Leaves the script's own exit status alone if the others have failed because it has ended."""
    blames = re.compile(rf"The script of (.*, )?{re.escape(job.name)}(, .*)? has ended without")
    if not any(blames.search(record.error) for record in membership.status.ended):
        regrouping.refuse_failure(membership, job.name)


def refuse_early_finishers(job: Job, point: int) -> None:
    """Raises if another worker's script has ended without the call that this one is at."""
    assert job.presence

    def early(membership: Membership) -> list[str]:
        ended = membership.status.ended
        return sorted(name_in(record.key) for record in ended if 0 < record.finished <= point)

    if names := job.presence.watch(early, 0):
        error = PeerLostError(
            f"The script of {', '.join(names)} has ended without the kps call that {job.name} is "
            "at. That is no lost machine, so the job does not go on.\n  Every worker must make the "
            "same kps calls: `if kps.rank() == 0` must hold no collective, and no fit or evaluate "
            "with a kps callback."
        )
        launcher.blame(job.name, names[0], f"PeerLostError: {error}")
        raise error from None
