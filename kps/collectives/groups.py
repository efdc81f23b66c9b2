"""Makes groups, and checks the one that a collective is given."""

import operator
from collections.abc import Iterable

from kps.collectives.backend import check_gpus, is_tracing
from kps.errors import ConfigError
from kps.runtime import session
from kps.runtime.groups import EVERYONE, Chosen, Group, present_workers


def group(ranks: Iterable[int]) -> Group:
    """Returns a group of workers, for the `group` argument of any collective.

    Every worker makes every group, and then only the members make its calls. Each group has its
    own order of calls, so groups may overlap and run at the same time.

    Args:
        ranks: The members' ranks in the job, in any order.
    """
    job = session.current()
    try:
        chosen = sorted(map(operator.index, ranks))
    except TypeError:
        raise TypeError(f"A group takes a list of ranks, but got {ranks!r}.") from None
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"A group needs one rank or more, each once, but got {chosen}.")
    job.stay_for_groups()
    if job.has_gpus:
        check_gpus()
    workers = None
    if job.replay:  # A newcomer is told who had those ranks.
        workers = job.together("kps.group", present_workers)
    last = (len(workers) if workers else job.size) - 1
    if chosen[0] < 0 or chosen[-1] > last:
        raise ValueError(f"The group is {chosen}, but the job's ranks are 0 to {last}.")
    return Chosen(chosen, workers)


def checked(given: Group | None) -> Group:
    """Returns the group of a collective that this worker is about to make."""
    if given is None:
        return EVERYONE
    if not isinstance(given, Group):
        raise TypeError(f"group must be made by kps.group(ranks), but is {given!r}.")
    if isinstance(given, Chosen):
        if session.current().replay and is_tracing():
            raise ConfigError(
                "A group cannot be used in tf.function or jax.jit under KPS_MIN_WORKERS, since "
                "ranks change and a trace does not. Call the collective outside."
            )
        if session.rank() not in given:
            given.require_whole()
            raise ValueError(
                f"Rank {session.rank()} is not in {given}, so it must not make that group's calls. "
                "Put them under `if kps.rank() in group:`."
            )
    return given
