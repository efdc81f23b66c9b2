"""What tasks and the coordinator say to each other, as JSON."""

import dataclasses
import functools
import json
import typing
from dataclasses import dataclass
from typing import Any

import msgspec

from kps.cluster.tasks import WORKER_TYPES

MAX_BYTES = 4 << 20
MAX_JOIN_BYTES = 4 << 10  # With fixed membership, the only message that a control port takes.
MAX_STATUS_BYTES = 1 << 20


@dataclass(frozen=True)
class Member:
    """One process, and how to reach its engine."""

    type: str
    index: int
    slot: int  # A task may run several processes.
    slots: int
    incarnation: str  # New each time the process starts.
    address: str  # For messages.
    host: str  # Name or IP address of the data port.
    port: int
    local_name: str
    shares_memory: bool
    traces: bool
    control: str = ""  # Its control port's address, where membership may change.
    gpu: bool = False  # Whether its machine may have one.
    encrypts: bool = False
    always_encrypts: bool = False  # Whether it asks for that even in a job on one machine.
    rdma: bool = False
    leaving: bool = False  # Whether it has been told to end, and so is to hand over its tables.
    threads: int = 0  # Its KPS_THREADS, if that is set.
    cores: tuple[int, int] = (1, 1)  # As `cores.limits`.

    @property
    def task(self) -> str:
        return f"{self.type} {self.index}"

    @property
    def name(self) -> str:
        return self.task if self.slots == 1 else f"{self.task}.{self.slot}"

    @property
    def who(self) -> str:
        return f"{self.name} at {self.address}"

    @property
    def key(self) -> str:
        return f"{self.name}/{self.incarnation}"

    @property
    def works(self) -> bool:
        return self.type in WORKER_TYPES


def links_differ(theirs: Member, encrypts: bool, rdma: bool, name: str) -> str:
    """Why `theirs` can have no link to the task `name`, whose settings are given. Or nothing."""
    for setting, there, here in (
        ("RDMA (KPS_TRANSPORT or DMLC_ENABLE_RDMA)", theirs.rdma, rdma),
        ("KPS_ENCRYPT", theirs.encrypts, encrypts),
    ):
        if there != here:
            first, second = ("on", "off") if there else ("off", "on")
            states = f"{first} for {theirs.name} and {second} for {name}"
            return f"{setting} is {states}; set it alike on all tasks"
    return ""


def name_in(key: str) -> str:
    return key.rpartition("/")[0]


@dataclass(frozen=True)
class Join:
    """A process's whole state. It repeats this until the job starts, so nothing can get lost."""

    version: str
    cluster: str
    member: Member
    any_index: bool = False  # Asks the coordinator to choose the index.
    roster: str = ""  # The roster that `machine` answers.
    machine: int = -1  # The first of its members whose Unix socket this process reaches.
    min_workers: int = 0
    origin: dict[str, str] = dataclasses.field(default_factory=dict)  # See `kps.control.origin`.


@dataclass(frozen=True)
class Rival:
    """Sent to a task's port by a process that was started as the same task, and found it taken."""

    cluster: str
    origin: dict[str, str]


@dataclass(frozen=True)
class Identify:
    """Asks the process at a listed address which tokens it holds."""

    task: str  # The name under which that address is listed.


@dataclass(frozen=True)
class Identity:
    fingerprints: list[str]  # The SHA-256 of each token, which a stranger may see.


@dataclass(frozen=True)
class Waiting:
    missing: dict[str, str]  # By task name, why it is missing if the coordinator knows.


@dataclass(frozen=True)
class Roster:
    """Everyone is here. Each now resolves the others' names, and finds who shares its machine."""

    id: str
    members: list[Member]
    secret: str = dataclasses.field(default="", repr=False)  # The job's data keys depend on it.
    origin: dict[str, str] = dataclasses.field(default_factory=dict)  # Of all members together.


@dataclass(frozen=True)
class Start:
    roster: str
    machines: list[int]
    generation: int


@dataclass(frozen=True)
class Refuse:
    why: str


@dataclass(frozen=True)
class CallOff:
    """The coordinator has found that the job must not start."""

    why: str


@dataclass(frozen=True)
class GiveUp:
    """The coordinator's deadline has passed."""

    missing: dict[str, str]


@dataclass(frozen=True)
class Generation:
    number: int
    id: str
    workers: list[str]  # Their keys, in rank order, which is the order of their age.
    former: list[str] = dataclasses.field(default_factory=list)  # Names of those it is without.

    @property
    def all_names(self) -> set[str]:
        """The names of all workers that the job has had."""
        return {*map(name_in, self.workers), *self.former}


@dataclass(frozen=True)
class Record:
    """What a process has agreed to."""

    key: str
    formed: Generation  # Number 0 until it has been in one.
    attempts: list[Generation]  # Accepted since, and not seen to form.
    finished: int = 0  # The point at which its script came to an end, if it has.
    why: str = ""  # If it was dismissed.
    error: str = ""  # The exception that ended its script, which ends the whole job.


