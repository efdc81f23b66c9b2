"""Names, addresses and probes."""

import contextlib
import errno
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kps.cluster.tasks import Address

_PROBE_SECONDS = 1.0
_SIOCGIFADDR = 0x8915

NO_NAME = "no such host name"
REFUSED = "connection refused"
RUNNING = "it is running but has not joined, so it may have another KPS_SECRET or another cluster"


def resolve(host: str) -> str | None:
    """The IP address of `host`, or None for now. IPv4 is preferred, so that all tasks agree."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def names_loopback(host: str) -> bool:
    """Whether `host` means this machine wherever it is read. No name server is asked."""
    try:
        return is_loopback(host)
    except ValueError:
        return host == "localhost"


def is_own(ip: str) -> bool:
    try:
        with socket.socket(family_of(ip)) as trial:
            trial.bind((ip, 0))
    except OSError:
        return False
    return True


def wildcard() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def route_to(ip: str) -> str | None:
    """This host's address on the interface that leads to `ip`. Nothing is sent."""
    try:
        with socket.socket(family_of(ip), socket.SOCK_DGRAM) as trial:
            trial.connect((ip, 9))
            return str(trial.getsockname()[0])
    except OSError:
        return None


def interface_ip(name: str) -> str | None:
    with socket.socket() as control:
        try:
            reply = fcntl.ioctl(control, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
        except OSError:
            return None
    return socket.inet_ntoa(reply[20:24])


class _TcpSocket(NamedTuple):
    """One row of the kernel's table of the TCP sockets in this network namespace."""

    ip: str
    port: int
    far_port: int  # 0 for a socket that listens.
    user: int
    inode: int  # 0 once its process has closed it.


def _sockets_on(port: int) -> Iterator[_TcpSocket]:
    for table in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[1].endswith(f":{port:04X}"):
                words = [int(fields[1][i : i + 8], 16) for i in range(0, len(fields[1]) - 5, 8)]
                ip = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                far_port = int(fields[2][-4:], 16)
                plain = str(getattr(ip, "ipv4_mapped", None) or ip)
                yield _TcpSocket(plain, port, far_port, int(fields[7]), int(fields[9]))


def is_own_user(connection: socket.socket) -> bool:
    """Whether this process's user is at the other end of a Unix socket."""
    _, user, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return bool(user == os.geteuid())


def is_another_users(ip: str, port: int) -> bool:
    """Whether this address is on this machine, and held by a user other than this one or root."""
    return is_own(ip) and any(
        each.ip in (ip, "0.0.0.0", "::") and each.user not in (0, os.geteuid())
        for each in _sockets_on(port)
    )


def comes_from_own_user(connection: socket.socket) -> bool:
    """Whether this process's user, on this machine, has dialled an accepted TCP connection."""
    ip, port = connection.getpeername()[:2]
    wanted = (ip.removeprefix("::ffff:"), connection.getsockname()[1], os.geteuid())
    return any(
        (each.ip, each.far_port, each.user) == wanted and each.inode for each in _sockets_on(port)
    )


def holder_of(port: int) -> str:
    """Names the process that listens on a TCP port of this host."""
    sockets = {f"socket:[{each.inode}]" for each in _sockets_on(port) if not each.far_port}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if sockets & {
                os.path.basename(os.path.realpath(fd)) for fd in (process / "fd").iterdir()
            }:
                command = " ".join(
                    (process / "cmdline").read_text(errors="replace").replace("\0", " ").split()
                )
                return f"process {process.name} ({command[:120]})"
    return "a process of another user or container"


def reaches_local(name: str) -> bool:
    """Whether the abstract Unix socket `name` is on this host, in this network namespace."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(f"\0{name}") in (0, errno.EAGAIN)


class Knock(socket.socket):
    """Finds out whether a port takes connections, with no wait."""

    def __init__(self, ip: str, port: int) -> None:
        super().__init__(family_of(ip))
        self.setblocking(False)
        self.connect_ex((ip, port))

    def is_answered(self) -> bool:
        try:
            return bool(self.getpeername())
        except OSError:
            return False


def diagnose(address: Address) -> str:
    """Why the task with this control address may not have joined."""
    ip = resolve(address.host)
    if ip is None:
        return NO_NAME
    try:
        probe = socket.create_connection((ip, address.port), _PROBE_SECONDS)
    except ConnectionRefusedError:
        return REFUSED
    except TimeoutError:
        return "no answer: the host is down, or a firewall is in the way"
    except OSError as error:
        return str(error.strerror).lower()
    with probe:
        try:
            greets_like_zeromq = probe.recv(1) == b"\xff"
        except OSError:
            greets_like_zeromq = False
    if greets_like_zeromq:
        return RUNNING
    return "something that is not kps listens there"
