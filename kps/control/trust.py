"""Chooses how a job keeps strangers out. Every task must come to the same choice by itself."""

import contextlib
import hmac
import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import NamedTuple

from kps import config
from kps.cluster.tasks import Cluster
from kps.control import endpoints, network
from kps.control.keys import Keys, Trust
from kps.control.machine_secret import MachineSecret
from kps.errors import ConfigError

ADD_A_SECRET = (
    "Give every task the same secret. Make one with `openssl rand -hex 16`, and add this line "
    "where the job is started:\n    export KPS_SECRET=<that text>\n  Open MPI also needs "
    "`-x KPS_SECRET`. KPS_SECRET_FILE names a file instead, and KPS_SECRET=none lets anyone join."
)
_KEY_FILE = "~/.config/kps/secret"
_OPEN_MPI_KEY = "OMPI_MCA_orte_precondition_transports"
_NETWORK_FILE_SYSTEMS = "nfs4?|lustre|gpfs|beegfs|ceph|cifs|panfs|wekafs|afs|fuse.glusterfs"


class Credentials(NamedTuple):
    """What a process holds before it meets the other tasks.

    Attributes:
        token: What it shows with each message, where the listed addresses are the trust.
        shared: The source of the secret or of the token, if that is the machine. Close it later.
    """

    keys: Keys
    token: bytes = b""
    shared: MachineSecret | None = None


def establish(cluster: Cluster, settings: config.Settings) -> Credentials:
    """Finds or makes this process's secret.

    Raises:
        ConfigError: The job needs a secret, and there is none.
    """
    if settings.secret:
        return Credentials(_chosen(settings))
    trust = _without_a_setting(cluster, settings)
    if trust is Trust.LAUNCHER:
        return Credentials(Keys(os.environ[_OPEN_MPI_KEY], trust))
    if trust is Trust.HOME:
        return Credentials(Keys(_key_in_home(cluster), trust))
    assert cluster.coordinator.address
    shared = MachineSecret(cluster.coordinator.address.port, settings.start_timeout)
    if trust is Trust.MACHINE:
        return Credentials(Keys(shared.text, trust), shared=shared)
    token = hmac.digest(shared.text.encode(), cluster.digest().encode(), "sha256")
    return Credentials(Keys("", trust), token, shared)


def of_an_onlooker(settings: config.Settings) -> Keys:
    """The keys that `kps status` tries. It makes no secret."""
    if settings.secret:
        return _chosen(settings)
    with contextlib.suppress(OSError):
        return Keys(config.secret_in(_key_file()), Trust.HOME)
    return Keys("", Trust.OPEN)


def home_is_shared() -> bool:
    """Whether the key file is on a network file system, so that other hosts should see it too."""
    device = _key_file().stat().st_dev
    pattern = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (?:{_NETWORK_FILE_SYSTEMS}) "
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    return bool(re.search(pattern, mounts, re.MULTILINE))


def _chosen(settings: config.Settings) -> Keys:
    if settings.secret == config.NO_SECRET:
        return Keys("", Trust.OPEN)
    return Keys(settings.secret, Trust.CHOSEN)


def _without_a_setting(cluster: Cluster, settings: config.Settings) -> Trust:
    if cluster.dynamic:  # No task knows the addresses of all the others.
        return Trust.HOME
    hosts = {task.address.host.lower() for task in cluster.tasks if task.address}
    if len(cluster.tasks) == 1 or all(map(network.names_loopback, hosts)):
        return Trust.MACHINE
    if all(task.address for task in cluster.tasks):
        # Containers that publish their ports under one host's name share nothing else.
        is_here = len(hosts) == 1 and network.is_own(endpoints.coordinator_ip(cluster, settings))
        return Trust.MACHINE if is_here else Trust.ADDRESSES
    has_key = cluster.job.startswith("mpirun") and os.environ.get(_OPEN_MPI_KEY)
    return Trust.LAUNCHER if has_key else Trust.HOME


def _key_file() -> Path:
    """A user with no home gets the root directory, and not a folder named `~`."""
    return Path("/", os.path.expanduser(_KEY_FILE).removeprefix("~/"))


def _key_in_home(cluster: Cluster) -> str:
    path = _key_file()
    try:
        if not path.exists():
            _make_key_file(path)
        found = path.stat()
        if found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise ConfigError(
                f"{path} holds the secret of your jobs, but other users can read or change it.\n"
                "  Delete it, and kps makes a new one. Or set KPS_SECRET on every task."
            )
        return config.secret_in(path)
    except OSError as error:
        raise ConfigError(
            f"{cluster.me.name} has no secret, and cannot keep one in {path}: {error.strerror}.\n"
            f"  {ADD_A_SECRET}"
        ) from None


def _make_key_file(path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_hex(32))
        draft.flush()
        os.fsync(draft.fileno())
        # Tasks start at once. A link is atomic on NFS too, and the first one to make it wins.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
