"""Merges the tasks' output, with each line under its task's name."""

import contextlib
import os
import re
from typing import BinaryIO

from kps.cli.logs import LogDir

_LONGEST_LINE = 1 << 16


class Console:
    """Whole lines go out at once. A line that is drawn over counts only in its last form.

    The bytes are the tasks' own, in whatever encoding. On a terminal, the unfinished line of the
    `live` task stays in view below all others, which is what keeps its progress bar moving.

    Attributes:
        logs: Gets each line too.
    """

    _PROGRAM = "kps run"

    def __init__(self, out: BinaryIO, err: BinaryIO, names: list[str], live: str) -> None:
        self.logs = LogDir()
        self._streams = (out, err)
        self._width = max(map(len, names)) + 2
        self._live = live if out.isatty() else ""
        self._unfinished: dict[tuple[str, int], bytes] = {}
        self._shown = b""

    @classmethod
    def standard(cls, names: list[str]) -> "Console":
        # With no buffer, since Python fails at exit on what it cannot flush.
        out, err = (os.fdopen(fd, "wb", buffering=0, closefd=False) for fd in (1, 2))
        return cls(out, err, names, live=names[0])

    def write(self, name: str, stream: int, data: bytes) -> None:
        """Takes output of a task's stream 0 (stdout) or 1 (stderr). Empty data ends the stream."""
        *whole, rest = (self._unfinished.pop((name, stream), b"") + data).split(b"\n")
        rest = _last_form(rest) + (b"\r" if rest.endswith(b"\r") else b"")
        if rest and (not data or len(rest) > _LONGEST_LINE):
            whole.append(rest)
        else:
            self._unfinished[name, stream] = rest
        lines = [_last_form(each) + b"\n" for each in whole]
        self.logs.add(name, b"".join(lines))
        self._show(stream, b"".join(self._prefixed(name, line) for line in lines))

    def say(self, message: str) -> None:
        line = f"{self._PROGRAM}: {message}\n".encode(errors="backslashreplace")
        self.logs.add("kps run", line)
        self._show(1, line)

    def _prefixed(self, name: str, line: bytes) -> bytes:
        return f"{f'[{name}]':<{self._width}} ".encode() + line

    def _show(self, stream: int, data: bytes) -> None:
        unfinished = self._unfinished.get((self._live, 0), b"").rstrip(b"\r")
        live = self._prefixed(self._live, unfinished) if unfinished else b""
        if not data and live == self._shown:
            return
        if self._shown:
            self._put(0, b"\r\x1b[K")
        self._put(stream, data)
        if live:
            self._put(0, b"\x1b[?7l%s\x1b[?7h" % live)  # A line that wrapped could not be erased.
        self._shown = live

    def _put(self, stream: int, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The job goes on after `| head`, or on a full disk.
            while data and (written := self._streams[stream].write(data)):
                data = data[written:]


class Passage(Console):
    """For a notebook, which draws progress bars itself: the live task's bytes pass as they are.

    The others' lines wait while one of its own is unfinished.
    """

    _PROGRAM = "kps.launch"

    def __init__(self, out: BinaryIO, err: BinaryIO, names: list[str], live: str) -> None:
        super().__init__(out, err, names, "")
        self._passing = live
        self._held: list[bytes] | None = None

    def write(self, name: str, stream: int, data: bytes) -> None:
        if (name, stream) != (self._passing, 0):
            return super().write(name, stream, data)
        if not data and self._held is not None:
            data = b"\n"
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            data, self._held = b"".join([whole, newline, *(self._held or ()), rest]), None
        if rest and self._held is None:
            self._held = []
        self._put(0, data)

    def _show(self, stream: int, data: bytes) -> None:
        if stream == 0 and self._held is not None:
            self._held.append(data)
        else:
            self._put(stream, data)


def _last_form(line: bytes) -> bytes:
    return re.split(rb"[\r\x08]", line.rstrip(b"\r\b"))[-1]
