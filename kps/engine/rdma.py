"""Whether this process can use RDMA, and on which device."""

import functools
import resource
from typing import NamedTuple

from kps.config import Settings
from kps.engine import library
from kps.engine.engine import to_exception
from kps.errors import ConfigError

_CARDS = ("verbs", "efa")


class Device(NamedTuple):
    provider: str
    name: str

    @property
    def is_card(self) -> bool:
        return self.provider in _CARDS

    def __str__(self) -> str:
        chosen = "" if self.is_card else ", as FI_PROVIDER asks"
        return f"libfabric's {self.provider} provider on {self.name}{chosen}"


@functools.cache
def device(ip: str = "") -> Device:
    """Opens the device that has the address `ip`, or else the first, and registers memory on it."""
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    found, error = library.CRdmaDevice(), library.CError()
    if library.load().kps_try_rdma(ip.encode(), found, error):
        raise to_exception(error)
    return Device(found.provider.decode(), found.device.decode())


def require(settings: Settings, ip: str = "") -> Device:
    """The device for a job that has asked for RDMA. There is no falling back to TCP."""
    if settings.encrypt is not False:
        raise ConfigError(
            "KPS_TRANSPORT=rdma (or DMLC_ENABLE_RDMA) asks for RDMA, which is not encrypted.\n"
            "  If you trust the network, set KPS_ENCRYPT=0 on every task. If not, set "
            "KPS_TRANSPORT=auto."
        )
    try:
        return device(ip)
    except ConfigError as error:
        raise ConfigError(f"{error} To do without RDMA, set KPS_TRANSPORT=auto.") from None