@dataclass(frozen=True)
class Status:
    """All that a process has to say once the job has started."""

    version: str
    cluster: str
    job: str  # The id of the first generation.
    member: Member
    record: Record
    contacts: list[str]  # The control addresses of its generation.
    cut_off: list[str]  # Those that do not answer it.
    ended: list[Record]
    ballot: int = 0  # Rises with each change of `member`, `record` or `waiting`.
    serial: int = 0  # Rises with any change.
    waiting: bool = False  # For a next generation.
    accepted: str = ""
    point: int = 0  # How far it is in the script.
    machine: str = ""
    live: bool = False  # Whether it knows of a worker that still holds the job's state.
    has_state: bool = False  # A newcomer has not, until its first generation has got going.
    doubted: list[str] = dataclasses.field(default_factory=list)  # Keys; its data links failed.
    has_joined: bool = False  # Whether they failed after all of them had been made.
    shortage: str = ""  # From the leader: why those that are left may not go on.
    dismissed: dict[str, str] = dataclasses.field(default_factory=dict)  # Likewise; why, by key.
    left_out: dict[str, int] = dataclasses.field(default_factory=dict)  # Of which generation.
    secret: str = dataclasses.field(default="", repr=False)  # As in the job's roster.
    origin: dict[str, str] = dataclasses.field(default_factory=dict)  # As in the job's roster.


@dataclass(frozen=True)
class Proposal:
    generation: Generation
    members: list[Member]
    machines: list[int]
    ballots: list[int]  # Of the statuses that it is based on.
    tries_links: bool = False


@dataclass(frozen=True)
class Hail:
    """Asks for the status of a process whose port answers."""

    control: str  # The sender's.


@dataclass(frozen=True)
class Fetch:
    """Asks for a part of the journal."""

    point: int
    offset: int


@dataclass(frozen=True)
class Page:
    asked: Fetch
    size: int  # Of the whole entry.
    data: str  # Base64.


@dataclass(frozen=True)
class Ask:
    """From `kps status`, which repeats it until the answer has a picture."""

    proof: str = ""  # Of the secret, on a socket that does not prove that by itself.


@dataclass(frozen=True)
class Answer:
    picture: str  # JSON. Empty while the task is asking the others.


@dataclass(frozen=True)
class Follow:
    """From `kps status --watch`, which wants to be told how this task ends."""

    proof: str = ""  # As in `Ask`.


@dataclass(frozen=True)
class Ended:
    has_succeeded: bool
    bears_losses: bool  # Whether the job can succeed although some of its tasks were killed.


_Watching = Ask | Answer | Follow | Ended
_Admitting = Rival | Identify | Identity
_Starting = _Admitting | Join | Waiting | Roster | Start | Refuse | CallOff | GiveUp
Message = _Starting | Record | Status | Proposal | Hail | Fetch | Page | _Watching
_BY_NAME = {kind.__name__: kind for kind in typing.get_args(Message)}


def encode(message: Message) -> bytes:
    """Writes each generation once, and then only its id, since a status may hold it many times.

    A list with an entry for each task travels as lines of one string, which is far quicker to read.
    """
    seen: set[str] = set()

    def fields(part: object) -> object:
        if isinstance(part, Status):
            return vars(part) | {"contacts": "\n".join(part.contacts)}
        if not isinstance(part, Generation):
            return vars(part)
        if part.id in seen:
            return part.id
        seen.add(part.id)
        return [part.number, part.id, "\n".join(part.workers), "\n".join(part.former)]

    return json.dumps([type(message).__name__, message], default=fields).encode()


@functools.lru_cache(64)
def _generation(*given: Any) -> Generation:
    number, name, workers, former = msgspec.convert(given, tuple[int, str, str, str])
    return Generation(number, name, workers.splitlines(), former.splitlines())


def decode(data: bytes | str) -> Message | None:
    """Returns None for anything that is not a well-formed message.

    Fields that a later version adds are ignored, so that the check of versions can report it.
    """
    seen: dict[str, Generation] = {}

    def generation(given: Any) -> Generation:
        if isinstance(given, str):
            return seen[given]
        return seen.setdefault((found := _generation(*given)).id, found)

    def with_generations(fields: dict[str, Any]) -> dict[str, Any]:
        if "formed" in fields:
            formed, *attempts = map(generation, [fields["formed"], *fields["attempts"]])
            return fields | {"formed": formed, "attempts": attempts}
        if "ballots" in fields:
            return fields | {"generation": generation(fields["generation"])}
        if "contacts" in fields:
            return fields | {"contacts": str.splitlines(fields["contacts"])}
        return fields

    try:
        name, fields = json.loads(data, object_hook=with_generations)
        return typing.cast(Message, msgspec.convert(fields, _BY_NAME[name]))
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
        return None
