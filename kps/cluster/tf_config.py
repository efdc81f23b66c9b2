"""Reads TF_CONFIG."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kps.cluster.tasks import WORKER_TYPES, Address, Cluster, Task
from kps.config import untyped
from kps.errors import ConfigError

_TYPES = (*WORKER_TYPES, "ps", "evaluator")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


def from_tf_config(text: str) -> Cluster:
    config = _lowered(_load(text), "TF_CONFIG")
    if config and not config.keys() & {"cluster", "sparsecluster", "task", "environment"}:
        raise ConfigError(
            f'TF_CONFIG has no "cluster", only {", ".join(map(repr, config))}. '
            f"It should look like {_EXAMPLE}"
        )
    task = _lowered(config.get("task"), 'TF_CONFIG\'s "task"')
    spec = config.get("cluster", config.get("sparsecluster"))
    listed = _lowered(spec, 'TF_CONFIG\'s "cluster"')
    is_sparse = isinstance(listed.get("worker"), Mapping) and len(listed["worker"]) <= 1
    if is_sparse and listed.keys() <= {"worker", "ps"} and task.get("type") is not None:
        return _dynamic(listed, task)
    return from_spec(spec, task.get("type"), task.get("index"), "TF_CONFIG")


def _dynamic(spec: dict[str, Any], task: dict[str, Any]) -> Cluster:
    """TFJob's dynamic workers: a worker is told of itself and all ps tasks, a ps task of itself."""
    kind, index = _known_type(task["type"], "TF_CONFIG"), _index(task.get("index"), 1, "TF_CONFIG")
    servers = _addresses(spec.get("ps"), "ps", "TF_CONFIG")
    if kind == "evaluator":
        return Cluster(me=Task(kind, index))
    if kind == "ps" and (len(servers) == 1 or index < len(servers)):
        me = Task(kind, index, servers[min(index, len(servers) - 1)])
        # Any other ps task waits until the running job calls it.
        return Cluster((me,) if index == 0 else (Task(kind, 0), me), me, dynamic=True)
    if kind != "worker" or str(index) not in spec["worker"]:
        raise ConfigError(
            f"TF_CONFIG describes dynamic workers, but has no address for {kind} {index}. "
            "Such a job takes only Worker and PS replicas."
        )
    address = Address.parse(spec["worker"][str(index)], "TF_CONFIG")
    me = Task(kind, index, address)
    # The hosts are named JOB-worker-INDEX, so each worker can tell those before it.
    named = re.fullmatch(rf"([^.]*-worker-){index}(\..*)?", address.host)
    elders = [
        Task(kind, i, Address(f"{named[1]}{i}{named[2] or ''}", address.port))
        for i in range(index)
        if named
    ]
    if index and not elders and not servers:
        raise ConfigError(
            f"TF_CONFIG lists only {me}, and kps cannot tell where the others are. Dynamic "
            "workers need a ps task, or host names like JOB-worker-INDEX."
        )
    tasks = (*(Task("ps", i, server) for i, server in enumerate(servers)), *elders, me)
    return Cluster(tasks, me, dynamic=True)


def from_spec(spec: object, task_type: object, task_index: object, source: str) -> Cluster:
    """Builds a cluster from TensorFlow's map of task types to addresses."""
    by_type = {
        _known_type(name, source): _addresses(listed, name, source)
        for name, listed in _lowered(spec, f'{source}\'s "cluster"').items()
    }
    tasks = tuple(
        Task(kind, index, address)
        for kind in (*WORKER_TYPES, "ps")
        for index, address in enumerate(by_type.get(kind, ()))
    )
    if task_type is None:
        if tasks:
            raise ConfigError(
                f'{source} lists a cluster but has no "task" with a "type", so this process '
                f"cannot tell which one it is. It should look like {_EXAMPLE}"
            )
        return Cluster()
    kind = _known_type(task_type, source)
    listed = by_type.get(kind, [])
    index = _index(task_index, len(listed), source)
    if kind == "evaluator" or (not tasks and kind != "ps" and index == 0):
        return Cluster(tasks, Task(kind, index))
    if index >= len(listed):
        raise ConfigError(
            f"{source} says that this task is {kind} {index}, but its cluster lists "
            f"{len(listed)} {kind} task(s). Indices start at 0."
        )
    _check(tasks, source)
    me = Task(kind, index, listed[index])
    beside = [task for task in tasks if task.address and task.address.host == listed[index].host]
    evaluators = len(by_type.get("evaluator", ()))
    return Cluster(tasks, me, local_index=beside.index(me), evaluators=evaluators)


def _load(text: str) -> Any:
    bare = untyped(text)
    if not bare:
        return {}
    try:
        return json.loads(bare, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at character {error.pos + 1}"
    except (ValueError, RecursionError):
        raise ConfigError(f"TF_CONFIG has an endless number or nesting: {bare[:200]}") from None
    try:  # Encoded twice, or escaped for a shell that never saw it.
        return json.loads(json.loads(f'"{bare}"'), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError:
        pass
    if any(quote in bare for quote in "\u201c\u201d\u2018\u2019"):
        advice = "It has typographic quotes; use plain double quotes."
    elif "'" in bare and '"' not in bare:
        advice = "It looks like a Python dict; set it with json.dumps(config), not str(config)."
    elif bare.startswith("{") and '"' not in bare:
        advice = "A shell removed its double quotes; put single quotes around the whole value."
    else:
        advice = f"It should look like {_EXAMPLE}"
    raise ConfigError(f"TF_CONFIG is not valid JSON ({problem}): {bare[:200]}\n  {advice}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"TF_CONFIG has the key {name!r} twice in one object.")
    return dict(pairs)


def _lowered(value: object, what: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{what} must be a JSON object, but is {value!r}. Example: {_EXAMPLE}")
    lowered = {str(key).strip().lower(): item for key, item in value.items()}
    if len(lowered) < len(value):
        raise ConfigError(f"{what} has keys that differ only in letter case: {list(value)}.")
    return lowered


def _known_type(name: object, source: str) -> str:
    kind = str(name).strip().lower()
    if kind not in _TYPES:
        raise ConfigError(f"{source} has the task type {name!r}. kps knows {', '.join(_TYPES)}.")
    return kind


def _addresses(listed: object, kind: str, source: str) -> list[Address]:
    if isinstance(listed, Mapping):
        by_index = {str(index): address for index, address in listed.items()}
        if by_index.keys() != set(map(str, range(len(by_index)))):
            raise ConfigError(f"{source} lists only {kind} {', '.join(by_index)}; kps needs all.")
        listed = [by_index[str(index)] for index in range(len(by_index))]
    if listed is None:
        return []
    if not isinstance(listed, list | tuple):
        raise ConfigError(f'{source} must list "{kind}" as ["host:port", ...], not as {listed!r}.')
    return [Address.parse(address, source) for address in listed]


def _index(value: object, listed: int, source: str) -> int:
    if value is None and listed <= 1:
        return 0
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal():
        raise ConfigError(f'{source} needs a task "index" of 0 or more, but has {value!r}.')
    return int(text)


def _check(tasks: tuple[Task, ...], source: str) -> None:
    if tasks[0].type == "ps":
        raise ConfigError(f"{source} lists ps tasks but no worker or chief.")
    seen: dict[str, Task] = {}
    for task in tasks:
        other = seen.setdefault(str(task.address).lower(), task)
        if other is not task:
            raise ConfigError(
                f"{source} gives {task.address} to both {other.name} and {task.name}. "
                "Tasks on one host need different ports."
            )
