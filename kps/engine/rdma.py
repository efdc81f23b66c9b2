"""Whether this process can use RDMA, and on which device."""

import functools
import os
import resource
from typing import NamedTuple

from kps.config import Settings, untyped
from kps.engine import library
from kps.engine.engine import to_exception
from kps.errors import ConfigError

_CARDS = ("verbs", "efa")
_CHOICES = ("FI_PROVIDER", "FI_VERBS_IFACE", "FI_EFA_IFACE")
# libfabric sizes its queue for so many peers. Its default of 1024 is more than soft-RoCE allows.
_LEAST_PEERS = 120


class Device(NamedTuple):
    provider: str
    name: str

    @property
    def is_card(self) -> bool:
        return self.provider in _CARDS

    def __str__(self) -> str:
        doubt = "" if self.is_card else ", which FI_PROVIDER asks for in place of verbs or efa"
        return f"libfabric's {self.provider} provider on {self.name}{doubt}"


def _prepare(peers: int) -> None:
    """libfabric reads its variables once, when it is first used."""
    for name in _CHOICES:  # It would take an empty one to rule out every device.
        if value := untyped(os.environ.pop(name, "")):
            os.environ[name] = value
    # Before Linux 5.13, a fork would otherwise take pages from under the card, and EFA would abort.
    os.environ.setdefault("RDMAV_FORK_SAFE", "1")
    # kps registers no memory that can be freed, so nothing need hook the process's allocator.
    os.environ.setdefault("FI_MR_CACHE_MONITOR", "disabled")
    os.environ.setdefault("FI_UNIVERSE_SIZE", str(max(peers, _LEAST_PEERS)))
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))


@functools.cache
def device(ip: str = "") -> Device:
    """Opens the device that has the address `ip`, or else the first, and registers memory on it."""
    _prepare(peers=0)
    found, error = library.CRdmaDevice(), library.CError()
    if library.load().kps_try_rdma(ip.encode(), found, error):
        raise to_exception(error)
    return Device(found.provider.decode(), found.device.decode())


def require(settings: Settings, peers: int, ip: str = "") -> Device:
    """The device for a job that has asked for RDMA. There is no falling back to TCP."""
    if settings.encrypt is not False:
        raise ConfigError(
            "KPS_TRANSPORT=rdma (or DMLC_ENABLE_RDMA) asks for RDMA, which is not encrypted.\n"
            "  If you trust the network, set KPS_ENCRYPT=0 on every task. If not, set "
            "KPS_TRANSPORT=auto."
        )
    _prepare(peers)
    try:
        return device(ip)
    except ConfigError as error:
        raise ConfigError(f"{error} To do without RDMA, set KPS_TRANSPORT=auto.") from None
