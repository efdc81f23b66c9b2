"""The case in which a round trip is long."""

import contextlib
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import workloads
from benchmarks.crew import Crew
from benchmarks.exchanges import bound
from benchmarks.race import Entry, peers
from benchmarks.report import Table
from benchmarks.testbed import Testbed

LINKS = ((100, 20), (500, 20), (100, 100), (500, 100))  # Mbit/s, and the round trip in ms.
SIZES = ("4 KiB", "32 KiB", "256 KiB", "2 MiB", "16 MiB", "64 MiB")
_MTU, _HEADERS = 9000, 52
_SECONDS = 2  # About how long one turn is, if it could be as short.


class LongLinks(Testbed):
    """`long_link.cc` is in place of the bridge. `rate` is a link's payload in bytes a second."""

    def __init__(self, hosts: int, megabits: int, milliseconds: int) -> None:
        super().__init__(hosts)
        self.rate = megabits * 1e6 / 8 * (_MTU - _HEADERS) / _MTU
        self.round_trip = milliseconds / 1e3
        self._arguments = [str(number) for number in (hosts, megabits, milliseconds)]

    def _connect(self) -> None:
        program = f"{self.enter_context(tempfile.TemporaryDirectory())}/long_link"
        source = Path(__file__).with_name("long_link.cc")
        subprocess.run(["g++", "-std=c++17", "-O2", source, "-o", program], check=True)
        command = [*self.on("switch"), "nice", "-n", "-10", program, *self._arguments]
        switch = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.callback(switch.terminate)
        assert switch.stdout
        switch.stdout.readline()
        for host in self.hosts:
            moved = f"netns {self.prefix}{host} name eth0 mtu {_MTU} txqueuelen 10000"
            self.run("switch", f"ip link set long{host} {moved}")


def long_links(names: Sequence[str]) -> list[Table]:
    """4 hosts and no ps host."""
    table = Table(
        "4 hosts on long links: time over the wire time plus one round trip", ["", *SIZES]
    )
    for megabits, milliseconds in LINKS:
        with LongLinks(4, megabits, milliseconds) as bed, contextlib.ExitStack() as stack:
            crew = stack.enter_context(Crew(bed, range(4))).start().join("KpsOnArrays")
            others = [name for name in names if name in ("Open MPI", "Gloo")]
            entries = [Entry("kps", crew), *peers(stack, bed, range(4), others)]
            columns = [ratios(bed, entries, size) for size in SIZES]
        for name in columns[0]:
            label = f"{megabits} Mbit/s, {milliseconds} ms: {name}"
            table.add(label, *(f"{column[name]:.2f}" for column in columns))
    return [table]


def ratios(bed: LongLinks, entries: Sequence[Entry], size: str) -> dict[str, float]:
    """Each entry repeats the exchange without a pause, as training does. A name's best counts."""
    least = bound(4, 0) * workloads.size_of(size) / bed.rate + bed.round_trip
    count = max(1, min(9, round(_SECONDS / least)))
    best: dict[str, float] = {}
    for entry in entries:
        with entry.turn():
            entry.crew.call("prepare", size, entry.variant)
            ends = entry.crew.call("repeat", entry.variant, 2 * count)
        last = [max(times) for times in zip(*ends, strict=True)]
        ratio = (last[-1] - last[count]) / count / least
        best[entry.name] = min(ratio, best.get(entry.name, ratio))
    return best
