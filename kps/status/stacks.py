"""Python's stacks, as `faulthandler` writes them. It can, even while the GIL is held."""

import ctypes
import faulthandler
import os
import re
import signal

from kps.engine import library

_SIGNAL = signal.SIGRTMAX - 3
_MOST_BYTES = 32 << 10
_OUTERMOST, _INNERMOST = 6, 12  # Frames of the main thread.
_MOST_THREADS, _FRAMES_OF_OTHERS = 3, 3
_IDLE = re.compile(r'/(threading|selectors|socketserver|futures/thread)\.py"')
_OURS = re.compile(r'/kps/(status|control)/\w+\.py"')


def _file_in_memory() -> int:
    # A Python that was built for an old glibc, as conda's is, has no `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"stacks", 1)  # MFD_CLOEXEC.
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Stacks:
    """While this is open, the engine can get the stacks by itself."""

    def __init__(self) -> None:
        self._ours, self._engines = _file_in_memory(), _file_in_memory()
        self._has_signal = signal.getsignal(_SIGNAL) == signal.SIG_DFL
        if self._has_signal:
            faulthandler.register(_SIGNAL, self._engines)
            library.load().kps_dump_stacks_on(_SIGNAL, self._engines)

    def take(self) -> bytes:
        os.lseek(self._ours, 0, os.SEEK_SET)
        faulthandler.dump_traceback(self._ours)
        size = os.lseek(self._ours, 0, os.SEEK_CUR)
        return os.pread(self._ours, min(size, _MOST_BYTES), max(size - _MOST_BYTES, 0))

    def disarm(self) -> None:
        if self._has_signal:
            library.load().kps_dump_stacks_on(0, -1)
            faulthandler.unregister(_SIGNAL)

    def close(self) -> None:
        self.disarm()
        os.close(self._ours)
        os.close(self._engines)


def shown(dump: str) -> list[str]:
    """The main thread, which comes last, and a little of others that are doing something."""
    threads = [re.findall(r"File .*", block)[::-1] for block in dump.strip().split("\n\n")]
    *others, lines = threads
    if (hidden := len(lines) - _OUTERMOST - _INNERMOST) > 1:
        lines[_OUTERMOST:-_INNERMOST] = [f"({hidden} more calls)"]
    working = [
        frames
        for frames in others
        if frames and not _IDLE.search(frames[-1]) and not any(map(_OURS.search, frames))
    ]
    for frames in working[:_MOST_THREADS]:
        lines += ["Another thread:", *(f"  {frame}" for frame in frames[-_FRAMES_OF_OTHERS:])]
    return lines
