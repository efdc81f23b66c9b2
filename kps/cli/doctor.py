"""Check this machine and the way to the other tasks. Start it on every task, like a script."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kps import config
from kps.cli import machine_checks
from kps.cli.machine_checks import Check
from kps.cluster.resolver import resolve
from kps.cluster.tasks import SERVING_TYPES, Cluster, Task
from kps.control import network
from kps.engine import rdma
from kps.engine.library import Op
from kps.errors import KpsError
from kps.runtime import surroundings
from kps.runtime.job import Job

_WAIT_SECONDS = 90.0  # For the other tasks' doctors, unless KPS_START_TIMEOUT is set.
_VALUES = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--local", action="store_true", help="do not wait for the other tasks")


def main(arguments: argparse.Namespace) -> int:
    checks = []
    for check in _checks(arguments.local):
        checks.append(check)
        if not arguments.json:
            fix = f" Fix: {check.fix}" if check.fix else ""
            print(f"{check.status:<4} {check.name}: {check.detail}{fix}", flush=True)
    healthy = all(check.status != "FAIL" for check in checks)
    if arguments.json:
        print(json.dumps({"ok": healthy, "checks": checks}, default=vars, indent=2))
    return 0 if healthy else 1


def _checks(local: bool) -> Iterator[Check]:
    try:
        settings, cluster = config.Settings.load(), resolve()
    except KpsError as error:
        yield from machine_checks.run(trains=True)
        yield Check.of_error("launch environment", error)
        return
    settings.configure_logging()
    yield from machine_checks.run(trains=cluster.me.type not in SERVING_TYPES)
    yield _rdma(settings)
    size = "a job of one" if cluster.alone else f"one of {len(cluster.tasks)} tasks"
    doubt = surroundings.of_job_of_one(cluster)
    yield Check("launch environment", "warn" if doubt else "ok", f"{cluster.me}, {size}.", doubt)
    if cluster.alone:
        return
    with ThreadPoolExecutor(32) as pool:
        yield from pool.map(_way_to, (t for t in cluster.tasks if t.address and t != cluster.me))
    if not local:
        if not config.environment().get("KPS_START_TIMEOUT"):
            settings = dataclasses.replace(settings, start_timeout=_WAIT_SECONDS)
        yield _joint_push_pull(cluster, dataclasses.replace(settings, metrics_port=0))


def _rdma(settings: config.Settings) -> Check:
    try:
        device = rdma.require(settings, peers=0) if settings.rdma else rdma.device()
    except KpsError as error:
        check = Check.of_error("RDMA", error)
        if settings.rdma:
            return check
        if not any(Path("/sys/class/infiniband").glob("*")):
            return Check("RDMA", "skip", "this machine has no such device.")
        return dataclasses.replace(check, status="warn")
    if settings.rdma:
        return Check("RDMA", "ok" if device.is_card else "warn", f"{device}.")
    if not device.is_card:
        return Check("RDMA", "skip", f"there is only {device}.")
    advice = "If you trust the network, set KPS_TRANSPORT=rdma and KPS_ENCRYPT=0 on every task."
    return Check("RDMA", "ok", f"{device} is there, but data goes over TCP. {advice}")


def _way_to(task: Task) -> Check:
    assert task.address
    found = network.diagnose(task.address)
    if found in (network.REFUSED, network.RUNNING):
        state = "it is running" if found == network.RUNNING else "nothing listens on the port yet"
        return Check(f"way to {task}", "ok", f"the host answers, and {state}.")
    return Check(f"way to {task}", "FAIL", f"{found}.", "Correct the address, or open the port.")


def _joint_push_pull(cluster: Cluster, settings: config.Settings) -> Check:
    name = "push-pull across the cluster"
    try:
        # A real job that is waiting for this task must not take the doctor for it.
        job = Job(dataclasses.replace(cluster, job=f"doctor {cluster.job}"), settings)
        if job.serves:
            job.serve()
        elif not _sums_right(job):
            return Check(name, "FAIL", "the sum was wrong.", "Report this as a bug in kps.")
    except KpsError as error:
        check = Check.of_error(name, error)
        return dataclasses.replace(
            check, fix=f"{check.fix} `kps doctor` must run on every task, or with --local."
        )
    said = " Data between hosts is encrypted." if job.plan.tls_key else ""
    if job.plan.rdma and job.role != "scheduler":
        said = f" Data between hosts goes through {rdma.device(job.ip)}."
    return Check(name, "ok", f"{job.size} workers got the right sum.{said}")


def _sums_right(job: Job) -> bool:
    import numpy as np

    from kps.engine.arrays import ArrayExchange

    try:
        own = np.full(_VALUES, job.rank + 1, "float32")
        total = ArrayExchange(job.engine, Op.SUM, [own], title="kps doctor").result()[0]
        return bool((total == job.size * (job.size + 1) / 2).all())
    finally:
        job.leave()
