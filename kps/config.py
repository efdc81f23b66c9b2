"""Settings, from `KPS_*` variables and from the keywords of `kps.init`."""

import difflib
import json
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
APART_VARIABLE = LAUNCHER_PREFIX + "APART"  # Set where each process stands for a host.
OWN_VARIABLES = LAUNCHER_PREFIX + "OWN"  # See kps.cluster.torch_ranks.
# The value of KPS_SECRET that opens a job on purpose.
NO_SECRET = "none"
# What the manual shows, or has shown, in a secret's place.
_PLACEHOLDERS = ("replace-this-with-random-text", "<that text>")
# Random base64 may begin with a slash too, but is all but sure to have a capital letter.
_PATH = re.compile(r"(~|\.\.?|\$HOME)/\S+|(/[a-z0-9._-]+){2,}")
_UNEXPANDED = re.compile(r"\$\(.*\)|`.*`|\$\{.*\}|\$[A-Z_]+")
# They describe the cluster, and so are read with the launcher's own variables.
_CLUSTER_VARIABLES = ("KPS_ALONE", "KPS_COORDINATOR", "KPS_SERVERS")

_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_LONGEST = 1e8  # Seconds. Native clocks overflow on much more.
_MOST_THREADS = 64
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)


def environment() -> dict[str, str]:
    """A copy of the process's environment, without what kps has set there for torch.

    Those variables stay if a launcher has set them again since.
    """
    found = dict(os.environ)
    changes = json.loads(found.pop(OWN_VARIABLES, "{}"))
    signs = changes.keys() & {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"}
    if all(found.get(name) == changes[name][1] for name in signs):
        found |= {name: before for name, (before, _) in changes.items()}
    return {name: value for name, value in found.items() if value is not None}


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


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise ValueError("a whole number from 0 to 4294967295")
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


def _log_level(text: str) -> str:
    level = "warning" if text.lower() == "warn" else text
    return _one_of("debug", "info", "warning", "error")(level)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def secret_in(path: Path) -> str:
    """The secret that a file holds. It equals that of a variable with the same text."""
    content = path.read_bytes()
    text = content.hex() if b"\0" in content else untyped(os.fsdecode(content))
    if text.lower() in ("", NO_SECRET, *_PLACEHOLDERS):
        raise ConfigError(
            f"{path} should hold a secret, but has {repr(text) if text else 'nothing'} in it.\n"
            f"  Write one with `openssl rand -hex 16 > {path}`."
        )
    return text


def _secret(given: object, source: str) -> str:
    """No message may repeat the value, since that may be a real secret."""
    text = untyped(os.fsdecode(given) if isinstance(given, bytes) else str(given))
    if isinstance(given, os.PathLike) or _PATH.fullmatch(text) or os.path.isfile(text):
        raise ConfigError(
            f"{source} is the path of a file, but must be the secret itself. Name the file in "
            f"{'secret_file' if source == 'secret' else 'KPS_SECRET_FILE'}."
        )
    if _UNEXPANDED.fullmatch(text):
        raise ConfigError(
            f"{source} is a command or a variable's name that no shell has replaced, so anyone "
            "could guess it. Give the secret's text itself."
        )
    if text.lower() in _SWITCH:
        raise ConfigError(
            f"{source} is no switch. Give it a secret from `openssl rand -hex 16`, or `none` to "
            "let anyone join."
        )
    if text.lower() in _PLACEHOLDERS:
        raise ConfigError(
            f"{source} is the manual's placeholder, which everybody knows. Make a secret of your "
            "own with `openssl rand -hex 16`."
        )
    return NO_SECRET if text.lower() == NO_SECRET else text


def _find_secret(keywords: Mapping[str, object], file: Path | None) -> str:
    """A keyword wins over both variables, and the secret itself wins over a file."""
    if keywords.get("secret") is not None:
        secret = _secret(keywords["secret"], "secret")
    elif keywords.get("secret_file") is None:
        secret = _secret(os.environ.get("KPS_SECRET", ""), "KPS_SECRET")
    else:
        secret = ""
    if secret == NO_SECRET and file:
        raise ConfigError("KPS_SECRET is none, but KPS_SECRET_FILE is set too. Unset one of them.")
    try:
        return secret_in(file) if file and not secret else secret
    except OSError as error:
        raise ConfigError(
            f"KPS_SECRET_FILE is {file}, which cannot be read: {error.strerror}."
        ) from None


def _transport_of_byteps() -> str:
    """BytePS takes a switch, or the name of one of its transports."""
    given = untyped(os.environ.get("DMLC_ENABLE_RDMA", ""))
    is_rdma = _SWITCH | {"": False, "zmq": False, "ibverbs": True, "fabric": True, "ucx": True}
    if given.lower() not in is_rdma:
        raise ConfigError(f"DMLC_ENABLE_RDMA is {given!r}, but must be 1, ibverbs or 0.")
    return "rdma" if is_rdma[given.lower()] else "auto"


def _default_cache_dir() -> Path:
    return _path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kps"


_PARSERS: dict[str, Callable[[str], Any]] = {
    "start_timeout": _seconds,
    "peer_timeout": _seconds,
    "stall_timeout": _seconds,
    "min_workers": _count,
    "secret": str,
    "secret_file": _path,
    "job_id": str,
    "encrypt": _switch,
    "threads": _threads,
    "transport": _one_of("auto", "tcp", "rdma"),
    "data_port": _port,
    "metrics_port": _port,
    "cache_dir": _path,
    "timeline": _path,
    "log_level": _log_level,
    "seed": _seed,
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
    encrypt: bool | None = None  # None encrypts unless the whole job is on one machine.
    threads: int = 0  # 0 leaves it to kps.
    metrics_port: int = 0
    secret_file: Path | None = None  # `load` puts its content in `secret`.
    job_id: str = ""
    seed: int | None = None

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
        values["secret"] = _find_secret(keywords, values.get("secret_file"))
        values["transport"] = values.get("transport") or _transport_of_byteps()
        return cls(**values)

    @property
    def rdma(self) -> bool:
        return self.transport == "rdma"

    @property
    def shares_memory(self) -> bool:
        return self.transport != "tcp" and not os.environ.get(APART_VARIABLE)

    def configure_logging(self) -> None:
        logger.setLevel(logging.getLevelNamesMapping()[self.log_level.upper()])
        known = {*map(_variable, _PARSERS), *_CLUSTER_VARIABLES}
        for name in os.environ:
            meant = untyped(name).upper()
            if meant.startswith("KPS_") and not (name in known or name.startswith(LAUNCHER_PREFIX)):
                logger.warning("%s is not a setting.%s", name, _suggestion(meant, _variable))


def variables_for(keywords: Mapping[str, object]) -> dict[str, str]:
    """Settings as the environment of another process."""
    given = {name: str(value) for name, value in keywords.items() if value is not None}
    if given.keys() & {"secret", "secret_file"}:
        given["secret"] = Settings.load(keywords).secret
    return {_variable(name): value for name, value in given.items()}


def _variable(name: str) -> str:
    return f"KPS_{name.upper()}"


def _suggestion(name: str, spell: Callable[[str], str]) -> str:
    close = difflib.get_close_matches(name, [spell(known) for known in _PARSERS], n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else ""
