"""Lets several runs of pytest, one for each back end, share the tests among them.

With `--ledger FILE`, a run leaves out what an earlier run has passed. It still runs the tests that
are marked `quick` and, on TensorFlow, those that are marked `core` or choose a mode of execution.
Of tests that differ only in that mode, it runs one. It leaves out those that are marked `slow`.
`python -m harness.ledger FILE` then fails if any other test has passed nowhere.
"""

import collections
import json
import os
import sys
import zlib
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
MODES = ("graph", "xla", "eager")
# A test may be skipped everywhere only where the machine lacks one of these.
EXCUSES = ("no GPU", "no bbr", "memory cgroup", "no RDMA device")


def mode_of(item):
    mode = item.callspec.params.get("mode") if hasattr(item, "callspec") else None
    return mode if mode in MODES else None


def family_of(item):
    """Returns the test's id, without its mode of execution."""
    name, _, choices = item.nodeid.partition("[")
    return f"{name}[{choices.replace(mode, '', 1)}" if (mode := mode_of(item)) else item.nodeid


def read(path, kind):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else ()
    return {family for theirs, family in map(json.loads, lines) if theirs == kind}


class Ledger:
    """The plugin. Each of xdist's workers reads the file as it chooses its tests. So nothing is
    written until the run is over, and then by one process after the other."""

    def __init__(self, path, backend):
        self._path, self._is_tensorflow, self._lines = path, backend == "tensorflow", []
        self._collected = []

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items):
        yield
        families = collections.defaultdict(list)
        for item in items:
            families[family_of(item)].append(item)
            item.user_properties.append(("family", family_of(item)))
        self._collected = [("collected", family) for family in families]
        slow = [name for name, own in families.items() if own[0].get_closest_marker("slow")]
        self._collected += [("slow", family) for family in slow]
        families = {name: own for name, own in families.items() if name not in slow}
        passed = read(self._path, "passed")
        chosen = {
            item for name, own in families.items() for item in self._choose(name, own, passed)
        }
        items[:] = [item for item in items if item in chosen]

    def pytest_runtest_logreport(self, report):
        family = dict(report.user_properties).get("family")
        if report.when == "call" and report.passed:
            self._lines.append(("passed", family))
        elif report.skipped and any(excuse in report.longrepr[2] for excuse in EXCUSES):
            self._lines.append(("excused", family))

    def pytest_sessionfinish(self):
        if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
            self._write(self._collected)
        if "PYTEST_XDIST_WORKER" not in os.environ:
            self._write(self._lines)

    def _choose(self, family, items, passed):
        if quick := [item for item in items if item.get_closest_marker("quick")]:
            return quick
        if self._is_tensorflow and (traced := [x for x in items if mode_of(x) in ("graph", "xla")]):
            return [traced[zlib.crc32(family.encode()) % len(traced)]]
        is_core = self._is_tensorflow and items[0].get_closest_marker("core")
        return items[:1] if is_core or family not in passed else []

    def _write(self, lines):
        with open(self._path, "a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)


def left_out(path):
    collected, passed = read(path, "collected"), read(path, "passed")
    files = {f"tests/{file.relative_to(TESTS)}" for file in TESTS.rglob("test_*.py")}
    unseen = files - {family.partition("::")[0] for family in collected}
    return sorted(unseen | (collected - passed - read(path, "excused") - read(path, "slow")))


if __name__ == "__main__":
    if missing := left_out(sys.argv[1]):
        sys.exit("These tests have passed on no back end:\n  " + "\n  ".join(missing))
    passed, excused, slow = (read(sys.argv[1], kind) for kind in ("passed", "excused", "slow"))
    print(f"{len(passed)} tests have passed, and {len(excused - passed)} need other hardware.")
    print(f"{len(slow)} slow ones are left to `make test-all`.")
