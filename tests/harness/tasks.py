"""Tasks as separate processes, started with nothing but their environment."""

import contextlib
import json
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from harness import warm
from kps.config import APART_VARIABLE

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "scripts"
PYTHON = [sys.executable, "-P"]
KPS = [*PYTHON, "-m", "kps"]
_PASSED = ("KPS_CACHE_DIR", "KPS_THREADS")  # From the shell that runs the tests.
PATIENCE = int(os.environ.get("TEST_PATIENCE", 240))  # Seconds after which a test counts as hung.


def need(present, what):
    """Skips a test whose tools are missing, except in CI, where all must run."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Needs {what}.")


def environment(**extra):
    ours = ("KPS_", "TF_CONFIG", "DMLC_", "SLURM_", "OMPI_", "PMI_", "PET_", "WORLD_SIZE")
    clean = {k: v for k, v in os.environ.items() if not k.startswith(ours) or k in _PASSED}
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": ""}
    extra = over_rdma(**extra) if os.environ.get("TEST_OVER_RDMA") else extra
    return clean | quiet | {name: str(value) for name, value in extra.items()}


def over_rdma(**env):
    """The same hosts, with libfabric between them in place of kps's own TCP."""
    apart = {APART_VARIABLE: 1} if env.get("KPS_TRANSPORT") == "tcp" else {}
    return {"FI_PROVIDER": "tcp", "KPS_ENCRYPT": 0} | env | apart | {"KPS_TRANSPORT": "rdma"}


def tf_config(cluster, kind, index):
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})


def script(name, *arguments):
    return [*PYTHON, str(SCRIPTS / f"{name}.py"), *map(str, arguments)]


class Warm(list):
    """Python's arguments, for a process forked from one that has imported Keras already."""

    namespace = None

    def on(self, bed, host):
        placed = Warm(self)
        placed.namespace = f"/run/netns/{bed.prefix}{host}"
        return placed


def warm_script(name, *arguments):
    return Warm([SCRIPTS / f"{name}.py", *arguments])


class _Forked:
    """As much of Popen as Process needs."""

    def __init__(self, command, env, cwd, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["keras"])
        call = (list(map(str, command)), env, cwd, log, command.namespace)
        self._process = context.Process(target=warm.run, args=call)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("python", seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            # The fork server reaps a process a moment before it tells us of its end.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def end_fork_server():
    multiprocessing.forkserver._forkserver._stop()
    multiprocessing.resource_tracker._resource_tracker._stop()


def until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Process:
    def __init__(self, command, env, cwd=None):
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        if isinstance(command, Warm):
            self.popen = _Forked(command, env, cwd, self._log.name)
            self.pid = self.popen.pid
            return
        self.popen = subprocess.Popen(
            list(map(str, command)),
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self.popen.pid

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait(self, seconds=PATIENCE):
        try:
            return self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Still running after {seconds} s:\n{self.output}") from None

    def succeeds(self, seconds=PATIENCE):
        assert self.wait(seconds) == 0, self.output
        return self.output

    def fails(self, *mentions):
        """Ends by an error, not a signal, and says all of `mentions`."""
        assert self.wait() > 0, self.output
        for mention in mentions:
            assert mention in self.output, self.output
        return self.output

    def says(self, text):
        until(lambda: self.popen.poll() is not None or text in self.output, repr(text))
        assert text in self.output, self.output

    def signal(self, number):
        self.popen.send_signal(number)

    def end(self):
        # Also if it has ended: a killed worker leaves its loader processes behind. But in a long
        # test, its id may have gone to another program's process since.
        if self.popen.poll() is None or not is_running(self.pid):
            with contextlib.suppress(ProcessLookupError):  # It may have no group, yet or any more.
                os.killpg(self.pid, signal.SIGKILL)
        if self.popen.poll() is None:
            self.signal(signal.SIGKILL)
            self.popen.wait()
        self._log.close()


class Site:
    """Hands out ports and starts processes, and cleans both up."""

    def __init__(self):
        self._holders, self._processes = [], []
        self.checks = []  # For the end of a test that has passed so far.

    def port(self):
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self._holders.append(holder)
        return holder.getsockname()[1]

    def cluster(self, host="127.0.0.1", **counts):
        return {
            kind: [f"{host}:{self.port()}" for _ in range(n)] for kind, n in counts.items() if n
        }

    def start(self, command, cwd=None, **env):
        self._processes.append(Process(command, environment(**env), cwd))
        return self._processes[-1]

    def task(self, cluster, kind, index, command, cwd=None, **env):
        return self.start(command, cwd, TF_CONFIG=tf_config(cluster, kind, index), **env)

    def job(self, cluster, command, **env):
        """Starts the same command on every task, and returns the processes by task name."""
        return {
            f"{kind} {index}": self.task(cluster, kind, index, command, **env)
            for kind, addresses in cluster.items()
            for index in range(len(addresses))
        }

    def close(self):
        for process in self._processes:
            process.end()
        for holder in self._holders:
            holder.close()
