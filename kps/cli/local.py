"""The processes that a launcher starts on its own machine."""

import contextlib
import json
import resource
import secrets
import socket
import sys

from kps import config
from kps.cli.supervisor import Launch
from kps.cluster import nesting, torch_ranks
from kps.cluster.resolver import SLOT_VARIABLE, SLOTS_VARIABLE
from kps.cluster.tasks import WORKER_TYPES, Cluster
from kps.errors import ConfigError
from kps.runtime import cores, files

SERVER = [sys.executable, "-P", "-m", "kps", "server"]
MOST_PROCESSES = 512  # On one machine. A larger count is a typing error that would exhaust it.
_FILES_FOR_EACH, _OTHER_FILES = 5, 32  # A process has three pipes, a mailbox and a port.


def job(
    stack: contextlib.ExitStack,
    workers: int,
    servers: int | None,
    command: list[str],
    extra: dict[str, str],
) -> list[Launch]:
    """A whole job. Its ports stay reserved until `stack` closes."""
    environment = shared_by(workers) | extra | nesting.for_own_job()
    if servers is not None:
        environment[config.APART_VARIABLE] = "1"
    counts = {"worker": workers, "ps": servers or 0}
    _refuse_crowd(sum(counts.values()))
    cluster = {kind: [_reserve(stack) for _ in range(n)] for kind, n in counts.items() if n}
    host, _, port = _reserve(stack).rpartition(":")

    def of_torch(rank: int) -> dict[str, str]:
        place = torch_ranks.Place(rank, workers, rank, workers)
        return torch_ranks.variables(place, host, environment, port)

    return [
        Launch(
            f"{kind} {index}",
            SERVER if kind == "ps" else command,
            environment
            | {"TF_CONFIG": tf_config(cluster, kind, index)}
            | ({} if kind == "ps" else of_torch(index)),
            serves=kind == "ps",
        )
        for kind, count in counts.items()
        for index in range(count)
    ]


def task(cluster: Cluster, slots: int, command: list[str], extra: dict[str, str]) -> list[Launch]:
    """This machine's task of a larger job. Only a worker has several processes."""
    me = cluster.me
    if me.type not in WORKER_TYPES:
        return [
            Launch(me.name, command if me.type == "evaluator" else SERVER, shared_by(1) | extra)
        ]
    _refuse_crowd(slots)
    environment = shared_by(slots) | extra
    workers = [each for each in cluster.tasks if each.type in WORKER_TYPES]
    node, first = workers.index(me), workers[0].address

    def of_torch(slot: int) -> dict[str, str]:
        place = torch_ranks.Place(node * slots + slot, len(workers) * slots, slot, slots)
        is_set = slots == 1 and "RANK" in environment
        return {} if is_set or not first else torch_ranks.variables(place, first.host, environment)

    return [
        Launch(
            me.name if slots == 1 else f"{me.name}.{slot}",
            command,
            environment | of_torch(slot) | {SLOT_VARIABLE: str(slot), SLOTS_VARIABLE: str(slots)},
        )
        for slot in range(slots)
    ]


def make_room(processes: int) -> None:
    """Makes sure that this launcher can hold the descriptors of so many processes."""
    files.make_room(processes)
    needed = _FILES_FOR_EACH * processes + _OTHER_FILES
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
        raise ConfigError(
            f"Starting {processes} processes takes {needed} open files, but the limit is {limit}. "
            "Start fewer, or raise `ulimit -Hn`."
        )


def _refuse_crowd(processes: int) -> None:
    if processes > MOST_PROCESSES:
        raise ConfigError(
            f"That is {processes} processes on one machine, and kps starts at most "
            f"{MOST_PROCESSES}. One worker for each GPU is usual."
        )
    make_room(processes)


def secret(settings: config.Settings) -> dict[str, str]:
    """The variables that give a whole job one: the user's, or else a random one."""
    return {
        "KPS_SECRET": settings.secret or secrets.token_hex(16),
        config.MADE_SECRET_VARIABLE: "" if settings.secret else "1",
    }


def shared_by(workers: int) -> dict[str, str]:
    """This process's environment, for one of so many workers that share the machine."""
    threads = str(cores.share(workers, children=True))
    defaults = {
        "TF_NUM_INTRAOP_THREADS": threads,
        "OMP_NUM_THREADS": threads,
        "PYTHONUNBUFFERED": "1",
    }
    return defaults | config.environment()


def tf_config(cluster: dict[str, list[str]], kind: str, index: int) -> str:
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})


def _reserve(stack: contextlib.ExitStack) -> str:
    # Bound but not listening: the task can take the port, and the kernel gives it to nobody else.
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"
