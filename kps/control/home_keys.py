"""Notices that the hosts of a job have different key files, since they share no home."""

from kps.cluster.tasks import Cluster, Task
from kps.control import network, trust
from kps.control.sockets import Sockets
from kps.log import logger

_LEAST_REFUSALS = 3  # A coordinator that dies during a handshake hangs up too.
# The coordinator stays this long after the last refusal, so that slower tasks hear of it too.
_LINGER_SECONDS, _LINGER_FOR_ONE_SECONDS = 10.0, 1.0
WHY = (
    "the tasks have no secret in common, since KPS_SECRET is not set on all of them and their "
    f"hosts share no home directory.\n  {trust.ADD_A_SECRET}"
)


class KeyMismatch:
    """Watches the handshakes of one rendezvous. With any other trust, it never finds anything."""

    def __init__(self, cluster: Cluster, sockets: Sockets) -> None:
        self._cluster, self._sockets = cluster, sockets
        self._refusals = 0
        self._give_up_at: float | None = None

    def is_certain(self, now: float, gatherer: Task) -> bool:
        """Whether this process should stop waiting for the job."""
        turned_away, hung_up = self._sockets.failed_handshakes()
        self._refusals += hung_up
        if self._refusals >= _LEAST_REFUSALS and gatherer.address:
            self._refusals = 0
            if network.diagnose(gatherer.address) == network.RUNNING:
                return True
        # Where the home is known to be shared, another key can only be a stranger's.
        if turned_away and gatherer == self._cluster.me and not trust.home_is_shared():
            has_one_peer = len(self._cluster.tasks) == 2 and not self._cluster.dynamic
            if self._give_up_at is None and not has_one_peer:
                logger.error("A task with another secret has tried to join. %s", trust.ADD_A_SECRET)
            self._give_up_at = now + (_LINGER_FOR_ONE_SECONDS if has_one_peer else _LINGER_SECONDS)
        return self._give_up_at is not None and now > self._give_up_at
