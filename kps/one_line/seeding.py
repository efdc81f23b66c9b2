"""Gives a script with no seed the same one on all workers, so that its own splits agree."""

import contextlib
import functools
import json
import os
import random
import secrets
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kps.collectives import objects
from kps.dealing import chance
from kps.errors import MismatchError
from kps.runtime import encoding, imports, session

_SYSTEM_ENTROPY = np.random.bit_generator.randbits  # type: ignore[attr-defined]


@encoding.message
class _Report(NamedTuple):
    arguments: str
    seeds: list[int | None]  # The first that any worker has counts.
    looks: dict[str, str | None]


def seed_script(arguments: str) -> int:
    """Seeds each generator that the script has not seeded itself, and returns the job's seed."""
    job = session.current()
    own = _Report(arguments, [job.settings.seed, _remembered(), secrets.randbelow(2**31)], _looks())
    reports = objects.survey("kps.distribute", own).values()
    if any(theirs.arguments != arguments for theirs in reports):
        raise job.fail(
            MismatchError("The workers have called kps.distribute with other arguments.")
        )
    by_kind = zip(*(theirs.seeds for theirs in reports), strict=True)
    seed: int = next(each for kind in by_kind for each in kind if each is not None)
    for name, seed_it in _SEEDERS.items():
        looks = {theirs.looks.get(name) for theirs in reports}
        if name not in sys.modules:
            imports.once_imported(name, __name__, functools.partial(_seed_if_dealing, name))
        elif None in looks or len(looks) > 1 or (job.alone and _looks_unseeded(name)):
            seed_it(seed)
    chance.entropy.seed(seed)
    vars(np.random.bit_generator)["randbits"] = _entropy
    return seed


@contextlib.contextmanager
def remembered_until_done(backup_dir: str) -> Any:
    """Keeps the job's seed for the same command's next start, if this fit does not end."""
    job = session.current()
    with contextlib.suppress(OSError):  # A resume that needs the seed says how to pass it.
        _note().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _note().write_text(json.dumps([job.dealing.seed, backup_dir]))
    yield
    with contextlib.suppress(OSError):
        _note().unlink()


def _note() -> Path:
    command = encoding.digest((os.getcwd(), sys.argv))[:32]
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "kps", f"seed-{command}.json")


def _remembered() -> int | None:
    try:
        seed, backup_dir = json.loads(_note().read_text())
    except (OSError, ValueError):
        return None
    return int(seed) if "://" in backup_dir or any(Path(backup_dir).glob("checkpoint-*")) else None


def _looks() -> dict[str, str | None]:
    """Describes each generator's state, which differs between workers unless it has a seed."""
    found: dict[str, Any] = {"random": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator.get_state()
    if tf := sys.modules.get("tensorflow"):
        found["tensorflow"] = tf.compat.v1.random.get_seed(1)[0]
    return {
        name: None if state is None else encoding.digest(state) for name, state in found.items()
    }


def _looks_unseeded(name: str) -> bool:
    """With no worker to compare with, only NumPy's state tells. The others are left alone."""
    # Seeded with a number, it keeps that as its first word. From the system, it has this mark.
    return name == "numpy" and int(np.random.get_state()[1][0]) == 2**31  # type: ignore[index]


def _seed_if_dealing(name: str) -> None:
    if (job := session.current_if_any()) and job.dealing:
        _SEEDERS[name](job.dealing.seed)


def _entropy(bits: int) -> int:
    """Seeds a NumPy generator that is made with no seed. A loader's processes draw their own."""
    job = session.current_if_any()
    is_shared = job and job.dealing and not job.forked
    return chance.entropy.getrandbits(bits) if is_shared else int(_SYSTEM_ENTROPY(bits))


_SEEDERS: dict[str, Any] = {
    "random": random.seed,
    "numpy": np.random.seed,
    "torch": lambda seed: sys.modules["torch"].manual_seed(seed),
    "tensorflow": lambda seed: sys.modules["tensorflow"].random.set_seed(seed),
}
