"""Worker processes that live for the whole test run, since TensorFlow takes seconds to start.

Each call makes a new job of them, with new sockets and ps tasks, and runs one function on all.
"""

import contextlib
import dataclasses
import mmap
import os
import pickle
import socket
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle

import kps
from harness.tasks import (
    KPS,
    PATIENCE,
    PYTHON,
    Process,
    Site,
    Warm,
    environment,
    over_rdma,
    tf_config,
)

_MOST_MEGABYTES = 2000  # Frameworks free little of what they have traced.


@dataclasses.dataclass
class Outcome:
    value: object
    error: BaseException | None
    trace: str
    log: str


class Pool:
    """With `warm`, its workers are forked from a process that has imported Keras."""

    def __init__(self, warm=False, **env):
        self._warm, self._env, self._members = warm, env, []
        self.logs = []  # Of the last job, by rank.
        self.server_logs = []

    def run(self, function, n=2, **options):
        """Returns each worker's result."""
        outcomes = self._outcomes(function, n, **options)
        traces = [f"rank {i}: {each.trace}" for i, each in enumerate(outcomes) if each.error]
        assert not traces, "\n".join(traces)
        return [each.value for each in outcomes]

    def fail(self, function, kind, *mentions, n=2, **options):
        """Checks that every worker raises `kind`, with all of `mentions` in its message."""

        # An error of one worker's own could otherwise reach another before that has met its own:
        # while it is still in init, or in the exchange before.
        def side_by_side():
            kps.barrier(name="harness")
            try:
                function()
            finally:
                Path(ended, str(os.getpid())).touch()
                deadline = time.monotonic() + 5
                while len(os.listdir(ended)) < n and time.monotonic() < deadline:
                    time.sleep(0.005)

        side_by_side.__module__ = function.__module__
        with tempfile.TemporaryDirectory() as ended:
            outcomes = self._outcomes(side_by_side, n, **options)
        for outcome in outcomes:
            assert isinstance(outcome.error, kind), outcome.trace or "It raised nothing."
            for mention in mentions:
                assert mention in str(outcome.error), outcome.trace

    def _outcomes(self, function, n, servers=0, settings=None, **common):
        if any(_megabytes(process) > _MOST_MEGABYTES for process, _ in self._members):
            self.close()
        while len(self._members) < n:
            self._members.append(_spawn(self._warm, self._env))
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        with contextlib.closing(Site()) as site:
            cluster = site.cluster(worker=n, ps=servers)
            env = {"KPS_TRANSPORT": common.get("transport", "auto")}
            if self._env.get("KPS_TRANSPORT") == "rdma":
                env = over_rdma(**self._env | env)
            tasks = [site.task(cluster, "ps", i, [*KPS, "server"], **env) for i in range(servers)]
            try:
                for rank, (_, pipe) in enumerate(self._members[:n]):
                    own = common | (settings[rank] if settings else {})
                    call = (function, tf_config(cluster, "worker", rank), own)
                    pipe.send_bytes(cloudpickle.dumps(call))
                outcomes = _receive([pipe for _, pipe in self._members[:n]])
            except BaseException:
                print(*(process.output[-4000:] for process, _ in self._members))
                self.close()
                raise
            failed = any(outcome.error for outcome in outcomes)
            self.server_logs = [task.output for task in tasks if task.wait() == 0 or failed]
            assert len(self.server_logs) == servers, [task.output for task in tasks]
        self.logs = [outcome.log for outcome in outcomes]
        return outcomes

    def close(self):
        for process, pipe in self._members:
            process.end()
            pipe.close()
        self._members = []


def _spawn(warm, env):
    path = ":".join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")
        listener.listen()
        listener.settimeout(PATIENCE)
        command = [Path(__file__).with_name("pool_worker.py"), listener.getsockname().hex()]
        process = Process(
            Warm(command) if warm else [*PYTHON, *command],
            environment(PYTHONPATH=path, TF_NUM_INTRAOP_THREADS=1, **env),
        )
        return process, Connection(listener.accept()[0].detach())


def _megabytes(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20


def _receive(pipes):
    outcomes = {}
    while waiting := [pipe for pipe in pipes if pipe not in outcomes]:
        ready = wait(waiting, PATIENCE)
        traces = "".join(outcome.trace for outcome in outcomes.values())
        assert ready, f"Ranks {[pipes.index(pipe) for pipe in waiting]} hang.\n{traces}"
        outcomes |= {pipe: Outcome(*pickle.loads(pipe.recv_bytes())) for pipe in ready}
    return [outcomes[pipe] for pipe in pipes]
