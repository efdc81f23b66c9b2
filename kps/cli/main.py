"""Parses the command line, and turns errors into messages."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from kps.cli import bench, build, doctor, run, server, status
from kps.errors import KpsError
from kps.version import VERSION

_COMMANDS = {
    "run": run,
    "status": status,
    "server": server,
    "build": build,
    "doctor": doctor,
    "bench": bench,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kps", description="Train Keras models on many machines.")
    parser.add_argument("--version", action="version", version=f"kps {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(main=module.main, parser=command)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:  # With the command's own usage.
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return reporting(lambda: arguments.main(arguments))


def reporting(command: Callable[[], int]) -> int:
    # The number of a closed standard stream would go to the next socket, and its output with it.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    try:
        return command()
    except KpsError as error:
        print(f"kps.{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except OSError as error:  # The machine has refused a file, a socket or a process.
        print(f"kps: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
