"""Everything through which a process is reached, apart from its engine."""

import contextlib
import dataclasses

from kps.cluster.tasks import Cluster
from kps.config import Settings
from kps.control import origin, trust
from kps.control.keys import Trust
from kps.control.machine_marker import MachineMarker
from kps.control.membership import Membership
from kps.control.messages import Ended, Generation, Member, Proposal, Record, Rival, Status
from kps.control.presence import Presence
from kps.control.rendezvous import Rendezvous
from kps.control.sockets import Sockets
from kps.runtime import launcher, planning
from kps.status.monitor import Monitor


class ControlPlane:
    """Finds this process's secret, and opens its control port and its status socket.

    Args:
        closing: Receives the callbacks that close all of it.
    """

    def __init__(
        self, cluster: Cluster, settings: Settings, version: str, closing: contextlib.ExitStack
    ) -> None:
        self._cluster, self._settings = cluster, settings
        self._version, self._closing = version, closing
        credentials = trust.establish(cluster, settings)
        self.keys, self._machine_secret = credentials.keys, credentials.shared
        closing.callback(self._drop_machine_secret)
        marks = origin.of_this_process(cluster, settings)
        rival = Rival(cluster.digest(), marks)
        self.sockets = Sockets(cluster, credentials, bool(settings.min_workers), rival)
        closing.callback(self.sockets.close)
        self.monitor = Monitor(cluster, settings, self.keys, launcher.tell)
        closing.callback(self.monitor.close)
        self.sockets.picture = self.monitor.answer
        self.rendezvous = Rendezvous(cluster, settings, version, self.sockets, self.keys, marks)

    def stay_in_touch(self, job: str, me: Member, found: Proposal | Status) -> Presence:
        """Hands the sockets to the thread that follows the changes of membership."""
        formed, heard = (None, found) if isinstance(found, Status) else (found, None)
        marker = MachineMarker(
            job, me.incarnation, planning.machine_of(me, formed) if formed else ""
        )
        self._closing.callback(marker.close)
        record = Record(me.key, Generation(0, "", []), [])
        status = dataclasses.replace(
            Status(self._version, self._cluster.digest(), job, me, record, [], [], []),
            machine=marker.machine,
            secret=self.keys.job_secret,
            origin=self.rendezvous.origin,
        )
        seeds = {str(task.address) for task in self._cluster.tasks if task.address}
        if link := launcher.Link.if_any():
            self._closing.callback(link.close)
        self.sockets.end_rendezvous()
        membership = Membership(status, self._settings.min_workers, formed)
        timeout = self._settings.peer_timeout
        presence = Presence(self.sockets, membership, seeds, timeout, link, heard)
        self._closing.callback(presence.close)
        return presence

    def stop_admitting(self) -> None:
        """With fixed members, the control port stays only if `kps status` can have its key."""
        self._drop_machine_secret()
        is_listed = self._cluster.me.address and self._cluster.slot == 0
        if is_listed and self.keys.trust in (Trust.CHOSEN, Trust.HOME):
            self.sockets.end_rendezvous()
            self.monitor.server.sockets = self.sockets
        else:
            self.sockets.close()

    def set_last_word(self, has_succeeded: bool) -> None:
        """Sets what `kps status --watch` hears when this process closes its sockets."""
        word = Ended(has_succeeded, bears_losses=bool(self._settings.min_workers))
        self.monitor.server.last_word = self.sockets.last_word = word

    def disown(self) -> None:
        """Closes a forked child's copies, which would keep the ports taken after its parent."""
        self._drop_machine_secret()
        self.monitor.release(forked=True)
        if self._settings.min_workers or self.monitor.server.sockets:
            self.sockets.disown()

    def _drop_machine_secret(self) -> None:
        if self._machine_secret:
            self._machine_secret.close()
