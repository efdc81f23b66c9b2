"""A job as a new user starts it: two hosts with different homes, and only TF_CONFIG set."""

import json
import re
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import workloads
from benchmarks.crew import PATIENCE, ROOT, Crew
from benchmarks.race import Entry, race, summary
from benchmarks.report import Table
from benchmarks.testbed import Testbed
from benchmarks.training import FASHION_MNIST
from kps.config import Settings

_MEGABITS = 400
_ENCRYPTED = "Data between hosts is encrypted"


def defaults(names: Sequence[str]) -> list[Table]:
    """Trains the example on Fashion-MNIST, and times exchanges against the wire's bound."""
    table = Table(f"2 hosts, {_MEGABITS} Mbit/s, only TF_CONFIG set", ["", "measured"])
    with Testbed(2) as bed, tempfile.TemporaryDirectory() as folder:
        rate = bed.shape(_MEGABITS)
        homes = [_home(Path(folder, str(host))) for host in bed.hosts]
        accuracy, speed = _train(bed, homes)
        table.add("Fashion-MNIST, 4 epochs: test accuracy", accuracy)
        table.add("Its exchanges, as `fit` reports them: time over M/B", f"{rate / speed:.2f}")
        with Crew(bed, bed.hosts) as crew:
            entry = Entry("kps", crew.start(each=homes).join("Kps"))
            for workload in ("16 MiB", "ResNet-50"):
                times = race([entry], workload, 7)["kps"]
                unit = workloads.size_of(workload) / rate
                excess = statistics.median(times) / unit - 1  # With 2 hosts, the bound is M/B.
                table.add(f"{workload}: time over M/B", summary(times, unit))
                table.add(f"{workload}: median above the bound", f"{excess:.1%}")
            _check_encrypted(crew)
    return [table]


def _home(path: Path) -> dict[str, object]:
    """The variables of a host with an empty home. Its cache has the ops, to save their build."""
    path.mkdir()
    return {"HOME": path, "XDG_CACHE_HOME": Settings().cache_dir.parent}


def _train(bed: Testbed, homes: Sequence[dict[str, object]]) -> tuple[str, float]:
    """The test accuracy, and the bytes a second at which the gradients were exchanged."""
    cluster = {"worker": [f"{bed.ip(host)}:2222" for host in bed.hosts]}
    example = [str(ROOT / "examples" / "keras_mnist.py"), "--data", FASHION_MNIST, "--seed", "0"]
    with Crew(bed, bed.hosts) as crew:
        workers = []
        for host in bed.hosts:
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": host}})
            command = [sys.executable, *example]
            workers.append(crew.spawn(host, command, False, TF_CONFIG=config, **homes[host]))
        if any(worker.wait(6 * PATIENCE) for worker in workers):
            raise RuntimeError(f"The example failed:\n{crew.log()[-4000:]}")
        _check_encrypted(crew)
        accuracy = re.findall(r"Test accuracy.*: (\S+)", crew.log())[0]
        return accuracy, 1e6 * float(re.findall(r"exchanged at (\S+) MB/s", crew.log())[0])


def _check_encrypted(crew: Crew) -> None:
    if _ENCRYPTED not in crew.log():
        raise RuntimeError(f"The job was not encrypted:\n{crew.log()[-4000:]}")
