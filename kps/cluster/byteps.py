"""Reads the variables of a BytePS job."""

from kps import config
from kps.cluster.tasks import MOST_TASKS, Address, Cluster, Task
from kps.cluster.variables import Variables
from kps.errors import ConfigError

_TYPES = {"worker": "worker", "server": "ps", "scheduler": "scheduler"}


def asks_for_async() -> bool:
    env = Variables(config.environment())
    return bool(env.text("DMLC_ROLE") and env.number("BYTEPS_ENABLE_ASYNC", default=0, below=2))


def from_byteps(env: Variables) -> Cluster | None:
    role = env.text("DMLC_ROLE").lower()
    if not role:
        return None
    if role not in _TYPES:
        raise ConfigError(f"DMLC_ROLE is {role!r}, but must be worker, server or scheduler.")
    machines = env.number("DMLC_NUM_WORKER", least=1, below=MOST_TASKS + 1)
    # As in BytePS, a single machine looks for no scheduler.
    if role == "worker" and machines == 1 and env.text("BYTEPS_FORCE_DISTRIBUTED") != "1":
        return Cluster()

    host, port = (
        env.required("DMLC_PS_ROOT_URI"),
        env.number("DMLC_PS_ROOT_PORT", least=1, below=65536),
    )
    root = Address.of(host, port, "DMLC_PS_ROOT_URI")
    workers = [Task("worker", index) for index in range(machines)]
    server_count = env.number("DMLC_NUM_SERVER", below=MOST_TASKS + 1)
    servers = [Task("ps", index) for index in range(server_count)]
    tasks = (*workers, *servers, Task("scheduler", 0, root))
    interface = env.text("DMLC_INTERFACE")
    if role == "scheduler":
        return Cluster(tasks, tasks[-1], interface=interface)
    if role == "server":
        if not servers:
            raise ConfigError("DMLC_ROLE is server, but DMLC_NUM_SERVER is 0.")
        return Cluster(tasks, servers[0], any_index=True, interface=interface)
    slots = env.number("BYTEPS_LOCAL_SIZE", default=1, least=1)
    slot = env.number("BYTEPS_LOCAL_RANK", default=0 if slots == 1 else None, below=slots)
    me = workers[env.number("DMLC_WORKER_ID", below=machines)]
    return Cluster(tasks, me, slot, slots, interface=interface)
