"""Reads `-H a:4,b:4` and host files. The result names each host once for each of its slots."""

import re
from pathlib import Path

from kps.config import untyped
from kps.errors import ConfigError

_ENTRY = re.compile(
    r"""(?P<user>\w[\w.-]*@)?
        (?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>\w[\w.-]*))
        (?:(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>\d{1,9}))?
        (?:\s+max[_-]slots\s*=\s*\d+)?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_MOST_SLOTS = 512


def from_option(text: str, source: str) -> list[str]:
    return _hosts([(source, entry) for entry in untyped(text).split(",")], source)


def from_file(path: str) -> list[str]:
    try:
        data = Path(path).read_bytes()
        text = data.decode(
            "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
        )
    except OSError as error:
        raise ConfigError(f"Cannot read the host file {path}: {error.strerror}.") from None
    lines = enumerate(text.splitlines(), 1)
    return _hosts([(f"{path}, line {n},", line.partition("#")[0]) for n, line in lines], path)


def _hosts(entries: list[tuple[str, str]], source: str) -> list[str]:
    hosts = []
    for place, raw in entries:
        if not (entry := " ".join(untyped(raw).split())):
            continue
        found = _ENTRY.fullmatch(entry)
        if not found or not 0 < int(found["slots"] or 1) <= _MOST_SLOTS:
            raise ConfigError(
                f"{place} has {entry!r}. Write HOST, HOST:SLOTS or HOST slots=SLOTS, with 1 to "
                f"{_MOST_SLOTS} slots. The port for ssh goes in --ssh."
            )
        host = (found["user"] or "") + (found["ipv6"] or found["name"])
        hosts += [host] * int(found["slots"] or 1)
    if not hosts:
        raise ConfigError(f"{source} names no host.")
    return hosts
