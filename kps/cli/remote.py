"""The processes that `kps run` starts over ssh."""

import json
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
from collections import Counter

from kps import config
from kps.cli import local
from kps.cli.supervisor import Launch
from kps.cluster import torch_ranks
from kps.cluster.ranked import PORTS
from kps.cluster.tasks import Address
from kps.control import network
from kps.errors import ConfigError

_AGENT = [sys.executable, "-P", "-m", "kps.cli.agent"]
_FORWARDED = ("KPS_", "TF_", "KERAS_", "NCCL_", "FI_", "XLA_", "OMP_", "PYTHON")
_FORWARDED_NAMES = ("PATH", "LD_LIBRARY_PATH")
# A password prompt or a dead host must end in an error, and not in a wait.
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=20",
    "ConnectionAttempts=3",
    "ServerAliveInterval=15",
)


def job(
    workers: list[str], servers: list[str], command: list[str], ssh: str, extra: dict[str, str]
) -> list[Launch]:
    """The hosts are ssh destinations. Each needs this Python and directory at the same path."""
    if (count := len(workers + servers)) >= len(PORTS):
        raise ConfigError(
            f"The hosts have {count} slots, but `kps run` starts at most {len(PORTS) - 1} tasks. "
            "Use only the first N with -np N."
        )
    for host, slots in Counter(workers + servers).items():
        if slots > local.MOST_PROCESSES:
            raise ConfigError(
                f"{host} is listed with {slots} slots in all, and kps starts at most "
                f"{local.MOST_PROCESSES} processes on one machine."
            )
    local.make_room(count)
    client = [*_words(ssh), "-T", *(word for o in _SSH_OPTIONS for word in ("-o", o))]
    if not shutil.which(client[0]):
        raise ConfigError(f"Starting tasks on other hosts needs {client[0]}, which was not found.")
    names = {host: _real_name(client, host) for host in dict.fromkeys(workers + servers)}
    here = {host for host, name in names.items() if "@" not in host and _is_here(name)}
    if others := [name for host, name in names.items() if host not in here]:
        # `localhost` means nothing to the other hosts.
        outward = network.route_to(network.resolve(others[0]) or others[0]) or socket.gethostname()
        names |= {
            h: outward for h in here if network.is_loopback(network.resolve(names[h]) or "::1")
        }

    ports = iter(random.sample(PORTS, count + 1))
    torchs_port = str(next(ports))
    roles = {kind: hosts for kind, hosts in (("worker", workers), ("ps", servers)) if hosts}
    cluster = {
        k: [str(Address(names[h], next(ports))) for h in hosts] for k, hosts in roles.items()
    }
    environment = config.environment()
    forwarded = {
        name: value
        for name, value in environment.items()
        if name.startswith(_FORWARDED) or name in _FORWARDED_NAMES
    }
    launches = []
    for kind, hosts in roles.items():
        for index, host in enumerate(hosts):
            own = {"TF_CONFIG": local.tf_config(cluster, kind, index)}
            if kind == "worker":
                place = torch_ranks.Place.among([names[each] for each in workers], index)
                own |= torch_ranks.variables(place, names[workers[0]], extra, torchs_port)
            # On standard input, so the secret is on no command line and no shell sees the rest.
            orders = {
                "command": local.SERVER if kind == "ps" else command,
                "directory": os.getcwd(),
                "workers": max(1, workers.count(host)),
                "environment": forwarded | extra | own,
            }
            agent = _AGENT if host in here else [*client, host, f"exec {shlex.join(_AGENT)}"]
            launches.append(
                Launch(
                    f"{kind} {index}", agent, environment, kind == "ps", json.dumps(orders), host
                )
            )
    return launches


def _words(ssh: str) -> list[str]:
    try:
        words = shlex.split(ssh)
    except ValueError as error:
        raise ConfigError(f"--ssh is {ssh!r}, which a shell could not read: {error}.") from None
    if not words or words[0].startswith("-"):
        raise ConfigError(f"--ssh is {ssh!r}, but must be a whole command, such as 'ssh -p 2222'.")
    return words


def _real_name(client: list[str], destination: str) -> str:
    """What the user's ssh configuration makes of a host's name."""
    try:
        settings = subprocess.run(
            [*client, "-G", destination],
            capture_output=True,
            errors="replace",
            timeout=20,
            stdin=subprocess.DEVNULL,
        ).stdout
    except subprocess.TimeoutExpired:
        settings = ""
    except OSError as error:
        raise ConfigError(f"Cannot start {client[0]}: {error.strerror}.") from None
    lines = (line.split() for line in settings.splitlines())
    return next(
        (words[1] for words in lines if words[:-1] == ["hostname"]), destination.rpartition("@")[2]
    )


def _is_here(name: str) -> bool:
    ip = network.resolve(name)
    return ip is not None and network.is_own(ip)
