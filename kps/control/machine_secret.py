"""A secret that one user's processes on one machine share, with no file."""

import contextlib
import os
import secrets
import select
import socket
import threading
import time

from kps.clock import patient_clock
from kps.control import network
from kps.errors import ConfigError, DeadlineError

_ANSWER_SECONDS = 0.5
_RETRY_SECONDS = 0.005
_BYTES = 16


class MachineSecret:
    """The first process makes the secret, and serves it on an abstract Unix socket.

    Each later process receives the secret and the listening socket itself, and serves too. So the
    secret lasts as long as any of them lives. The kernel tells both ends who the other's user is.

    Args:
        port: The coordinator's port, which keeps a user's jobs apart.
    """

    def __init__(self, port: int, timeout: float) -> None:
        self._name = f"kps secret {os.geteuid()} {port}"
        clock = patient_clock(timeout)
        while not (found := self._make() or self._fetch()):
            if clock.read() > timeout:
                raise DeadlineError(
                    f"Another process of yours on this machine belongs to a job at port {port}, "
                    f"and has not answered for {timeout:.0f} s.\n  It may be suspended. End it, "
                    "or use another port."
                )
            time.sleep(_RETRY_SECONDS)
        self.text, self._listener = found
        self._listener.setblocking(False)
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._serve, name="kps-secret", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stops serving. In a forked child, this only closes the copies of the descriptors."""
        if self._listener.fileno() < 0:
            return
        if self._thread.is_alive():
            os.eventfd_write(self._wakeup, 1)
            self._thread.join()
        self._listener.close()
        os.close(self._wakeup)

    def _make(self) -> tuple[str, socket.socket] | None:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(f"\0{self._name}")
        except OSError:
            listener.close()
            return None
        listener.listen(socket.SOMAXCONN)
        return secrets.token_hex(_BYTES), listener

    def _fetch(self) -> tuple[str, socket.socket] | None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(f"\0{self._name}")
            if not network.is_own_user(connection):
                raise ConfigError(
                    f"Another user of this machine holds the Unix socket @{self._name}, where "
                    "this job's processes share their secret.\n  Use another port, or set "
                    "KPS_SECRET on every task."
                )
            text, descriptors, _, _ = socket.recv_fds(connection, 2 * _BYTES, 1)
            if descriptors:
                os.set_inheritable(descriptors[0], False)
                return text.decode(), socket.socket(fileno=descriptors[0])
        return None

    def _serve(self) -> None:
        poller = select.poll()
        for source in (self._listener, self._wakeup):
            poller.register(source, select.POLLIN)
        while self._wakeup not in dict(poller.poll()):
            with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
                if network.is_own_user(connection):
                    socket.send_fds(connection, [self.text.encode()], [self._listener.fileno()])
