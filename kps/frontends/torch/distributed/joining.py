"""Finds or starts the job behind `init_process_group("kps")`."""

import inspect
import multiprocessing.util
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from kps import config
from kps.cluster import ranked, torch_ranks
from kps.cluster.resolver import ClusterResolver, resolve
from kps.cluster.tasks import Address
from kps.cluster.variables import Variables
from kps.collectives import objects
from kps.errors import ConfigError
from kps.frontends.torch.distributed.process_group import NAME, ProcessGroup
from kps.ops.torch.gpu_check import check
from kps.runtime import session

_stores: list[Any] = []  # Rank 0's must outlast its process group, for as long as it serves.


def init_process_group(plain: Any, *args: Any, **kwargs: Any) -> None:
    """Joins the launcher's job first, whose ps tasks and ranks torch knows nothing of."""
    call = inspect.signature(plain).bind(*args, **kwargs)
    given = call.arguments
    is_for_launcher = given.get("store") is None and given.get("init_method") in (None, "env://")
    if str(given.get("backend")).lower() == NAME and is_for_launcher and not dist.is_initialized():
        is_launched = session.has_peers() or resolve().tasks
        if is_launched or (given.get("world_size", -1) < 0 and not os.environ.get("WORLD_SIZE")):
            _join(None, given.get("timeout"))
            job = session.current()
            size = job.first_size or 1
            rank = min(job.rank, size - 1)  # A newcomer may be one more than the job began with.
            _require_place(given.get("rank", -1), given.get("world_size", -1))
            store, host = _new_store(given.get("timeout") or dist.default_pg_timeout)
            own = torch_ranks.Place(rank, size, job.local_rank, job.local_size)
            host, port = os.environ.get("MASTER_ADDR") or host, os.environ.get("MASTER_PORT", "")
            os.environ.update(torch_ranks.variables(own, host, config.environment(), port))
            given.update(store=store, init_method=None, rank=rank, world_size=size)
    plain(*call.args, **call.kwargs)


def create(options: Any, _: Any) -> ProcessGroup:
    """Makes the default group or a subgroup."""
    ranks, is_own = options.global_ranks_in_group, False
    if not session.current_if_any():
        if ranks:
            raise ConfigError(
                f'new_group with backend="{NAME}" needs a job. Call kps.init() on every rank first.'
            )
        is_own = not resolve().tasks and options.group_size > 1
        _join(_from_store(options) if is_own else None, options.timeout)
    if not ranks:
        _require_place(options.group_rank, options.group_size)
        check.working_ways()  # All workers make this check, and so a subgroup cannot.
    session.current().stay_for_groups()
    is_default = options.timeout == dist.default_pg_timeout
    defers = is_default and config.environment().get("KPS_STALL_TIMEOUT")
    group = ProcessGroup(options, ranks, 0 if defers else options.timeout.total_seconds())
    if is_own:
        group.on_shutdown = session.shutdown
    return group


def _join(resolver: Any, timeout: timedelta | None) -> None:
    is_given = timeout and timeout != dist.default_pg_timeout
    session.init(resolver, start_timeout=timeout.total_seconds() if timeout and is_given else None)
    if multiprocessing.parent_process():  # Such a process may end without its exit handlers.
        multiprocessing.util.Finalize(None, session.shutdown, exitpriority=0)


def _require_place(rank: int, size: int) -> None:
    job = session.current()
    if not job.replay and (rank not in (-1, job.rank) or size not in (-1, job.size)):
        raise ConfigError(
            f"init_process_group was given rank {rank} of {size}, but the launcher has made this "
            f"process rank {job.rank} of {job.size}.\n  Leave both out, or start as many workers "
            "as the script asks for."
        )


def _new_store(timeout: timedelta) -> tuple[Any, str]:
    """Returns the store, and rank 0's address. It listens only where the job's own ports do."""
    job = session.current()
    if job.alone or job.replay:  # It would be lost with rank 0.
        return dist.HashStore(), "127.0.0.1"
    host, port = job.plan.peers[0].ip, 0
    if job.rank == 0:
        family = socket.AF_INET6 if ":" in job.ip else socket.AF_INET
        listener = socket.create_server((job.ip, 0), family=family, backlog=socket.SOMAXCONN)
        port, descriptor = listener.getsockname()[1], listener.detach()
        options = {"wait_for_workers": False, "master_listen_fd": descriptor}
        _stores.append(dist.TCPStore(host, port, None, True, timeout, **options))
    port = objects.broadcast_object(port)
    return _stores[-1] if job.rank == 0 else dist.TCPStore(host, port, None, False, timeout), host


def _from_store(options: Any) -> ClusterResolver:
    """For processes that the script has started itself, as with `torch.multiprocessing.spawn`."""
    store = root = options.store
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    if options.group_rank == 0:
        host = getattr(root, "host", os.environ.get("MASTER_ADDR")) or socket.gethostname()
        with socket.socket() as free:
            free.bind(("", 0))
            store.set("coordinator", str(Address.of(host, free.getsockname()[1], "MASTER_ADDR")))
    found = {"KPS_COORDINATOR": store.get("coordinator").decode()} | config.environment()
    place = {"RANK": str(options.group_rank), "WORLD_SIZE": str(options.group_size)}
    cluster = ranked.from_torchrun(Variables(found | place | {"KPS_SERVERS": ""}))
    assert cluster
    return ClusterResolver(cluster)
