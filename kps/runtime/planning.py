"""From a generation's members to an engine and its plan."""

import collections
import importlib
import secrets
from collections.abc import Iterable

from kps.cluster.tasks import SERVING_TYPES, WORKER_TYPES, Cluster
from kps.config import Settings
from kps.control import network, placement
from kps.control.keys import Keys
from kps.control.messages import Member, Proposal
from kps.engine import nvidia, rdma
from kps.engine.engine import Engine, Peer, Plan
from kps.errors import ConfigError
from kps.runtime import cores

_MOST_THREADS = 8
_MOST_CONNECTIONS = 256  # Each thread has one to each task.


def open_engine(cluster: Cluster, settings: Settings, ip: str) -> Engine:
    # BytePS's scheduler has data links only after a change of members.
    if settings.rdma and (cluster.me.type != "scheduler" or settings.min_workers):
        rdma.require(settings, len(cluster.tasks) * cluster.slots, ip)
    offset = cluster.local_index * cluster.slots + cluster.slot
    port = settings.data_port and settings.data_port + offset
    try:
        return Engine(ip, port)
    except ConfigError as error:
        if not port:
            raise
        raise ConfigError(
            f"{cluster.me} {error}.\n  It is held by {network.holder_of(port)}. Choose another "
            "KPS_DATA_PORT, or unset it and kps takes a free one."
        ) from None


def member(cluster: Cluster, settings: Settings, engine: Engine, host: str, control: str) -> Member:
    """How this process introduces itself to the others."""
    me = cluster.me
    return Member(
        type=me.type,
        index=me.index,
        slot=cluster.slot,
        slots=cluster.slots,
        incarnation=secrets.token_hex(8),
        address=str(me.address or host),
        host=host,
        port=engine.port,
        local_name=engine.local_name,
        shares_memory=settings.shares_memory,
        traces=settings.timeline is not None,
        control=control,
        gpu=me.type not in SERVING_TYPES and nvidia.may_have_gpu(),
        encrypts=settings.encrypt is not False,
        always_encrypts=settings.encrypt is True,
        rdma=settings.rdma,
        threads=settings.threads or 0,
        cores=cores.limits(),
    )


def plan(formed: Proposal, me: Member, keys: Keys) -> Plan:
    members, generation = formed.members, formed.generation
    first_on: dict[int, int] = {}
    hosts = [
        first_on.setdefault(machine, i) if member.shares_memory else i
        for i, (member, machine) in enumerate(zip(members, formed.machines, strict=True))
    ]
    workers = len(generation.workers)
    summing = [i for i, member in enumerate(members) if member.type != "scheduler"]
    parts = dict(zip(summing, placement.shares([hosts[i] for i in summing], workers), strict=True))
    shares = [parts.get(i, 0.0) for i in range(len(members))]
    ips = {host: network.resolve(host) or host for host in {member.host for member in members}}
    holders = placement.holders(members, hosts)
    roles = [(host, shares[i], i in holders) for i, host in enumerate(hosts)]
    peers = [
        Peer(m.name, m.incarnation, m.address, ips[m.host], m.local_name, m.port, *role)
        for m, role in zip(members, roles, strict=True)
    ]
    own = [member.incarnation for member in members].index(me.incarnation)
    # A later generation would overwrite the file.
    tracing = members[0].traces and generation.number == 1
    if encrypts := _encrypts(formed, ips.values()) and len(set(hosts)) > 1:
        importlib.import_module("ssl")  # The engine then finds the OpenSSL that came with Python.
    return Plan(
        peers,
        workers,
        own,
        generation.number,
        keys.for_data(generation.id),
        tracing,
        _threads(formed, shares),
        keys.for_tls(generation.id) if encrypts else None,
        formed.tries_links,
        me.rdma and len(set(hosts)) > 1,
    )


def _encrypts(formed: Proposal, ips: Iterable[str]) -> bool:
    """Whether the TCP connections are encrypted. Every member comes to the same answer."""
    if any(member.always_encrypts for member in formed.members):
        return True
    # `machines` rests on the names of Unix sockets, which anyone can copy to another machine.
    is_one_machine = len(set(formed.machines)) == 1 and all(map(network.is_own, ips))
    return formed.members[0].encrypts and not is_one_machine


def _threads(formed: Proposal, shares: list[float]) -> int:
    """Every task has as many, since each thread talks to its like. That is the most that any wants.

    A worker leaves most of its cores to training.
    """
    if chosen := max(each.threads for each in formed.members):
        return chosen
    tasks_on = collections.Counter(formed.machines)
    wanted = max(
        cores.share_within(each.cores, tasks_on[machine]) // (4 if each.works else 1)
        for each, machine, share in zip(formed.members, formed.machines, shares, strict=True)
        if each.works or share
    )
    return max(1, min(wanted, _MOST_THREADS, _MOST_CONNECTIONS // len(shares)))


def machine_of(me: Member, formed: Proposal) -> str:
    """A name for it, on which its processes agree."""
    return formed.members[formed.machines[formed.members.index(me)]].incarnation


def listed_place(cluster: Cluster) -> tuple[int, int]:
    """The local rank and size as the launcher's list has them, for when not all tasks have met."""
    me = cluster.me
    beside = [
        task
        for task in (() if cluster.dynamic else cluster.tasks)
        if task.type in WORKER_TYPES and task.address and me.address
        if task.address.host == me.address.host
    ]
    if me not in beside:
        return cluster.slot, cluster.slots
    return beside.index(me) * cluster.slots + cluster.slot, len(beside) * cluster.slots


def local_places(formed: Proposal) -> dict[str, tuple[int, int]]:
    """Each worker's local rank and size, by name and in rank order."""
    machines = formed.machines[: len(formed.generation.workers)]
    return {
        formed.members[rank].name: (machines[:rank].count(machine), machines.count(machine))
        for rank, machine in enumerate(machines)
    }
