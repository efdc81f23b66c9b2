"""The global random generators that a script's own code may draw from."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

# Stands in for the system's entropy when NumPy makes a generator with no seed.
entropy = random.Random()


def derived(*parts: object) -> int:
    """Returns a seed below 2**31 that depends on all of these numbers and words."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def seed_all(seed: int) -> None:
    random.seed(seed)
    entropy.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def states() -> list[Any]:
    torch = sys.modules.get("torch")
    own = [random.getstate(), entropy.getstate(), np.random.get_state()]
    return [*own, torch.default_generator.get_state()] if torch else own


def set_states(saved: list[Any]) -> None:
    random.setstate(saved[0])
    entropy.setstate(saved[1])
    np.random.set_state(saved[2])
    for state in saved[3:]:
        sys.modules["torch"].default_generator.set_state(state)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Undoes the draws made meanwhile, which other workers may not make."""
    before = states()
    try:
        yield
    finally:
        set_states(before)


@contextlib.contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Makes the draws meanwhile depend on `parts` alone."""
    with kept():
        seed_all(derived(*parts))
        yield


def apart(items: Any, *parts: object) -> Iterator[Any]:
    """Iterates with generators of its own, which begin from `parts`."""
    with seeded(*parts):
        iterator, own = iter(items), states()
    while True:
        with kept():
            set_states(own)
            if (item := next(iterator, StopIteration)) is StopIteration:
                return
            own = states()
        yield item


@contextlib.contextmanager
def parted(*parts: object) -> Iterator[None]:
    """Makes the draws of Python and NumPy meanwhile depend on their seeds and on `parts`."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(derived(random.getrandbits(62), *parts))
    np.random.seed(derived(int(np.random.randint(2**31)), *parts))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
