"""Runs PyTorch's own `distributed_test.py`: `main` runs the named tests, or all.

It prints each test's outcome as JSON. Tests are chosen as for Gloo, whichever SUITE_BACKEND is.
"""

import json
import multiprocessing
import os
import unittest

os.environ.setdefault("SUITE_BACKEND", "kps")
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", INIT_METHOD="file://", GLOO_SOCKET_IFNAME="lo")

from torch.testing._internal import common_distributed
from torch.testing._internal.distributed import distributed_test as suite

import kps.torch  # noqa: F401


class LikeGloo(str):
    """Some tests ask for Gloo by name, and mean any back end on the CPU."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


suite.BACKEND = LikeGloo(os.environ["SUITE_BACKEND"])
os.environ["BACKEND"] = suite.BACKEND
for backends in common_distributed.DistTestCases.backend_feature.values():
    backends.add("kps")
common_distributed.TIMEOUT_DEFAULT = 60


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("forkserver").Process)

    @classmethod
    def _run(cls, *arguments, temporary, **options):
        os.environ.update(temporary)
        super()._run(*arguments, **options)

    def _start_processes(self, process):
        # The fork server has the environment of the first test.
        own = {name: os.environ[name] for name in ("TEMP_DIR", "INIT_METHOD")}
        super()._start_processes(
            lambda kwargs, **others: process(kwargs=kwargs | {"temporary": own}, **others)
        )


def main(names):
    multiprocessing.set_forkserver_preload(["harness.torch_suite"])
    for name in names or unittest.defaultTestLoader.getTestCaseNames(Suite):
        unittest.TestSuite([Suite(name)]).run(result := unittest.TestResult())
        faults = [trace for _, trace in result.errors + result.failures]
        outcome = "failed" if faults else "skipped" if result.skipped else "passed"
        print("\nOUTCOME", json.dumps([name, outcome, faults]), flush=True)
