"""On which of its host's addresses a task listens."""

import socket
import time

from kps.clock import patient_clock
from kps.cluster.tasks import Cluster
from kps.config import Settings
from kps.control import network
from kps.errors import ConfigError, DeadlineError
from kps.log import logger

_RETRY_SECONDS = 0.5


def for_control(cluster: Cluster) -> str:
    assert cluster.me.address
    return _own_ip(cluster, cluster.me.address.host) or network.wildcard()


def for_data(cluster: Cluster, settings: Settings) -> tuple[str, str]:
    """The IP address to listen on, and the name or address under which peers find it."""
    if cluster.interface:
        if ip := network.interface_ip(cluster.interface):
            return ip, ip
        names = ", ".join(name for _, name in socket.if_nameindex())
        raise ConfigError(
            f"DMLC_INTERFACE is {cluster.interface!r}, but no interface of that name has an IPv4 "
            f"address. This host has {names}."
        )
    address = cluster.me.address or cluster.coordinator.address
    assert address
    host = address.host
    found = network.resolve(host) if cluster.me.address else coordinator_ip(cluster, settings)
    if ip := _own_ip(cluster, host):
        return ip, ip
    # A fixed port may be forwarded to this task from an address that is not its own.
    forwarded = cluster.me.address and settings.data_port
    if (
        found
        and not network.is_loopback(found)
        and not forwarded
        and (ip := network.route_to(found))
    ):
        return ip, ip
    return network.wildcard(), host


def _own_ip(cluster: Cluster, host: str) -> str | None:
    """The address of `host`, if that is on this machine and is what the peers will dial."""
    ip = network.resolve(host)
    if not ip or not network.is_own(ip):
        return None
    if not network.is_loopback(ip) or host in (ip, "localhost"):
        return ip
    # Debian maps a machine's own name to 127.0.1.1, which serves only a job on that machine.
    hosts = {task.address.host if task.address else None for task in cluster.tasks}
    return ip if hosts == {host} else None


def coordinator_ip(cluster: Cluster, settings: Settings) -> str:
    """Waits until the coordinator's name resolves."""
    assert cluster.coordinator.address
    host, clock = cluster.coordinator.address.host, patient_clock(settings.start_timeout)
    if not (ip := network.resolve(host)):
        logger.info("%s is waiting for the name %s to resolve.", cluster.me.name, host)
    while not ip:
        if clock.read() > settings.start_timeout:
            raise DeadlineError(
                f"{cluster.me.name} waited {settings.start_timeout:.0f} s for the job to start.\n"
                f"  Missing: {cluster.coordinator} (no such host name).\n"
                "  Check the name, or run `kps doctor` on this host."
            )
        time.sleep(_RETRY_SECONDS)
        ip = network.resolve(host)
    return ip
