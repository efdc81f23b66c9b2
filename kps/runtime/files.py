"""Room for a large job's sockets."""

import resource

from kps.log import logger

# The control plane's, and during a regrouping those of two engines.
_FOR_EACH_TASK, _FOR_THE_SCRIPT = 10, 256
_FOR_EACH_THREAD = 4  # A socket and shared memory, in each of those engines.


def make_room(tasks: int, warns: bool = False, threads: int = 1) -> None:
    """Raises this process's limit on open files, if that many tasks may need it."""
    wanted = (_FOR_EACH_TASK + _FOR_EACH_THREAD * (threads - 1)) * tasks + _FOR_THE_SCRIPT
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < min(wanted, hard):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * wanted, hard), hard))
    if warns and hard < wanted:
        logger.warning(
            "A job of %d tasks may need %d open files in one process, but the hard limit is %d. "
            "If it fails for lack of them, raise `ulimit -Hn`.",
            tasks,
            wanted,
            hard,
        )
