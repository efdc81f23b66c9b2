"""What the script asks about its job, where kps must know that it has."""

from kps.runtime import session


def size() -> int:
    """Returns the number of workers."""
    job = session.current()
    if not (job.replay and job.replay.in_fit):
        job.size_known_to_script = job.size
    return job.size


def known_size() -> int:
    """Returns the number from which the script may have worked out its next batch size."""
    job = session.current()
    return job.size_known_to_script or job.first_size or job.size
