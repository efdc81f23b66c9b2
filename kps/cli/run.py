"""Run a script, or any command, as a job: here, over ssh, or as one task of a cluster."""

import argparse
import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from kps import config
from kps.cli import hostlists, local, remote
from kps.cli.logs import LogDir
from kps.cli.supervisor import Launch, Supervisor
from kps.cluster.resolver import resolve
from kps.cluster.tasks import WORKER_TYPES
from kps.engine import gpus
from kps.errors import ConfigError
from kps.runtime import surroundings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-n",
        "-np",
        dest="workers",
        type=_at_least(1),
        metavar="N",
        help="workers; by default one for each GPU or slot",
    )
    add(
        "--servers",
        type=_at_least(0),
        metavar="K",
        help="ps tasks on this machine, where each process then counts as its own host",
    )
    add(
        "--per-host", type=_at_least(1), metavar="N", help="processes of this task, under TF_CONFIG"
    )
    add(
        "--min-workers",
        type=_at_least(1),
        metavar="M",
        help="go on after a loss while this many workers remain",
    )
    add(
        "--max-restarts",
        type=_at_least(0),
        default=0,
        metavar="R",
        help="restart a failed job this often, and with --min-workers each lost task",
    )
    add("--log-dir", metavar="DIR", help="also keep a log for each task there, and any report")
    hosts = parser.add_mutually_exclusive_group().add_argument
    hosts("-H", "--hosts", metavar="a:4,b:4", help="hosts and their slots, reached by ssh")
    hosts("--hostfile", "-hostfile", metavar="FILE", help="the same, as lines like `a slots=4`")
    add("--server-hosts", metavar="c,d", help="hosts for ps tasks")
    add("--ssh", default="ssh", metavar="COMMAND", help="such as 'ssh -p 2222 -i KEY'")
    add(
        "-x",
        dest="exported",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="one more variable for every task",
    )
    add("command", nargs=argparse.REMAINDER, help="train.py ARGS, or any command")


def main(arguments: argparse.Namespace) -> int:
    settings = config.Settings.load()  # One message for a bad setting, and not one from each task.
    command = runnable(arguments.command)
    exported = dict(map(_exported, arguments.exported))
    if arguments.min_workers:
        exported["KPS_MIN_WORKERS"] = str(arguments.min_workers)
    least = config.Settings.load({"min_workers": exported.get("KPS_MIN_WORKERS")}).min_workers
    secret = local.secret(settings)
    others = 0  # Workers of the job that other launchers start.
    with contextlib.ExitStack() as stack:
        if arguments.hosts is not None or arguments.hostfile is not None:
            launches = _over_ssh(arguments, command, exported | secret)
        elif arguments.server_hosts is not None:
            raise ConfigError("--server-hosts goes with -H or --hostfile. Here, use --servers K.")
        elif (cluster := resolve()).tasks:
            if arguments.workers or arguments.servers is not None:
                raise ConfigError(
                    "-n and --servers make a cluster of their own, but the environment describes "
                    "one already. Use --per-host N, or unset TF_CONFIG."
                )
            launches = local.task(
                cluster, arguments.per_host or gpus.count() or 1, command, exported
            )
            others = sum(task.type in WORKER_TYPES for task in cluster.tasks) - 1
            others = others if cluster.me.type in WORKER_TYPES else 0
        else:
            if not (arguments.workers or arguments.servers is not None):
                surroundings.refuse_job_of_one(cluster)
            workers = arguments.workers or arguments.per_host or gpus.count() or 1
            if least > workers > 1:
                raise ConfigError(f"--min-workers is {least}, but the job has {workers} workers.")
            launches = local.job(stack, workers, arguments.servers, command, exported | secret)
        directory = config.untyped(arguments.log_dir or "")
        logs = LogDir(Path(os.path.expanduser(directory)) if directory else None)
        workers = others + sum(not each.serves for each in launches)
        must_join = workers > 1 and _is_python(command[0])
        return _supervise(launches, bool(least), arguments.max_restarts, logs, must_join)


def _is_python(program: str) -> bool:
    return program == sys.executable or bool(re.fullmatch(r"python[\d.]*", Path(program).name))


def _supervise(
    launches: list[Launch], elastic: bool, restarts: int, logs: LogDir, must_join: bool
) -> int:
    while True:
        supervisor = Supervisor(launches, elastic, restarts, logs, must_join=must_join)
        status = supervisor.run()
        if not supervisor.has_error or supervisor.stopped_by or not restarts:
            return status
        restarts -= 1
        supervisor.console.say("starting the job again.")


def runnable(words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise ConfigError("Nothing to run. Example: kps run -n 2 train.py")
    if words[0].endswith(".py"):
        if not os.path.isfile(words[0]):
            raise ConfigError(f"The script {words[0]} does not exist.")
        return [sys.executable, *words]
    if not shutil.which(words[0]):
        raise ConfigError(f"{words[0]!r} is neither a .py script nor a command that can be run.")
    return words


def _over_ssh(
    arguments: argparse.Namespace, command: list[str], extra: dict[str, str]
) -> list[Launch]:
    if arguments.servers is not None or arguments.per_host:
        raise ConfigError(
            "With hosts, give slots as in -H a:4,b:4, and ps tasks with --server-hosts."
        )
    if arguments.hostfile is not None:
        workers = hostlists.from_file(arguments.hostfile)
    else:
        workers = hostlists.from_option(arguments.hosts, "-H")
    if (arguments.workers or 0) > len(workers):
        raise ConfigError(f"-np is {arguments.workers}, but the hosts have {len(workers)} slots.")
    servers = (
        hostlists.from_option(arguments.server_hosts, "--server-hosts")
        if arguments.server_hosts is not None
        else []
    )
    return remote.job(workers[: arguments.workers], servers, command, arguments.ssh, extra)


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        bare = config.untyped(text)
        if not re.fullmatch("[0-9]{1,18}", bare) or int(bare) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(bare)

    return count


def _exported(option: str) -> tuple[str, str]:
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[^\s=]+", name):
        raise ConfigError(f"-x has {option!r}. Write -x NAME or -x NAME=VALUE, with no spaces.")
    if not equals and name not in config.environment():
        raise ConfigError(f"-x names {name}, which is not set. To set it, write -x {name}=VALUE.")
    return name, value if equals else config.environment()[name]
