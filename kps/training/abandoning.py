"""Keeps the workers together when a script catches an exception from `fit` or `evaluate`.

The other workers hear of the exception only at this script's next kps call. Until then it may still
end the script, and with that the job.
"""

import contextlib
from collections.abc import Callable, Iterator

from kps.collectives import objects
from kps.engine.library import Absence
from kps.errors import MismatchError
from kps.replica import sync
from kps.replica.state import Kind, Saved, State
from kps.runtime import session
from kps.training import boundaries, exceptions
from kps.training.exceptions import Raised, Relayed

_ACCUMULATED = (
    "An exception has ended fit between two updates, and the workers have accumulated gradients "
    "from different numbers of batches, so training cannot go on.\n  Raise it on every worker "
    "after the same batch, or at the end of an epoch."
)


def in_training(state: State, error: Exception) -> tuple[Raised, Saved, Callable[[], None]]:
    """Called when `error` ends a fit whose epochs have begun.

    Returns:
        The exception's description, the state that the fit has ended with, and the action with
        which all workers end it.
    """
    replica, final = state.replica, state.only(Kind.TRAINED, "layout")
    updates, accumulated = replica.updates(), sync.snapshot(replica.accumulators())
    if isinstance(error, Relayed):
        final.load(objects.broadcast_object(None, error.origin))
    raised, saved = exceptions.describe(error, can_be_relayed=True), final.save()
    is_between_updates = any(replica.accumulated_batches())

    def end() -> None:
        boundaries.abandon(raised, saved, Absence.CANCEL)
        reports = objects.survey("the comparison of updates", (updates, is_between_updates))
        if any(is_between for _, is_between in reports.values()):
            if len(set(reports.values())) > 1:
                raise session.current().fail(MismatchError(_ACCUMULATED))
            sync.restore(accumulated)
            sync.average([variable for variable, _ in accumulated])

    return raised, saved, end


@contextlib.contextmanager
def elsewhere() -> Iterator[None]:
    """Surrounds a whole `fit` or `evaluate`, for the exceptions that `in_training` does not get.

    Without this, the script's next call could pair up with the call that the others are still in.
    """
    job = session.current()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        is_replayed = isinstance(error, Relayed) and error.origin < 0
        if job.alone or job.failure_raised or job.abandoned_fit or is_replayed:
            raise
        if isinstance(error, Relayed):
            objects.broadcast_object(None, error.origin)
        # Under KPS_MIN_WORKERS, relaying here would leave the workers at different positions.
        raised = exceptions.describe(error, isinstance(error, Exception) and not job.replay)

        def end() -> None:
            boundaries.abandon(raised, {}, Absence.FORBID)
            objects.survey("the comparison of updates", (0, False))

        job.abandoned_fit = lambda: job.together("the end of a call that has raised", end)
        raise
