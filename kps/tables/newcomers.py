"""What a worker may do with a table before it has been let into a running job.

Such a newcomer runs the script from its start, and cannot reach the servers. It skips its writes,
which the first workers have made long ago. Its reads give the rows' first values, which are right
only if the job had not changed the table at that point of the script. It learns whether both held
at the next comparison of tables, where it is told what the first workers reported.
"""

from collections.abc import Iterable

from kps.errors import ConfigError
from kps.runtime import session


class Absence:
    """What a newcomer has done with one table since the last comparison.

    Attributes:
        is_behind: Whether the job is known to have changed the table by this point of the script.
    """

    def __init__(self, label: str) -> None:
        self.is_behind = False
        self._label, self._has_read = label, False
        self._skipped: set[str] = set()

    def note_read(self) -> None:
        if is_outside():
            if self.is_behind:
                raise cannot_read(self._label)
            self._has_read = True
            session.last_checks.add(self._check_at_end)

    def skip_writes(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._skipped.add(digest)
            self.is_behind = True
            session.last_checks.add(self._check_at_end)

    def compare(self, writes: set[str], has_changed: bool) -> None:
        """Takes the digests of the job's writes, and whether the job has changed the table."""
        missed, has_read = self._skipped - writes, self._has_read
        self._skipped, self._has_read = set(), False
        self.is_behind |= has_changed
        if missed:
            raise ConfigError(
                f"{session.current().name} came to a running job, and could not write its rows to "
                f"the table {self._label}. No other worker is known to have written them.\n  Write "
                "rows before a fit, and only on rank 0 or the same on every worker."
            )
        if has_read and has_changed:
            raise cannot_read(self._label)

    def _check_at_end(self) -> None:
        """At the script's end, nothing can confirm what is still open."""
        self.compare(set(), True)


def cannot_read(label: str) -> ConfigError:
    return ConfigError(
        f"{session.current().name} came to a running job, and cannot read the rows of the table "
        f"{label} until a fit has let it in.\n  Read rows and call the model only on rank 0, or "
        "use kps.predict, or evaluate with kps.callbacks.MetricAverageCallback. To build the "
        "model, give it a keras.Input."
    )


def is_outside() -> bool:
    job = session.current_if_any()
    return bool(job and job.replay and not job.generation)
