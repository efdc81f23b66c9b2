"""Decides, once for a job and a framework, whether its workers exchange on their GPUs.

Each worker first rehearses alone, where a fault harms nobody. Then all make a known-answer
exchange together. A failure anywhere leaves all on the host path.
"""

import abc
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kps.collectives.objects import survey
from kps.collectives.request import Request, Results, Tensor
from kps.engine import gpus, nvidia
from kps.engine.arrays import Array
from kps.engine.library import Op
from kps.errors import ConfigError, KpsError
from kps.log import logger
from kps.runtime import encoding, session
from kps.runtime.job import Job

Run = Callable[[Sequence[Request]], Results]
Step = Callable[[Run, list[Tensor], Tensor], Results]

_TITLE = "the check of the GPU path"
_NAME = "kps gpu check"
# Several pieces and a ragged end. Each run has other values, so that stale ones show.
_LENGTHS, _RUNS = (5, 1_200_003), 3


@encoding.message
class _Rehearsal(NamedTuple):
    ordinal: int | None
    visible: list[str]  # The UUID of each GPU that the worker could use, by ordinal.
    problems: list[str]


class GpuCheck(abc.ABC):
    """A framework has one or more ways onto its GPU, each of which needs those before it.

    Attributes:
        consequences: For each way, what follows if it is the first to fail.
        errors: What the framework raises when an op fails.
    """

    framework: str
    consequences: Sequence[str]
    errors: tuple[type[Exception], ...]

    def __init__(self) -> None:
        self._verdicts: weakref.WeakKeyDictionary[Job, int | None] = weakref.WeakKeyDictionary()
        self._rehearsed: weakref.WeakSet[Job] = weakref.WeakSet()

    @abc.abstractmethod
    def ordinal(self) -> int | None:
        """CUDA's number for the GPU that the framework computes on in this process."""

    @abc.abstractmethod
    def on_gpu(self, way: int, step: Step) -> Callable[[list[Array], Array], Results]:
        """Makes `step` a function from arrays to what NumPy can read."""

    def outside_traces(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def working_ways(self) -> int | None:
        """None if no worker has a GPU. The first call is collective, if any machine has one."""
        job = session.current()
        if job.has_gpus and job not in self._verdicts:
            with self.outside_traces():
                self._verdicts[job] = job.together(_TITLE, self._decide)
        return self._verdicts.get(job)

    def rehearse_if_new(self) -> None:
        """For a worker that has joined a running job, and was only told the verdict."""
        job = session.current()
        if job not in self._rehearsed and (ways := self._verdicts.get(job)):
            for problem in filter(None, self.rehearse()[:ways]):
                raise ConfigError(
                    f"{job.name} cannot join: the job exchanges on its GPUs, but here {problem}\n"
                    "  Run `kps doctor` on this host."
                )

    def rehearse(self) -> list[str]:
        """This worker's problem with each way."""
        if (ordinal := self.ordinal()) is None:
            return [f"{self.framework} has no GPU."] * len(self.consequences)

        errors: tuple[type[Exception], ...] = (KpsError, *self.errors)

        def attempt(way: int) -> str:
            try:
                nvidia.open_gpu(ordinal)
                return self._problem(way, rehearsal=True)
            except errors as error:
                session.current().check()
                lines = str(getattr(error, "message", error)).strip().splitlines()
                return f"the GPU path failed: {next((x for x in lines if 'kps.' in x), lines[0])}"

        # The last first, since a fault in it may also stop the others.
        problems = list(map(attempt, reversed(range(len(self.consequences)))))
        self._rehearsed.add(session.current())
        return problems[::-1]

    def _decide(self) -> int | None:
        ordinal = self.ordinal()
        own = _Rehearsal(ordinal, [] if ordinal is None else gpus.uuids(), self.rehearse())
        reports = survey(_TITLE, own, name=_NAME)
        if all(report.ordinal is None for report in reports.values()):
            return None
        _refuse_needless_sharing(reports)
        for way, consequence in enumerate(self.consequences):
            problems = {rank: report.problems[way] for rank, report in reports.items()}
            if not any(problems.values()):
                with session.current().explaining(*self.errors):
                    problem = self._problem(way, rehearsal=False)
                problems = survey(_TITLE, problem, name=_NAME)
            if failed := [rank for rank, problem in problems.items() if problem]:
                if session.rank() in (0, failed[0]):
                    logger.warning(
                        "%s, because on rank %d %s", consequence, failed[0], problems[failed[0]]
                    )
                return way
        return len(self.consequences)

    def _problem(self, way: int, rehearsal: bool) -> str:
        rank, size = (0, 1) if rehearsal else (session.rank(), session.size())
        patterns = [np.resize(np.arange(61, dtype="float32"), length) for length in _LENGTHS]

        def step(run: Run, tensors: list[Tensor], factor: Tensor) -> Results:
            # There is work on the stream before the start and after the wait, as in training.
            made = [tensor * factor for tensor in tensors]
            results = run(
                [
                    Request(op, made, _TITLE, _NAME, on_gpu=True, rehearsal=rehearsal)
                    for op in (Op.SUM, Op.MAX)
                ]
            )
            return Results([[-tensor for tensor in each] for each in results.tensors], results.done)

        function, right = self.on_gpu(way, step), True
        for number in range(1, _RUNS + 1):
            # Ranks repeat from 16 on, which keeps the sums exact in float32.
            factors = [number * (other % 16 + 1) for other in range(size)]
            outcomes, done = function(patterns, np.array(factors[rank], "float32"))
            right &= bool(done) and all(
                np.array_equal(result, -pattern * factor)
                for results, factor in zip(outcomes, (sum(factors), max(factors)), strict=True)
                for result, pattern in zip(results, patterns, strict=True)
            )
        return "" if right else "a known-answer exchange on the GPU came out wrong."


def _refuse_needless_sharing(reports: dict[int, _Rehearsal]) -> None:
    """Stops the job if two workers use one GPU, while one of them sees another that is idle."""
    users: dict[str, list[int]] = {}
    for rank, (ordinal, visible, _) in reports.items():
        if ordinal is not None and visible:
            users.setdefault(visible[ordinal], []).append(rank)
    for ranks in (ranks for ranks in users.values() if len(ranks) > 1):
        for report in (reports[rank] for rank in ranks):
            if idle := [i for i, uuid in enumerate(report.visible) if uuid not in users]:
                problem = (
                    f"Ranks {ranks[0]} and {ranks[1]} share GPU {report.ordinal}, while GPU "
                    f"{idle[0]} of their machine is idle.\n  Remove the script's own choice of a "
                    "GPU, or choose by kps.local_rank(). To share one on purpose, hide the others "
                    "with CUDA_VISIBLE_DEVICES."
                )
                raise session.current().fail(ConfigError(problem))
