"""The processes that `kps.launch` starts: a supervisor, and its workers."""

import contextlib
import pickle
import sys
from pathlib import Path

from kps import config
from kps.cli import calls, local
from kps.cli.calls import Outcome
from kps.cli.output import Passage
from kps.cli.supervisor import Supervisor
from kps.cluster.resolver import resolve
from kps.runtime import session


def supervise(servers: int, call: str, outcomes: list[str]) -> int:
    settings, command = config.Settings.load(), [*calls.COMMAND, "work", call, *outcomes]
    with contextlib.ExitStack() as stack:
        launches = local.job(stack, len(outcomes), servers or None, command, local.secret(settings))
        console = Passage.standard([each.name for each in launches])
        return Supervisor(launches, bool(settings.min_workers), console=console).run()


def work(call: str, outcomes: list[str]) -> None:
    rank = resolve().me.index
    own = Path(outcomes[rank])
    try:
        with open(call, "rb") as file:
            calls.read_surroundings(file)
            session.init()  # Before any tensor is made, so that each worker gets its own GPU.
            function, args = calls.read_call(file)
        result = function(*args)
        rank = job.rank if (job := session.current_if_any()) else rank
        own.write_bytes(pickle.dumps(tuple(Outcome.of_result(rank, result))))
        session.shutdown()
    except (Exception, KeyboardInterrupt) as error:
        own.write_bytes(pickle.dumps(tuple(Outcome.of_error(rank, error))))
        sys.excepthook = lambda *_: None  # The caller shows it.
        raise


if __name__ == "__main__":
    if sys.argv[1] == "supervise":
        sys.exit(supervise(int(sys.argv[2]), sys.argv[3], sys.argv[4:]))
    work(sys.argv[2], sys.argv[3:])
