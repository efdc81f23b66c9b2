"""What tells the tasks of one job from those of another job on the same addresses."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import kps.version
from kps.cluster.tasks import WORKER_TYPES, Cluster
from kps.config import Settings

_SCRIPT, _NAME = "script", "KPS_JOB_ID"
# Of each group, the first variable that is set counts. One job may be spread over a Slurm array.
_JOB_VARIABLES = (
    ("SLURM_ARRAY_JOB_ID", "SLURM_JOB_ID"),
    ("PBS_JOBID",),
    ("LSB_JOBID",),
    ("CLOUD_ML_JOB_ID",),
    ("TRAINING_JOB_NAME",),
    ("AZUREML_RUN_ID",),
)
ADVICE = "If they are meant to be one job, give all its tasks the same KPS_JOB_ID"


def of_this_process(cluster: Cluster, settings: Settings) -> dict[str, str]:
    """The marks of this process, by kind. A kind that it cannot tell is left out."""
    marks = {_NAME: settings.job_id}
    if settings.job_id:
        return marks
    for names in _JOB_VARIABLES:
        if found := next(filter(None, map(os.environ.get, names)), ""):
            marks[names[-1]] = found[:100]
    if cluster.me.type in WORKER_TYPES and (digest := _digest_of_script()):
        marks[_SCRIPT] = digest
    return marks


def difference(theirs: Mapping[str, str], ours: Mapping[str, str], others: str) -> str:
    """Why a process belongs to another job than the tasks named `others`, or "" if it may not."""
    for kind, value in theirs.items():
        if ours.get(kind, value) == value:
            continue
        if kind == _SCRIPT:
            return f"it belongs to another job: its script differs from that of {others}. {ADVICE}"
        return (
            f"it belongs to another job: its {kind} is {value or 'not set'}, and that of {others} "
            f"is {ours[kind] or 'not set'}. {ADVICE}"
        )
    return ""


def _digest_of_script() -> str:
    """The digest leaves out the path, the line ends and the `#!` line, which vary by host."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    if script.name == "kps" or script.is_relative_to(Path(kps.version.__file__).parent):
        return ""
    with contextlib.suppress(OSError):
        lines = [line for line in script.read_bytes().splitlines() if not line.startswith(b"#!")]
        return hashlib.sha256(b"\n".join(lines)).hexdigest()[:16]
    return ""
