"""Starts each contestant's processes on the test bed, and calls them all at once."""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.testbed import Testbed

ROOT = Path(__file__).parents[1]
PEERS_PYTHON = str(ROOT / "build" / "peers" / "bin" / "python")
JAX_AND_TORCH_PYTHON = str(ROOT / "build" / "venv-jax-torch" / "bin" / "python")
PATIENCE = 300
_ports = itertools.count(20000)

# Stands in for ssh: mpirun names a host by its address, and expects each to have its own name.
_MPI_AGENT = """#!/bin/sh
address=$1; shift
exec ip netns exec {prefix}$((${{address##*.}} - 1)) unshare --uts sh -c "hostname $address; $*"
"""
_GLOO_RENDEZVOUS = """
import sys, time
from horovod.runner.common.util import hosts
from horovod.runner.http.http_server import RendezvousServer
listed = hosts.parse_hosts(sys.argv[1])
server = RendezvousServer()
port = server.start()
server.init(hosts.get_host_assignments(listed, sum(host.slots for host in listed)))
print(port, flush=True)
time.sleep(1e6)
"""


class Crew(contextlib.ExitStack):
    """One process for each entry of `hosts`. On leaving, all that it started is ended."""

    def __init__(self, bed: Testbed, hosts: Sequence[int]) -> None:
        super().__init__()
        self.bed, self.hosts = bed, hosts
        self.pids: list[int] = []
        self.server_pids: list[int] = []  # Of the latest job.
        self._pipes: list[Connection] = []
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._log = self.enter_context((self._folder / "log").open("a"))
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(self._folder / "crew"))
        self._listener.listen()
        self._listener.settimeout(PATIENCE)

    def spawn(self, host: int, command: list[str], pipe: bool = False, **env: object) -> Any:
        threads = max(1, len(os.sched_getaffinity(0)) // len(self.hosts))
        common = {"TF_NUM_INTRAOP_THREADS": threads, "OMP_NUM_THREADS": threads, "PYTHONPATH": ROOT}
        named = ["unshare", "--uts", "sh", "-c", f'hostname {self.bed.ip(host)}; exec "$@"', "-"]
        process = subprocess.Popen(
            [*self.bed.on(host), *named, *command],
            env=os.environ | {name: str(value) for name, value in (common | env).items()},
            stdin=subprocess.PIPE if pipe else subprocess.DEVNULL,
            stdout=subprocess.PIPE if pipe else self._log,
            stderr=self._log,
        )
        self.callback(process.wait)
        self.callback(process.terminate)
        return process

    def start(
        self, python: str = sys.executable, each: Sequence[dict[str, Any]] = (), **env: Any
    ) -> "Crew":
        """`env` is for all processes, and `each` has more variables by rank."""
        for rank, host in enumerate(self.hosts):
            self.spawn(host, self._command(python, rank), **env | (each[rank] if each else {}))
        return self._gather()

    def start_with_mpirun(self, *options: str) -> "Crew":
        agent = self._folder / "agent"
        agent.write_text(_MPI_AGENT.format(prefix=self.bed.prefix))
        agent.chmod(0o700)
        command = (
            f"mpirun --allow-run-as-root --bind-to none -np {len(self.hosts)} -H {self._slots()}"
        )
        command += f" --mca plm_rsh_agent {agent} --mca plm_rsh_no_tree_spawn 1 --mca pml ob1"
        command += " --mca btl self,vader,tcp -x PYTHONPATH -x TF_NUM_INTRAOP_THREADS"
        if len(self.hosts) > len(os.sched_getaffinity(0)):
            command += " --mca mpi_yield_when_idle 1"
        self.spawn(self.hosts[0], [*command.split(), *options, *self._command(PEERS_PYTHON, 0)])
        return self._gather()

    def start_horovod_on_gloo(self, **env: object) -> "Crew":
        server = self.spawn(
            self.hosts[0], [PEERS_PYTHON, "-c", _GLOO_RENDEZVOUS, self._slots()], True
        )
        port, distinct = int(server.stdout.readline()), sorted(set(self.hosts))
        for rank, host in enumerate(self.hosts):
            settings = {
                "CONTROLLER": "gloo",
                "CPU_OPERATIONS": "gloo",
                "GLOO_IFACE": "eth0",
                "GLOO_TIMEOUT_SECONDS": 3600,
                "GLOO_RENDEZVOUS_ADDR": self.bed.ip(self.hosts[0]),
                "GLOO_RENDEZVOUS_PORT": port,
                "HOSTNAME": self.bed.ip(host),
                "RANK": rank,
                "SIZE": len(self.hosts),
                "LOCAL_RANK": self.hosts[:rank].count(host),
                "LOCAL_SIZE": self.hosts.count(host),
                "CROSS_RANK": distinct.index(host),
                "CROSS_SIZE": len(distinct),
            }
            own: dict[str, Any] = {f"HOROVOD_{name}": value for name, value in settings.items()}
            self.spawn(host, self._command(PEERS_PYTHON, rank), **own | env)
        return self._gather()

    def join(self, system: str, server_hosts: Sequence[int] = ()) -> "Crew":
        """Makes a new job of these processes."""
        self.call("leave")
        cluster = {
            kind: [f"{self.bed.ip(host)}:{next(_ports)}" for host in hosts]
            for kind, hosts in (("worker", self.hosts), ("ps", server_hosts))
            if hosts
        }
        self.server_pids = []
        for index, host in enumerate(server_hosts):
            config = json.dumps({"cluster": cluster, "task": {"type": "ps", "index": index}})
            server = self.spawn(host, [sys.executable, "-m", "kps", "server"], TF_CONFIG=config)
            self.server_pids.append(server.pid)
        self.call("join", system, cluster)
        return self

    def begin_job(self, system: str, servers: int) -> None:
        """A job whose ps tasks have the hosts after these, and whose connections are warm."""
        first = max(self.hosts) + 1
        self.join(system, range(first, first + servers)).call("warm_up")

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `Contestant` in every process."""
        for pipe in self._pipes:
            pipe.send((method, arguments))
        with self._explained():
            return [self._receive(pipe) for pipe in self._pipes]

    def time(self, variant: str = "", loops: int = 1) -> float:
        """Seconds for one exchange, from the first worker's start to the last one's end."""
        began, ended = zip(*self.call("time", variant, loops), strict=True)
        return float(max(ended) - min(began)) / loops

    def line_of(self, process: Any) -> bytes:
        """Of one that was spawned with a pipe."""
        with self._explained():
            if not select.select([process.stdout], [], [], PATIENCE)[0]:
                raise TimeoutError
            if not (line := process.stdout.readline()):
                raise EOFError
        return bytes(line)

    def log(self) -> str:
        """What all its processes have printed so far."""
        return (self._folder / "log").read_text(errors="replace")

    def pin(self) -> None:
        """Gives each process cores of its own, as it would have on a host of its own."""
        cores = sorted(os.sched_getaffinity(0))
        for rank, pid in enumerate(self.pids):
            for thread in os.listdir(f"/proc/{pid}/task"):
                os.sched_setaffinity(int(thread), cores[rank % len(cores) :: len(self.pids)])

    def signal(self, number: signal.Signals) -> None:
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _slots(self) -> str:
        return ",".join(f"{self.bed.ip(h)}:{self.hosts.count(h)}" for h in sorted(set(self.hosts)))

    def _command(self, python: str, rank: int) -> list[str]:
        return [python, "-m", "benchmarks.contestant", str(self._folder / "crew"), str(rank)]

    def _gather(self) -> "Crew":
        with self._explained():
            pipes = [Connection(self._listener.accept()[0].detach()) for _ in self.hosts]
            for (_, pid), pipe in sorted((self._receive(pipe), pipe) for pipe in pipes):
                self._pipes.append(self.enter_context(pipe))
                self.pids.append(pid)
        self.callback(self.signal, signal.SIGKILL)
        return self

    def _receive(self, pipe: Connection) -> Any:
        if not pipe.poll(PATIENCE):
            raise TimeoutError
        return pipe.recv()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            raise RuntimeError(f"A contestant failed or hung:\n{self.log()[-4000:]}") from error
