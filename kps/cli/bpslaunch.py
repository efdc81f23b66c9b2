"""`bpslaunch COMMAND`: starts this machine's part of a job that BytePS's variables describe."""

import contextlib
import dataclasses
import sys

from kps import config
from kps.cli import local, run
from kps.cli.main import reporting
from kps.cli.supervisor import Supervisor
from kps.cluster.byteps import from_byteps
from kps.cluster.resolver import SLOTS_VARIABLE
from kps.cluster.variables import Variables
from kps.engine import gpus
from kps.errors import ConfigError
from kps.runtime.job import Job


def main() -> int:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    return reporting(_launch)


def _launch() -> int:
    settings = config.Settings.load()
    settings.configure_logging()
    # Each process gets these two from here.
    given = config.environment() | {"BYTEPS_LOCAL_RANK": "", "BYTEPS_LOCAL_SIZE": ""}
    cluster = from_byteps(Variables(given))
    if not cluster:
        raise ConfigError("bpslaunch needs DMLC_ROLE: worker, server or scheduler.")
    if cluster.me.type != "worker":
        Job(cluster, settings).serve()
        return 0

    command = run.runnable(sys.argv[1:])
    slots = gpus.listed_in("NVIDIA_VISIBLE_DEVICES") or gpus.count() or 1
    with contextlib.ExitStack() as stack:
        if cluster.tasks:
            launches = local.task(cluster, slots, command, {"TF_CONFIG": ""})
        else:
            launches = local.job(stack, slots, None, command, {})
        for slot, launch in enumerate(launches):
            own = {"BYTEPS_LOCAL_RANK": str(slot), "BYTEPS_LOCAL_SIZE": str(slots)}
            own[SLOTS_VARIABLE] = ""  # BytePS's variables take the place of those of `kps run`.
            launches[slot] = dataclasses.replace(launch, environment=launch.environment | own)
        return Supervisor(launches, elastic=bool(settings.min_workers)).run()
