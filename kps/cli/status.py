"""Show what each task of a running job is doing."""

import argparse
import contextlib
import sys
import time

from kps import config
from kps.cluster.resolver import resolve
from kps.cluster.tasks import Address
from kps.control import asking, network, status_server, trust
from kps.control.following import Follower
from kps.control.keys import Keys
from kps.errors import ConfigError, KpsError
from kps.status import picture

_WATCH_SECONDS = 2.0
_CLEAR = "\x1b[H\x1b[2J"

_Target = tuple[list[status_server.Sign], list[Address]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address",
        nargs="?",
        metavar="HOST:PORT",
        help="of any task; by default the job in the environment, or else your jobs on this host",
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each job")
    parser.add_argument("--watch", action="store_true", help="again every 2 s, until the job ends")
    parser.add_argument(
        "--metrics-token", action="store_true", help="print the bearer token for KPS_METRICS_PORT"
    )


def main(arguments: argparse.Namespace) -> int:
    keys = trust.of_an_onlooker(config.Settings.load())
    with contextlib.suppress(BrokenPipeError):
        if arguments.metrics_token:
            print(_metrics_token(keys))
        elif arguments.watch:
            return _watch(arguments, keys)
        else:
            print(_text(_look(_targets(arguments.address), keys), arguments.json), flush=True)
    return 0


def _metrics_token(keys: Keys) -> str:
    if not keys.for_metrics():
        raise ConfigError("The token follows from the job's KPS_SECRET or KPS_SECRET_FILE. Set it.")
    return keys.for_metrics()


def _watch(arguments: argparse.Namespace, keys: Keys) -> int:
    """Returns 0 only if every job that it has shown has succeeded."""
    followers: dict[str, Follower] = {}
    shown: set[str] = set()
    failed: set[str] = set()
    with contextlib.ExitStack() as stack:
        while True:
            try:
                targets = _targets(arguments.address)
                for job, target in targets.items():
                    followers[job] = followers.get(job) or stack.enter_context(Follower(keys))
                    followers[job].follow(*target)
                answers = _look(targets, keys)
            except KpsError as error:
                if not shown:
                    raise
                if isinstance(error, ConfigError):
                    break
                print(f"kps: {error}", file=sys.stderr)  # The job may be suspended.
                continue
            redraws = not arguments.json and sys.stdout.isatty()
            gap = "\n" if shown and not arguments.json else ""
            print(f"{_CLEAR if redraws else gap}{_text(answers, arguments.json)}", flush=True)
            for job, answer in answers.items():
                followers[job].saw_it_alive()
                shown.add(job)
                if picture.Picture.from_json(answer).state == "failed":
                    failed.add(job)
            time.sleep(_WATCH_SECONDS)
        if failed or not all(followers[job].has_succeeded() for job in shown):
            print("kps: The job has failed, or was stopped before its end.", file=sys.stderr)
            return 1
    print("kps: The job has ended.", file=sys.stderr)
    return 0


def _look(targets: dict[str, _Target], keys: Keys) -> dict[str, str]:
    """The picture of each job that answers, as JSON."""
    answers, errors = {}, []
    for job, target in targets.items():
        try:
            answers[job] = asking.ask(*target, keys)
        except KpsError as error:
            errors.append(error)
    if not answers:
        raise errors[0]
    for each in errors:
        print(f"kps: One job is left out below. {each}", file=sys.stderr)
    return answers


def _text(answers: dict[str, str], as_json: bool) -> str:
    if as_json:
        return "\n".join(answers.values())
    pictures = map(picture.Picture.from_json, answers.values())
    return "\n\n".join(map(picture.in_words, pictures))


def _targets(given: str | None) -> dict[str, _Target]:
    """Where to ask each job, under a name that stays the same from one look to the next."""
    signs = status_server.signs()
    if given is not None:
        address = Address.parse(config.untyped(given), "kps status")
        is_here = (ip := network.resolve(address.host)) and network.is_own(ip)
        jobs = {sign.cluster for sign in signs if is_here and sign.port == address.port}
        return {given: ([sign for sign in signs if {sign.cluster} == jobs], [address])}
    if (cluster := resolve()).tasks:
        addresses = [task.address for task in cluster.tasks if task.address]
        job = cluster.digest()
        return {job: ([sign for sign in signs if sign.cluster == job], addresses)}
    if not signs:
        raise ConfigError(
            "You have no job with several tasks on this host, or none that has called kps.init().\n"
            "  For one elsewhere, give a task's HOST:PORT or set its TF_CONFIG, and set KPS_SECRET."
        )
    each_job = dict.fromkeys(sign.cluster for sign in signs)
    return {job: ([sign for sign in signs if sign.cluster == job], []) for job in each_job}
