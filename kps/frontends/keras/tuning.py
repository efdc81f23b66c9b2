"""Makes a search of KerasTuner one job. Importing this puts the hooks in place.

Rank 0's oracle chooses every trial, and only rank 0 writes to the tuner's directory. Each other
worker has a copy of that in a temporary one, from which its own tuner answers all questions.
"""

import functools
import inspect
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from keras_tuner.src.backend import io
from keras_tuner.src.engine.base_tuner import BaseTuner
from keras_tuner.src.engine.trial import Trial

from kps.collectives.objects import broadcast_object
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.runtime import session


def _make(plain: Any, *args: Any, **kwargs: Any) -> None:
    if not session.has_peers() or session.current().forked:
        return plain(*args, **kwargs)  # type: ignore[no-any-return]
    if session.current().replay:
        raise ConfigError(
            "KerasTuner cannot search under KPS_MIN_WORKERS, since only rank 0 knows the search. "
            "Use `kps run --max-restarts`: a search that is started again goes on where it was."
        )
    if os.environ.get("KERASTUNER_ORACLE_IP"):
        raise ConfigError(
            "KERASTUNER_ORACLE_IP gives each process trials of its own, while in a kps job all "
            "workers train each trial together. Unset it, or start the processes without kps."
        )
    call = inspect.signature(plain).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if session.rank():
        given["directory"] = tempfile.mkdtemp(dir=_scratch()[0])
    project = os.path.join(given["directory"] or ".", given["project_name"] or "untitled_project")
    _copy(project, [] if given["overwrite"] else ["*"])
    plain(*call.args, **call.kwargs)
    hooks.link(given["self"], _Search(given["self"].oracle, project))


@functools.cache
def _scratch() -> tuple[str, object]:
    """Returns a directory, and a process that removes it when this one ends, even by a kill."""
    path, quiet = tempfile.mkdtemp(prefix="kps-tuner-"), subprocess.DEVNULL
    command = ["/bin/sh", "-c", 'read -r _; rm -rf "$0"', path]
    return path, subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


def _search(plain: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    if not session.has_peers():
        return plain(tuner, *args, **kwargs)
    if not (search := hooks.linked(tuner)):
        raise ConfigError(
            "This tuner was made before kps.init(), so each worker would try other values. Call "
            "kps.init() first."
        )
    oracle = tuner.oracle
    ends = oracle.end_trial if session.rank() == 0 else lambda trial: None
    with (
        hooks.around(oracle, "create_trial", search.next_trial),
        hooks.replaced(oracle, "end_trial", ends),
    ):
        return plain(tuner, *args, **kwargs)


class _Search:
    def __init__(self, oracle: Any, project: str) -> None:
        self._oracle, self._project = oracle, project
        self._last: list[str] = []

    def next_trial(self, create: Any, tuner_id: str) -> Any:
        """Returns rank 0's next trial, and brings the others the last one's score and files."""
        trial = None
        if session.rank() == 0:
            trial = create(tuner_id)
            self._oracle.save()
        state = broadcast_object(trial and trial.get_state())
        _copy(self._project, [*self._last, state["trial_id"]])
        self._last = [state["trial_id"]]
        if trial:
            return trial
        self._oracle.reload()
        return Trial.from_state(state)


def _copy(project: str, trials: list[str]) -> None:
    """Sends rank 0's files of these trials, and with them those of the whole search."""
    found = []
    if session.rank() == 0 and trials and io.exists(project):
        patterns = ["*.json", *(f"trial_{trial}/*.*" for trial in trials)]
        find = functools.partial(os.path.join, project)
        found = [(path, p.count("/")) for p in patterns for path in io.glob(find(p))]
    names = broadcast_object([path.split("/")[-1 - depth :] for path, depth in found])
    for number, name in enumerate(names):
        if session.rank() == 0:
            with io.File(found[number][0], "rb") as file:
                broadcast_object(file.read())
        else:
            (path := Path(project, *name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(broadcast_object(None))


hooks.patch(BaseTuner, "__init__", _make)
hooks.patch(BaseTuner, "search", _search)
