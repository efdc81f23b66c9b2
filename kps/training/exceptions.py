"""Carries an exception that has ended `fit` to the workers that did not raise it themselves.

One process would go on in the script's `except` clause, so every worker must.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kps.runtime import encoding, session

_MOST_CHARACTERS = 2000


@encoding.message
class Raised(NamedTuple):
    """An exception as plain data.

    Attributes:
        classes: The full names of its class and of that class's bases.
    """

    task: str
    classes: list[str]
    text: str


class Relayed(Exception):
    """Marks an exception that was first raised on the worker of the rank `origin`."""

    origin: int


def describe(error: Exception) -> Raised:
    classes = list(map(_full_name, type(error).__mro__))
    return Raised(session.current().name, classes, str(error)[:_MOST_CHARACTERS])


def relayed(raised: Raised, origin: int = 0) -> Exception:
    """Returns an exception with that text, of the nearest class that this process knows."""
    known = {_full_name(kind): kind for kind in _with_subclasses(Exception)}
    kind = next(known[name] for name in raised.classes if name in known)
    # The class's own constructor may need arguments that have not travelled.
    plain = {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
    bases = (Relayed,) if kind is Exception else (kind, Relayed)
    error: Relayed = type(kind.__name__, bases, plain | {"__module__": kind.__module__})(
        raised.text
    )
    error.origin = origin
    error.add_note(f"This was raised in fit on {raised.task}, whose script has caught it.")
    return error


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    for child in type.__subclasses__(kind):
        if not issubclass(child, Relayed):
            yield from _with_subclasses(child)
