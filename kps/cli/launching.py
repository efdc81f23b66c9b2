"""`kps.launch`, as its caller runs it.

The job's supervisor is a process of its own, since it needs signals, and a notebook's kernel has
taken those. The call and the outcomes pass through files that have no name, and so cannot be left
behind. `kps.cli.launched` is the other end.
"""

import codecs
import contextlib
import numbers
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

from kps import config
from kps.cli import calls
from kps.cli.calls import Outcome
from kps.cli.keep_alives import Watchdog
from kps.errors import ConfigError, PeerLostError

T = TypeVar("T")

_ENDING_SECONDS = 15.0  # The supervisor kills its tasks after 5.


class WorkerTraceback(Exception):
    """Where a worker raised the exception that this is the cause of."""


def launch(
    function: Callable[..., T], *args: Any, workers: int, servers: int = 0, **settings: Any
) -> list[T]:
    """Runs `function(*args)` as a job of fresh processes on this machine, and waits for it.

    It is made for notebooks. The workers have called `kps.init()` already. Rank 0's output shows
    as it comes, and the others' lines come under their names. An interrupt ends them all.

    Args:
        function: It is copied to the workers, with the variables, functions and classes that it
            uses. So are Keras's dtype policy and registered objects. Datasets cannot be copied:
            make them inside.
        *args: Passed to it on every worker.
        workers: How many processes run it. With GPUs, start one for each.
        servers: How many ps tasks the job has. If any, each process counts as a host of its own.
        **settings: Any `KPS_*` setting, in lower case and without the prefix.

    Returns:
        What `function` has returned on each worker, by rank.

    Raises:
        Exception: The first that a worker has raised, with its traceback.
        PeerLostError: A worker was killed, or exited.
    """
    for name, count, least in ("workers", workers, 1), ("servers", servers, 0):
        if not isinstance(count, numbers.Integral) or count < least:
            raise ValueError(f"{name} must be a whole number of {least} or more, but is {count!r}.")
    try:
        is_elastic = config.Settings.load(settings).min_workers > 0
    except ConfigError as error:
        error.add_note("The keywords of kps.launch are settings. Pass arguments by position.")
        raise
    environment = config.environment() | config.variables_for(settings)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(workers + 1)]
        calls.write(files[0], function, args)
        paths = [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in files]
        status = _supervise(["supervise", str(servers), *paths], environment)
        outcomes = sorted(filter(None, map(calls.outcome_in, files[1:])))
    results = [each for each in outcomes if not each.traceback]
    if not status and (is_elastic or len(results) == workers):
        return [each.result() for each in results]
    raise _first_error([each for each in outcomes if each.traceback], status)


def _first_error(failures: list[Outcome], status: int) -> BaseException:
    if not failures:
        return PeerLostError(
            f"A worker ended before the function had returned, and the job with status {status}. "
            "The output above says more."
        )
    first = min(failures, key=lambda failure: failure.time)
    error: BaseException = pickle.loads(first.pickled)
    error.__cause__ = WorkerTraceback(f"On worker {first.rank}:\n{first.traceback}")
    return error


def _supervise(arguments: list[str], environment: dict[str, str]) -> int:
    with Watchdog() as watchdog:
        process = subprocess.Popen(
            [*calls.COMMAND, *arguments],
            env=environment | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        watchdog.guard([process.pid])
        with process:
            try:
                _show(process, float("inf"))
                process.wait(_ENDING_SECONDS)
            except BaseException:
                process.send_signal(signal.SIGINT)
                _show(process, time.monotonic() + _ENDING_SECONDS)
                raise
            finally:
                process.kill()  # Its own watchdog then kills the tasks.
                watchdog.guard([])
    return process.returncode


def _show(process: subprocess.Popen[bytes], deadline: float) -> None:
    """Copies its output to this process's, which a notebook has replaced, until that ends."""
    pairs: list[tuple[Any, IO[str]]] = [(process.stdout, sys.stdout), (process.stderr, sys.stderr)]
    with selectors.DefaultSelector() as selector:
        for pipe, stream in pairs:
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            selector.register(pipe, selectors.EVENT_READ, (decoder, stream))
        while selector.get_map() and time.monotonic() < deadline:
            for key, _ in selector.select(1):
                (decoder, stream), data = key.data, os.read(key.fd, 1 << 16)
                stream.write(decoder.decode(data))
                stream.flush()
                if not data:
                    selector.unregister(key.fileobj)
