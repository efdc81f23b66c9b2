"""Settings, from `KPS_*` variables and from the keywords of `kps.init`."""

import difflib
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kps.errors import ConfigError
from kps.log import logger

# How `kps run` speaks to its children. Not for users.
LAUNCHER_PREFIX = "KPS_RUN_"
# Set where `kps run` has made up the secret, which its user then does not know.
MADE_SECRET_VARIABLE = LAUNCHER_PREFIX + "MADE_SECRET"
# They describe the cluster, and so are read with the launcher's own variables.
_CLUSTER_VARIABLES = ("KPS_ALONE", "KPS_COORDINATOR", "KPS_SERVERS")

_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_LONGEST = 1e8  # Seconds. Native clocks overflow on much more.
_MOST_THREADS = 64
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)


def environment() -> dict[str, str]:
    """A copy of the process's environment, for a child process."""
    return dict(os.environ)


def untyped(value: str) -> str:
    """Strips what editors and env files leave around a value."""
    value = value.strip(" \t\r\n\ufeff\u00a0")
    if len(value) >= 2 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1].strip()
    return value


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+(?:e[+-]?\d+)?)\s*([a-z]*)", text.lower())
    if not found or found[2] not in _UNITS or not 0 < float(found[1]) * _UNITS[found[2]] < _LONGEST:
        raise ValueError("a positive number of seconds, such as 30, 90s or 5m")
    return float(found[1]) * _UNITS[found[2]]


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError("a port from 0 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError("a whole number of 1 or more")
    return int(text)


def _threads(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= _MOST_THREADS:
        raise ValueError(f"a whole number from 1 to {_MOST_THREADS}")
    return int(text)


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError("1 or 0")
    return _SWITCH[text.lower()]


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text.lower()

    return parse


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def _default_cache_dir() -> Path:
    return _path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kps"


_PARSERS: dict[str, Callable[[str], Any]] = {
    "start_timeout": _seconds,
    "peer_timeout": _seconds,
    "stall_timeout": _seconds,
    "min_workers": _count,
    "secret": str,
    "encrypt": _switch,
    "threads": _threads,
    "transport": _one_of("auto", "tcp"),
    "data_port": _port,
    "metrics_port": _port,
    "cache_dir": _path,
    "timeline": _path,
    "log_level": _one_of("debug", "info", "warning", "error"),
}


@dataclass(frozen=True)
class Settings:
    """See docs/settings.md for what each one means."""

    start_timeout: float = 300.0
    peer_timeout: float = 15.0
    stall_timeout: float = 1800.0
    min_workers: int = 0  # 0 means all, and so fixed membership.
    secret: str = field(default="", repr=False)
    transport: str = "auto"
    data_port: int = 0
    cache_dir: Path = field(default_factory=_default_cache_dir)
    timeline: Path | None = None
    log_level: str = "info"
    encrypt: bool = False
    threads: int = 0  # 0 leaves it to kps.
    metrics_port: int = 0

    @classmethod
    def load(cls, keywords: Mapping[str, object] | None = None) -> "Settings":
        """Reads the environment. A keyword that is not None wins over its variable."""
        keywords = keywords or {}
        for name in keywords.keys() - _PARSERS.keys():
            raise ConfigError(f"kps has no setting {name!r}.{_suggestion(name, str)}")
        values = {}
        for name, parse in _PARSERS.items():
            source, given = name, keywords.get(name)
            if given is None:
                source = _variable(name)
                given = untyped(os.environ.get(source, ""))
            if given == "":
                continue
            try:
                values[name] = parse(str(given))
            except ValueError as expected:
                raise ConfigError(f"{source} is {given!r}, but must be {expected}.") from None
        return cls(**values)

    def configure_logging(self) -> None:
        logger.setLevel(logging.getLevelNamesMapping()[self.log_level.upper()])
        known = {*map(_variable, _PARSERS), *_CLUSTER_VARIABLES}
        for name in os.environ:
            meant = untyped(name).upper()
            if meant.startswith("KPS_") and not (name in known or name.startswith(LAUNCHER_PREFIX)):
                logger.warning("%s is not a setting.%s", name, _suggestion(meant, _variable))


def variables_for(keywords: Mapping[str, object]) -> dict[str, str]:
    """Settings as the environment of another process."""
    return {_variable(name): str(value) for name, value in keywords.items() if value is not None}


def _variable(name: str) -> str:
    return f"KPS_{name.upper()}"


def _suggestion(name: str, spell: Callable[[str], str]) -> str:
    close = difflib.get_close_matches(name, [spell(known) for known in _PARSERS], n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else ""
