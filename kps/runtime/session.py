"""The job that this process is in: the package's only global state."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from kps.cluster.resolver import resolve
from kps.cluster.tasks import Cluster
from kps.config import Settings
from kps.engine import nvidia
from kps.errors import ConfigError, DeadlineError, KpsError
from kps.log import logger
from kps.runtime import children, departure, imports, launcher, pinning, signals, surroundings
from kps.runtime.job import Job
from kps.runtime.regrouping import OrphanedError

_job: Job | None = None
_lock = threading.RLock()
# Run once when the script ends, also on a newcomer that the job has never let in.
last_checks: set[Callable[[], None]] = set()


def init(resolver: Any = None, **settings: Any) -> None:
    """Joins the job that the launch environment describes, or starts a job of one.

    On a ps task this serves until the workers have finished, and then exits the process. A second
    call does nothing. TensorFlow's runtime is not started, so device settings may follow. Unless
    they choose a GPU, a worker gets that of its local rank. A worker's child process does not join:
    it gets its parent's rank and size.

    Args:
        resolver: A `kps.ClusterResolver` or any `tf.distribute.cluster_resolver.ClusterResolver`.
        **settings: Any `KPS_*` setting, in lower case and without the prefix.

    Raises:
        ConfigError: The environment or a setting is wrong, or this task's port is taken. Also if
            the environment speaks of several processes, and does not say where the others are.
        DeadlineError: Another task did not start within `start_timeout`.
    """
    global _job
    with _lock:
        if _job:
            return
        loaded = Settings.load(settings)
        loaded.configure_logging()
        cluster = resolve(resolver)
        if inherited := children.inherited_job(cluster, loaded):
            _job = inherited
            return
        surroundings.refuse_job_of_one(cluster)
        try:
            job = _join(cluster, loaded)
        except OrphanedError:  # It came in the moment in which the last worker was lost.
            logger.info("That job has no worker left, so %s starts afresh.", cluster.me.name)
            job = _join(cluster, loaded)
        _job = job
        children.tell_of(job, cluster)
        if warning := surroundings.of_cores(job):
            logger.warning("%s", warning)
        imports.follow("keras", "kps.frontends.fit_patch")
        if not job.alone:
            imports.follow("keras_tuner", "kps.frontends.keras.tuning")
            imports.follow("keras", "kps.frontends.unwrapped")
            imports.follow("torch", "kps.frontends.torch.everywhere")
        if not job.alone and nvidia.may_have_gpu():
            pinning.arrange(job.local_rank, job.local_size)
        if job.local_rank == 0 and nvidia.lacks_its_gpu():
            logger.warning(
                "NVIDIA_VISIBLE_DEVICES asks for a GPU, but there is no driver here, so training "
                "runs on the CPU. Give the container its GPUs, as with `docker run --gpus all`, or "
                "set CUDA_VISIBLE_DEVICES=-1."
            )


def _join(cluster: Cluster, settings: Settings) -> Job:
    if not cluster.alone:
        launcher.tell("stage", "joining")
    try:
        job = Job(cluster, settings)
    except DeadlineError:
        launcher.tell("leaving", "waited")
        raise
    if not job.alone:
        launcher.tell("stage", "joined")
    if job.serves:
        job.serve()
        sys.exit(0)
    if not job.alone:
        signals.make_waits_interruptible()
    if job.presence:
        from kps.runtime.replay import ReplayLog  # It needs NumPy, which a ps task lacks.

        job.termination.watch_own_handler()
        try:
            job.replay = ReplayLog(job)
        except BaseException as error:
            departure.leave(job, error)
            raise
    return job


def shutdown() -> None:
    """Leaves the job, as the end of the process also does. Rank 0 waits for the other workers.

    Raises:
        KpsError: The job has failed, and no earlier call has said so.
    """
    _leave(None)


def current() -> Job:
    if not _job:
        raise ConfigError("This process is in no job. Call kps.init() first.")
    return _job


def current_if_any() -> Job | None:
    return _job


def has_peers() -> bool:
    return bool(_job and not _job.alone)


def warn_once(message: str) -> None:
    """Logs a warning, unless this job has had it already."""
    if message not in (said := current().warnings):
        said.add(message)
        logger.warning("%s", message)


def settings() -> Settings:
    return _job.settings if _job else Settings.load()


def rank() -> int:
    """Returns this worker's number, from 0. The chief or master comes first, newcomers last."""
    return current().rank


def size() -> int:
    """Returns the number of workers."""
    return current().size


def local_rank() -> int:
    """Returns this worker's number among those on its host."""
    return current().local_rank


def local_size() -> int:
    """Returns the number of workers on this host."""
    return current().local_size


def role() -> str:
    """Returns `"worker"` or `"evaluator"`. An evaluator is a job of one."""
    return current().role


def stats() -> dict[str, float]:
    """Returns this process's totals since `init`.

    Returns:
        `bytes_sent` and `bytes_received` count sockets and shared memory. `bytes_served` is the
        size of the results that its server made. Also `exchanges` and `wait_seconds`.
    """
    counters = current().counters()
    names = ("bytes_sent", "bytes_received", "bytes_served", "exchanges")
    return {name: getattr(counters, name) for name in names} | {
        "wait_seconds": counters.wait_ns / 1e9
    }


def _leave(crash: BaseException | None) -> None:
    global _job
    try:
        while _job and last_checks and not (crash or _job.forked):
            last_checks.pop()()
        if _job and not (crash or _job.forked or departure.is_lost(_job, None)):
            _job.end_abandoned_fit()
            _job.settle()
            for each in list(_job.unfinished):
                each.land()
            if _job.attendant:
                _job.attendant.attend_to_the_end()
    except SystemExit:
        raise
    except BaseException as error:
        crash = error  # The other tasks must fail with this one.
        raise
    finally:
        with _lock:
            job, _job = _job, None
        if job:
            children.forget(job)
            departure.leave(job, crash)


@atexit.register
def _leave_at_exit() -> None:
    # Python keeps an uncaught exception here. So do prompts and test runners, which survive it.
    survives = hasattr(sys, "ps1") or "pytest" in sys.modules
    crash = None if survives else getattr(sys, "last_value", None)
    if "tensorflow_io" in sys.modules:
        _exit_without_destructors()
    if _job and isinstance(crash, Exception) and not isinstance(crash, KpsError):
        _repeat_failure(_job)
    try:
        _leave(crash)
    except KpsError as error:
        if not crash:
            logger.error("%s: %s", type(error).__name__, error)
            _exit_with(1)
    except SystemExit:
        _exit_with(signals.TERMINATED_STATUS)
    except Exception:  # Python would print it, and still exit with status 0.
        logger.exception("The script has ended, but the work that it left in flight has failed.")
        _exit_with(1)


def _repeat_failure(job: Job) -> None:
    """Logs the job's error briefly, since a framework wraps it in pages of its own."""
    try:
        job.check()
    except KpsError as error:
        logger.error("%s: %s", type(error).__name__, error)
    except SystemExit:
        pass


def _exit_with(status: int) -> None:
    # An exit handler cannot change the status, and os._exit would lose unflushed files. The C
    # library's handlers run after Python has shut down in good order.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)


def _exit_without_destructors() -> None:
    # Those of tensorflow-io's S3 client abort the process. on_exit passes on the real status.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    if _job:
        _job.after_fork()


os.register_at_fork(after_in_child=_after_fork)
