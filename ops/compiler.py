"""Finds the C++ compiler."""

import shlex
import shutil

from kps import config
from kps.errors import ConfigError


def find(reason: str = "kps compiles ops for a framework that its wheel has none for") -> list[str]:
    chosen = shlex.split(config.environment().get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    lacking = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none is installed"
    raise ConfigError(
        f"{reason}, and so needs a C++ compiler, but {lacking}.\n"
        "  Install one (`apt-get install g++`, `dnf install gcc-c++`). Or, on a machine that has "
        "one, run `make wheel` with SHIP naming your framework, and install that wheel."
    )
