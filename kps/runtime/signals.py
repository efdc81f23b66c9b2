"""Ctrl-C and SIGTERM. Python takes signals on the main thread only, so elsewhere this is idle."""

import _thread
import os
import signal
import threading
import time
from types import FrameType
from typing import Any

from kps.engine import library

TERMINATED_STATUS = 128 + signal.SIGTERM
_TENSORFLOW_ERRORS = "tensorflow.python.framework.errors_impl"


def make_waits_interruptible() -> None:
    """Lets Ctrl-C end a wait inside TensorFlow, unless the script handles it in its own way."""
    if _on_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _on_interrupt)
        library.load().kps_watch_interrupts()


def _on_interrupt(number: int, frame: FrameType | None) -> object:
    library.load().kps_clear_interrupt()
    # The interrupted op's error is being made. Raised in there, ours would become a RuntimeError.
    if frame and frame.f_globals.get("__name__") == _TENSORFLOW_ERRORS:
        return _InterruptAgain()
    return signal.default_int_handler(number, frame)


class _InterruptAgain:
    """Repeats Ctrl-C when Python drops a handler's result, and so after the handler has ended."""

    __del__ = staticmethod(_thread.interrupt_main)


class Termination:
    """Puts off the end that SIGTERM brings, until the job is at a good point for it."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._pid = os.getpid()
        self._own_handler: Any = None
        self._own_was_called = self._own_has_raised = False

    @property
    def requested(self) -> bool:
        return self._since is not None

    def has_lasted(self, seconds: float) -> bool:
        return self._since is not None and time.monotonic() - self._since >= seconds

    def has_ended_script(self, in_fit: bool) -> bool:
        """Returns whether a SIGTERM has cut short a script that ended with no exception."""
        return self.requested or self._own_has_raised or (self._own_was_called and in_fit)

    def watch_own_handler(self) -> None:
        """Notes from now on when the script's own handler of SIGTERM runs, if it has one."""
        handler = signal.getsignal(signal.SIGTERM)
        is_ours = handler in (self._on_signal, self._call_own_handler)
        if _on_main_thread() and callable(handler) and not is_ours and not self._own_handler:
            self._own_handler = handler
            signal.signal(signal.SIGTERM, self._call_own_handler)

    def _call_own_handler(self, number: int, frame: FrameType | None) -> None:
        self._own_was_called = self._own_has_raised = True
        self._own_handler(number, frame)
        self._own_has_raised = False

    def defer(self) -> None:
        """Holds SIGTERM back until `release`. A handler of the script's own stays in place."""
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_signal)

    def release(self) -> None:
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A data loader's child inherits this handler.
            self.release()
            signal.raise_signal(number)
        elif self._since is None:
            self._since = time.monotonic()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
