"""Finds the native ops for the framework that is running, or compiles them against it."""

import hashlib
import platform
import shlex
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kps.engine import library
from kps.errors import ConfigError
from kps.log import logger
from kps.ops import cache, compiler

# Only a wheel from `make wheel` has this folder. It needs none of the cache's checks, since whoever
# can write to it can also write to this file.
SHIPPED = Path(__file__).parent / "shipped"

_SHARED = Path(__file__).parent / "csrc"
_FLAGS = ("-std=c++17", "-O2", "-DNDEBUG", "-w", "-fPIC", "-shared")


@dataclass(frozen=True)
class Target:
    """One installed framework.

    Attributes:
        title: Its name and version, for messages.
        tag: The name and version of its ABI, for file names.
        facts: Whatever else tells two builds of it apart.
        libraries: The names of its own that the ops link to.
    """

    title: str
    tag: str
    sources: Path
    flags: Sequence[str]
    facts: object = None
    libraries: Sequence[str] = ()

    def built(self, part: str, description: str, cache_dir: Path) -> Path:
        """The library of the source `part`: shipped, cached, or else compiled now."""
        # The key covers the ABI and the sources, so no library is found for any others.
        name = f"{part}-{self.tag}-{self._key()}.so"
        if (SHIPPED / name).exists():
            return SHIPPED / name

        def build(output: Path) -> None:
            compiler.find(f"kps has no {description} that were built for {self.title}")
            logger.info("Building the %s for %s. This happens once.", description, self.title)
            began = time.monotonic()
            self.compile(self.sources / f"{part}.cc", output)
            logger.info("Built in %.0f s.", time.monotonic() - began)

        return cache.cached(cache_dir, name, build)

    def compile(self, source: Path, output: Path) -> None:
        cxx = compiler.find()
        # Reading the real libraries takes the linker longer than all the compiling. They are loaded
        # already when the ops are, so an empty library of the same name does as well.
        stubs = [str(output.with_name(name)) for name in self.libraries]
        for name, stub in zip(self.libraries, stubs, strict=True):
            self._run([*cxx, "-shared", "-xc++", "/dev/null", f"-Wl,-soname,{name}", "-o", stub])
        folders = [f"-I{folder}" for folder in (self.sources, _SHARED, library.INCLUDE_DIR)]
        linked = ["-Wl,--no-as-needed", *stubs, str(library.LIBRARY)]
        self._run([*cxx, *_FLAGS, *self.flags, str(source), *folders, *linked, "-o", str(output)])

    def _key(self) -> str:
        # No path is part of it, so that a cache can be copied between equal installations.
        flags = [flag for flag in (*_FLAGS, *self.flags) if not flag.startswith("-I")]
        digest = hashlib.sha256(repr([self.facts, platform.machine(), flags]).encode())
        for folder in (self.sources, _SHARED):
            for source in sorted(folder.iterdir()):
                digest.update(source.read_bytes())
        digest.update((library.INCLUDE_DIR / "kps.h").read_bytes())
        return digest.hexdigest()[:16]

    def _run(self, command: list[str]) -> None:
        try:
            done = subprocess.run(
                command,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=cache.BUILD_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ConfigError(f"The compiler did not run to its end: {error}") from None
        if done.returncode:
            raise ConfigError(
                f"The ops do not compile against {self.title}.\n"
                f"  {shlex.join(command)}\n{done.stderr[-3000:]}\n"
                "  They need C++17 (g++ 10 or later; CXX chooses one) and 2 GB of memory."
            )
