"""The keys that follow from a job's secret. docs/security.md says what they protect."""

import enum
import hashlib
import hmac

import zmq
from zmq.utils import z85

_ROUNDS = 20_000


class Trust(enum.Enum):
    """How the tasks of a job know each other from strangers."""

    CHOSEN = enum.auto()  # KPS_SECRET or KPS_SECRET_FILE.
    MACHINE = enum.auto()  # A secret that the job's processes make in memory, on one machine.
    ADDRESSES = enum.auto()  # The addresses that the cluster lists.
    LAUNCHER = enum.auto()  # The launcher's own key for this job.
    HOME = enum.auto()  # The key file in the home directory.
    OPEN = enum.auto()  # Not at all, since KPS_SECRET is none.


class Keys:
    """Derives a key for each purpose.

    With no secret, anyone can compute the control port's key. CURVE then still encrypts under
    fresh keys, but admits everybody, so `kps.control.admission` has to judge the senders.

    Attributes:
        job_secret: Random text that the coordinator gives to each task that it admits.
    """

    def __init__(self, secret: str, trust: Trust) -> None:
        self.trust, self.job_secret = trust, ""
        stretched = secret.encode(errors="surrogateescape")
        self._root = hashlib.pbkdf2_hmac("sha256", stretched, b"kps", _ROUNDS) if secret else b""

    def for_data(self, generation: str) -> bytes:
        """The key that the two ends of each data connection prove to each other."""
        return self._derived(f"data {self.job_secret} {generation}")[:16]

    def for_tls(self, generation: str) -> bytes:
        return self._derived(f"tls {self.job_secret} {generation}")

    def for_status(self) -> str:
        """The proof that `kps status` must show on the job's own host, or "" if none is due."""
        return self._derived("status").hex() if self.trust is Trust.CHOSEN else ""

    def for_metrics(self) -> str:
        """The bearer token of the metrics port, or "" if the user has chosen no secret."""
        return self._derived("metrics").hex() if self.trust is Trust.CHOSEN else ""

    def protect_listener(self, socket: zmq.Socket[bytes]) -> None:
        # CURVE's first message must be sealed with the listener's public key. That key is never
        # sent, so only a holder of the secret gets an answer.
        socket.curve_secretkey = z85.encode(self._derived("control"))
        socket.curve_server = True

    def protect_dialler(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = zmq.curve_public(z85.encode(self._derived("control")))

    def _derived(self, purpose: str) -> bytes:
        return hmac.digest(self._root, purpose.encode(), "sha256")
