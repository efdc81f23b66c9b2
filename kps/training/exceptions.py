"""Carries an exception that has ended `fit` to the workers that did not raise it themselves.

One process would go on in the script's `except` clause, so every worker must.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kps.runtime import encoding, session

_MOST_CHARACTERS = 2000


@encoding.message
class Raised(NamedTuple):
    """An exception as plain data.

    Attributes:
        classes: The full names of its class and of that class's bases.
        can_be_relayed: Whether workers that are still in the call may raise it too, and go on.
    """

    task: str
    classes: list[str]
    text: str
    can_be_relayed: bool

    @property
    def name(self) -> str:
        return self.classes[0].rpartition(".")[2]


class Relayed(Exception):
    """Marks an exception that was first raised on the worker of the rank `origin`.

    That is negative on a newcomer, which replays an exception that the job is long past.
    """

    origin: int


def describe(error: BaseException, can_be_relayed: bool) -> Raised:
    classes = list(map(_full_name, type(error).__mro__))
    return Raised(session.current().name, classes, str(error)[:_MOST_CHARACTERS], can_be_relayed)


def relayed(raised: Raised, origin: int = -1) -> Exception:
    error: Relayed = like(raised, Relayed)
    error.origin = origin
    error.add_note(f"This was raised on {raised.task}, whose script has caught it.")
    return error


def like(raised: Raised, mark: type[Exception] = Exception) -> Any:
    """Returns an exception with that text, of the nearest class that this process knows."""
    known = {_full_name(kind): kind for kind in _with_subclasses(Exception)}
    kind = next(known[name] for name in raised.classes if name in known)
    # The class's own constructor may need arguments that have not travelled.
    plain = {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
    bases = (mark,) if kind is Exception else (kind, mark)
    attributes = plain | {"__module__": kind.__module__, "message": raised.text}
    return type(kind.__name__, bases, attributes)(raised.text)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    for child in type.__subclasses__(kind):
        if not issubclass(child, Relayed):
            yield from _with_subclasses(child)
