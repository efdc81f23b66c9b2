"""The real torchrun, as users and Kubeflow Trainer start it."""

import re
import sys

from harness.hosts import REPORT, named
from harness.tasks import ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def test_two_jobs_on_one_machine(hosts, site):
    command = [
        *hosts(1).on(0),
        *TORCHRUN,
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    trains = site.start([*command, ROOT / "examples" / "torch_digits.py"])
    assert "RANK 1/2 LOCAL 1/2" in site.start([*command, REPORT[-1]]).succeeds()
    assert "2 worker(s): 0.9" in trains.succeeds()


def test_two_pods_of_kubeflow_trainer(hosts, site, tmp_path):
    bed = hosts(2)
    names = {f"mnist-node-0-{i}.mnist": bed.ip(i) for i in bed.hosts}
    env = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, "PET_MASTER_PORT": 29500}
    env["PET_MASTER_ADDR"] = next(iter(names))
    pods = [
        site.start(
            [*named(bed, i, tmp_path, names, own), *TORCHRUN, REPORT[-1]], PET_NODE_RANK=i, **env
        )
        for i, own in enumerate(names)
    ]
    found = sorted(re.findall(r"RANK (\S+) LOCAL (\S+)", "".join(pod.succeeds() for pod in pods)))
    assert found == [(f"{rank}/4", f"{rank % 2}/2") for rank in range(4)]
