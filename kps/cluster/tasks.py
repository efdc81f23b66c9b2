"""A job's tasks, as a launcher describes them."""

import hashlib
import re
from dataclasses import dataclass

from kps.errors import ConfigError

WORKER_TYPES = ("chief", "master", "worker")  # In rank order.
SERVING_TYPES = ("ps", "scheduler")  # They run no script.
MOST_TASKS = 100_000  # A larger count is a typing error, and its list could fill the memory.


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, source: str) -> "Address":
        pattern = r"(?:(?:grpc|tcp)://)?(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\w*))?"
        found = re.fullmatch(pattern, text.strip(), re.ASCII) if isinstance(text, str) else None
        if not found:
            raise ConfigError(
                f"{source} has the address {text!r}. Write one host:port for each task, "
                "or [host]:port for IPv6."
            )
        if not re.fullmatch("[0-9]{1,9}", found[3] or "") or not 0 < int(found[3]) < 65536:
            raise ConfigError(
                f"{source} has the address {text!r}, which needs a port from 1 to 65535, "
                f"as in {cls(found[1] or found[2], 2222)}."
            )
        return cls(found[1] or found[2], int(found[3]))

    @classmethod
    def of(cls, host: str, port: int, source: str) -> "Address":
        """`host` is as it was typed, and may be a bare IPv6 address."""
        is_bare = host.count(":") > 1 and not host.startswith("[")
        return cls.parse(f"[{host}]:{port}" if is_bare else f"{host}:{port}", source)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Task:
    type: str
    index: int
    address: Address | None = None  # Of its control port, if the launcher names one.

    @property
    def name(self) -> str:
        return f"{self.type} {self.index}"

    def __str__(self) -> str:
        return f"{self.name} at {self.address}" if self.address else self.name


@dataclass(frozen=True)
class Cluster:
    """What one process knows of its job before it has met the others.

    Attributes:
        tasks: Workers in rank order, then ps tasks, then any scheduler. Empty for a job of one.
        me: This process's task.
        slot: Which of its task's `slots` processes this is.
        any_index: Whether the coordinator is to choose this task's index.
        job: Tells this job from others with the same tasks.
        interface: The network interface for data, if the launcher names one.
        local_index: This task's number among those on its host, as far as the launcher tells.
        dynamic: Whether workers come and go unlisted. `tasks` then has only those that are known,
            with the one at which they gather first.
        evaluators: How many are listed beside `tasks`.
    """

    tasks: tuple[Task, ...] = ()
    me: Task = Task("worker", 0)
    slot: int = 0
    slots: int = 1
    any_index: bool = False
    job: str = ""
    interface: str = ""
    local_index: int = 0
    dynamic: bool = False
    evaluators: int = 0

    @property
    def coordinator(self) -> Task:
        """The task at which the others gather."""
        return self.tasks[-1] if self.tasks[-1].type == "scheduler" else self.tasks[0]

    @property
    def alone(self) -> bool:
        just_one = len(self.tasks) * self.slots == 1 and not self.dynamic
        return not self.tasks or just_one or self.me.type == "evaluator"

    def digest(self) -> str:
        """Equal on tasks that were given the same cluster."""
        listing = "\n".join([self.job, *map(str, () if self.dynamic else self.tasks)]).lower()
        return hashlib.sha256(listing.encode()).hexdigest()[:16]
