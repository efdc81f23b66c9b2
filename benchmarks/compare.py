"""Compares the checkout with a commit in a few minutes: python -m benchmarks.compare COMMIT

Both run the checkout's benchmarks, and take turns. It needs root and an otherwise idle machine.
"""

import argparse
import contextlib
import functools
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import chaos, collectives, footprint, long_links, testbed
from benchmarks.crew import ROOT, Crew
from benchmarks.race import Entry, race, summary
from benchmarks.report import Table

Row = tuple[str, Sequence[Sequence[float]]]  # A label, and the samples of each side.
Env = dict[str, Any]


def built(commit: str) -> Env:
    """Returns the variables under which Python imports that commit's kps."""
    run = functools.partial(subprocess.run, check=True, stdout=subprocess.PIPE, cwd=ROOT)
    name = run(["git", "rev-parse", "--verify", f"{commit}^{{commit}}"], text=True).stdout.strip()
    folder = Path(ROOT, "build", "compare", name)
    if not (folder / "built").exists():
        folder.mkdir(parents=True, exist_ok=True)
        files = run(["git", "archive", name, ":!benchmarks"]).stdout
        run(["tar", "x"], input=files, cwd=folder)
        run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=folder)
        (folder / "built").touch()
    return {"PYTHONPATH": f"{folder}:{ROOT}", "PYTHONSAFEPATH": 1}


@contextlib.contextmanager
def _crews(bed: testbed.Testbed, hosts: Sequence[int], sides: list[Env]) -> Iterator[list[Entry]]:
    with bed, contextlib.ExitStack() as stack:
        crews = [stack.enter_context(Crew(bed, hosts)).start(**env) for env in sides]
        yield [Entry(str(i), crew.join("KpsOnArrays")) for i, crew in enumerate(crews)]


def _in_turn(measure: Callable[[Any], float], sides: Sequence[Any], rounds: int) -> list[Any]:
    return list(zip(*([measure(side) for side in sides] for _ in range(rounds)), strict=True))


def _idle(entry: Entry) -> float:
    before = footprint.cpu_seconds(entry.crew.pids[0])
    time.sleep(2)
    return (footprint.cpu_seconds(entry.crew.pids[0]) - before) / 2 * 100


def near(sides: list[Env]) -> Iterator[Row]:
    for way, hosts in (("one host", [0, 0]), ("TCP", [0, 1])):
        with _crews(testbed.Testbed(2), hosts, sides) as entries:
            for size, loops in (("4 KiB", 2000), ("256 KiB", 300), ("16 MiB", 10)):
                times = race(entries, size, 9, loops).values()
                yield f"{way}, {size}, µs", [[each * 1e6 for each in side] for side in times]
            yield f"{way}, idle, % of a core", _in_turn(_idle, entries, 2)


def shaped(sides: list[Env]) -> Iterator[Row]:
    with _crews(bed := testbed.Testbed(4), range(4), sides) as entries:
        bed.shape(400)
        times = race(entries, "16 MiB", 5).values()
        yield "4 hosts, 400 Mbit/s, 16 MiB, ms", [[each * 1e3 for each in side] for side in times]


def far(sides: list[Env]) -> Iterator[Row]:
    with _crews(bed := long_links.LongLinks(4, 500, 80), range(4), sides) as entries:
        for size in ("256 KiB", "16 MiB"):
            ratios = long_links.ratios(bed, entries, size).values()
            yield f"80 ms, {size}, over the bound", [[each] for each in ratios]
        trips = [[collectives.round_trips_of(e.crew, "allgather", bed.round_trip)] for e in entries]
        yield "80 ms, allgather, round trips", trips


def regrouping(sides: list[Env]) -> Iterator[Row]:
    costs = ([seconds for seconds, _ in chaos.regroupings(32, env, pause=0.5)] for env in sides)
    yield "from a kill to the next step, 32 workers, s", list(costs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    if not testbed.available():
        parser.error("the test bed needs root and iproute2")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the namespaces are removed.
    sides = [built(commit), {}]
    table = Table("Less is better", ["", commit, "checkout", "ratio"])
    for case in (near, shaped, far, regrouping):
        for label, (old, new) in case(sides):
            ratio = statistics.median(new) / statistics.median(old)
            table.add(label, summary(old, 1), summary(new, 1), f"{ratio:.2f}")
    print(table)


if __name__ == "__main__":
    main()
