"""Ways to put a function in place of another object's attribute."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# The one attribute through which an object of Keras's leads to what kps keeps for it.
_LINK = "_kps"


def linked(owner: Any) -> Any:
    return getattr(owner, _LINK, None)


def link(owner: Any, state: T) -> T:
    """Attaches `state`. It avoids `setattr`, through which Keras would track and save the value."""
    vars(owner)[_LINK] = state
    return state


def linking(owner: Any, state: object) -> contextlib.AbstractContextManager[None]:
    return replaced(owner, _LINK, state)


def patch(kind: Any, name: str, handler: Callable[..., Any]) -> None:
    """Replaces a method of a class for good. `handler` gets the plain one, and its arguments."""
    plain = getattr(kind, name)

    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        return handler(plain, *args, **kwargs)

    vars(method)["autograph_info__"] = None  # So that AutoGraph leaves the handler as it is.
    vars(method)["__signature__"] = inspect.signature(plain)  # Keras reads a constructor's.
    setattr(kind, name, method)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value or not callable(value):  # Else Keras has made a new one.
            attributes.pop(name, None)
            attributes.update(before)


@contextlib.contextmanager
def set_for_a_while(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute of a class or a module, as `replaced` does that of an object."""
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


def around(
    owner: Any, name: str, handler: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Replaces a method of one object for a while. `handler` is as in `patch`."""
    return replaced(owner, name, functools.partial(handler, getattr(owner, name)))


def once_built(part: Any, stack: contextlib.ExitStack, action: Callable[[], object]) -> None:
    """Calls `action` once a compiled loss or list of metrics is built, as in the first step."""

    def build(plain: Any, *args: Any) -> None:
        plain(*args)
        action()

    if part.built:
        action()
    else:
        stack.enter_context(around(part, "build", build))
