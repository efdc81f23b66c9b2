"""The wait for a job's next generation, and its deadlines."""

from collections.abc import Callable

from kps.clock import Clock
from kps.config import Settings
from kps.control.membership import Membership
from kps.control.messages import Member, Proposal, name_in
from kps.control.presence import Presence
from kps.engine import tables
from kps.engine.engine import SIGNAL_SECONDS
from kps.errors import DeadlineError, PeerLostError
from kps.log import logger
from kps.runtime import launcher
from kps.runtime.signals import TERMINATED_STATUS, Termination

_REPORT_SECONDS = 10.0
# With no worker to be heard for this long, there is no job to wait for.
_ORPHAN_SECONDS = 3.0
# A task that is to end gives the others this long to regroup, so that they can still save.
_TERMINATION_SECONDS = 5.0
_LINK_ADVICE = (
    "The fault may be at either end: a firewall blocks a data port, or the way drops large "
    "packets. Set KPS_DATA_PORT and open that port, or lower the interfaces' MTU. With RDMA, also "
    "check the devices. Then start this task again, and it rejoins."
)


class OrphanedError(PeerLostError):
    """No worker of the job is left, or none can be reached."""


def refuse_failure(membership: Membership, task: str) -> None:
    """Raises on `task` if some worker's script has failed, which ends the whole job."""
    for record in membership.status.ended:
        if record.error:
            launcher.blame(task, name_in(record.key), f"PeerLostError: {record.error}")
            raise PeerLostError(
                f"{record.error}\n  An exception is no lost machine, so the job does not go on."
            )


def next_generation(
    presence: Presence,
    last: Proposal | None,
    member: Member,
    cause: str,
    settings: Settings,
    termination: Termination,
    unless: Callable[[Membership], object],
) -> Proposal | None:
    """Waits until `member` is in a later one than `last`. None if `unless` comes true before.

    Raises:
        SystemExit: The job has ended, or this task has been told to.
    """
    clock = Clock(2 * SIGNAL_SECONDS)
    began = short_since = attended = clock.read()
    next_report, seniors = began + _REPORT_SECONDS, 0
    while True:
        presence.watch(lambda membership: membership.formed is not last, SIGNAL_SECONDS)
        now = clock.read()
        with presence.membership() as membership:
            refuse_failure(membership, member.name)
            if membership.formed is not last:
                return membership.formed
            if unless(membership):
                membership.resume()
                return None
            if why := membership.dismissal():
                membership.end(0, why)
                raise PeerLostError(f"{why}\n  {_LINK_ADVICE}")
            looks_further, seniors = membership.seniors() != seniors, membership.seniors()
            survivors, dropped = membership.survivors(), membership.is_dropped()
            succeeded, is_survivor = (
                membership.has_succeeded(),
                any(s is membership.status for s in survivors),
            )
            obstacle = membership.obstacle() if is_survivor else ""
            if membership.awaited() or not obstacle:
                short_since = now
        attended = now if survivors or looks_further else attended
        if succeeded and not survivors:
            logger.info("The job has ended, so there is nothing left for %s to do.", member.name)
            raise SystemExit(0)
        is_needed = member.works or (termination.requested and tables.rows_here() is not None)
        if termination.has_lasted(_TERMINATION_SECONDS if is_needed else 0):
            raise SystemExit(TERMINATED_STATUS)
        if dropped:
            raise PeerLostError(
                f"The job has gone on without {member.who}, which was frozen or cut off.\n"
                "  Start this task again, and it rejoins."
            )
        if now - attended > _ORPHAN_SECONDS:
            raise OrphanedError(f"{member.who} can reach no worker of the job any more. {cause}")
        if now - short_since > settings.start_timeout:
            raise PeerLostError(
                f"{cause}\n  {member.name} waited {now - short_since:.0f} s for workers to return: "
                f"{obstacle}.\n  Have them restarted, or raise KPS_START_TIMEOUT."
            )
        waits_for = obstacle or (
            "another task is alive, but has not reached its next kps call"
            if is_survivor
            else "the running job has not reached a step at which to let it in"
        )
        if member.works and now - began > settings.stall_timeout + settings.start_timeout:
            raise DeadlineError(
                f"{member.name} waited {now - began:.0f} s to regroup: {waits_for}.\n"
                "  If that is only slow, raise KPS_STALL_TIMEOUT."
            )
        if member.works and now >= next_report:
            next_report += _REPORT_SECONDS
            logger.warning("%s is waiting: %s.", member.name, waits_for)
