"""One worker's part of each batch of a pass, and the meeting with which a step commits."""

import itertools
import random
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from kps.collectives import objects
from kps.dealing import chance, sketches
from kps.dealing.speeds import Speeds
from kps.dealing.walk import Batch
from kps.engine.library import Absence
from kps.errors import ConfigError, MismatchError
from kps.own_loop.progress import StepReport
from kps.own_loop.state import LoopState, drifted
from kps.runtime import session
from kps.runtime.own_step import OwnStep
from kps.training.drift import is_rounding

_TITLE = "the end of a step of kps.Loop"
_OTHER_DATA = (
    "Under kps.Loop every worker must have the same data in the same order, but batch %d of rank "
    "%d differs from that of rank 0.\n  Seed whatever splits or shuffles the data, as with "
    "torch.manual_seed(0) at the top of the script. Sort what comes from a set or a directory "
    "listing, and copy the same files to every machine."
)
_OTHER_TERMS = (
    "The terms of the loss are means over different things, such as tokens and rows, so no one "
    "weight makes the workers' parts add up to the batch.\n  Divide each term's sum by "
    "kps.push_pull(float(count)), and call loop.weigh(1). Or call loop.weigh(count) to weigh all "
    "terms alike."
)
_BY_ALL_ROWS = (
    "The loss is a sum over this worker's rows, divided by %d, which is the size of the whole "
    "batch.\n  Divide by len() of this worker's inputs. If it is a mean all the same, say over how "
    "many with loop.weigh(count)."
)
_NO_COUNT = (
    "The loss is a sum over this worker's rows, or one that is divided by a constant, but kps.Loop "
    "takes the mean of the workers' gradients.\n  Divide the sum by len() of this worker's inputs. "
    "If it is a mean all the same, say over how many with loop.weigh(count)."
)
_MOST_DOUBTS = 4
_NOT_HELD = (
    "The step has not put the new parameters and the optimizer's new state into a dict that "
    "kps.Loop was given, so they would be neither saved nor handed on.\n  Change that dict in "
    "place in each step, as with state.update(new), and do not bind its name to another."
)
_OWN_COUNT = (
    "The optimizer is stepped after only some batches, by a count that is the script's own. Such a "
    "count goes wrong when a step is made again, and after a resume.\n  Use loop.batch or "
    "loop.step in place of enumerate."
)


class Steps:
    """The steps of one pass.

    Args:
        speeds: They last from epoch to epoch.

    Attributes:
        before: For the present step's report.
    """

    def __init__(self, state: LoopState, speeds: Speeds, seed: int) -> None:
        self._job, self._state, self._speeds, self._seed = session.current(), state, speeds, seed
        self._stepped: list[int] | None = None  # In the first step that trained.
        self._clock = self._read_clock()
        self.before: dict[str, float] = {}
        self._held: list[Any] | None = None  # A JAX loop's leaves, until it has first trained.

    def share(self, rows: int) -> tuple[int, int]:
        if self._is_whole(rows):
            return 0, rows
        ends = [0, *itertools.accumulate(self._cut(rows))]
        return ends[self._job.rank], ends[self._job.rank + 1]

    def begin(self, batch: Batch, number: int) -> tuple[OwnStep, Any]:
        """Returns the step and its data. A batch may have no row for the last ranks."""
        start, stop = self.share(batch.rows)
        self._clock = self._read_clock()
        # A worker with no rows takes the others' state, which would hide that its own differed.
        self.before = self._state.sketch() if batch.rows < self._job.size else {}
        may_be_first = self._stepped is None and "jax" in sys.modules
        self._held = list(self._state.of_script().leaves.values()) if may_be_first else None
        part = batch.take(start, stop) if start < stop else None
        # Masks and noise differ between the parts, and choices for the whole batch do not.
        chance.seed_all(own := chance.derived(self._seed, number, start))
        random.seed(chance.derived(self._seed, number))
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.manual_seed(own)
        self._job.has_repeated_rows |= (is_whole := self._is_whole(batch.rows))
        return OwnStep(stop - start, batch.rows, stop - start, is_whole), part

    def require_update(self, own: OwnStep) -> None:
        """JAX changes nothing in place, so a script may go on with other arrays than the loop's."""
        if self._held is None or not own.optax_values:
            return
        leaves, held = self._state.of_script().leaves.values(), set(map(id, self._held))
        size = sum(np.size(leaf) for leaf in leaves if id(leaf) not in held)
        if size < own.optax_values and self._state.may_repeat:
            raise self._job.fail(ConfigError(_NOT_HELD))

    def busy_seconds(self) -> float:
        (began, waited), (now, waited_now) = self._clock, self._read_clock()
        return max(now - began - (waited_now - waited), 1e-6)

    def meet(self, own: StepReport, rows: int) -> dict[int, StepReport]:
        """Returns once all workers have made their parts. One that had none takes the state."""
        if rows >= self._job.size or self._is_whole(rows):
            self._job.attend()
            return objects.survey(_TITLE, own)
        reports = objects.end_round(_TITLE, own, Absence.GO_ON)
        self._state.align(strictly=self._job.rank < rows)
        return reports

    def conclude(self, reports: Mapping[int, StepReport], number: int, rows: int) -> None:
        """Ends the job if the workers have not made one process's step."""
        job, first = self._job, reports[0]
        counted = 1 if self._is_whole(rows) else rows
        present = [report for rank, report in reports.items() if rank < counted]
        for rank, theirs in reports.items():
            if not look_alike(first.looks, theirs.looks):
                raise job.fail(ConfigError(_OTHER_DATA % (number, rank)))
            for name in first.before.keys() | theirs.before.keys():
                both = (np.array(each.before.get(name, np.nan)) for each in (first, theirs))
                if not is_rounding(*both):
                    raise job.fail(drifted(name, rank))
            if rank < rows and theirs.has_left != first.has_left:
                raise job.fail(
                    MismatchError(
                        f"Only one of rank 0 and rank {rank} has left its loop after batch "
                        f"{number}.\n  Decide by loop.step, loop.logs or a value from "
                        "kps.push_pull."
                    )
                )
        for counts in zip(*(report.terms for report in present), strict=False):
            if len(set(map(len, counts))) == 1 and not _are_in_proportion(np.array(counts)):
                raise job.fail(ConfigError(_OTHER_TERMS))
        was_uneven = self._state.progress.doubts > 0
        if first.trains:
            # Later on, that would be a count of tokens that happens to be the same.
            if self._stepped is None and all(report.divides_by_all_rows for report in present):
                raise job.fail(ConfigError(_BY_ALL_ROWS % rows))
            self._doubt(present, rows)
            self._stepped = first.stepped if self._stepped is None else self._stepped
            is_safe = self._state.has_counter or not self._state.may_repeat or job.rank >= rows
            if first.stepped != self._stepped and not is_safe:
                raise job.fail(ConfigError(_OWN_COUNT))
        if len(reports) == job.size and not was_uneven:
            self.share(rows)
            self._speeds.observe(np.array([r.busy_seconds for r in reports.values()]), rows, 1)
        self._state.progress.add(present)

    def _is_whole(self, rows: int) -> bool:
        """An update of sharded state needs every worker, and so none may be left with no row."""
        trains = self._state.progress.trains
        return rows < self._job.size and trains and bool(self._state.shards.find())

    def _cut(self, rows: int) -> list[int]:
        job = self._job
        self._speeds.follow(job.generation.number if job.generation else 0, job.size)
        sizes = list(self._speeds.cut(rows))
        if self._state.progress.doubts > 0 and min(sizes) == max(sizes) > 1:
            sizes[0] += 1
            sizes[-1] -= 1
        return sizes

    def _doubt(self, present: list[StepReport], rows: int) -> None:
        """Equal parts cannot tell a count from a constant, and a count may be equal by chance."""
        progress = self._state.progress
        if progress.doubts < 0 or len(present) < 2 or not (progress.doubts or present[0].divisors):
            return
        by_term = zip(*(report.divisors for report in present), strict=False)
        if not any(min(divisors) == max(divisors) > 0 for divisors in by_term):
            progress.doubts = -1
        elif not progress.doubts or len(set(self._cut(rows)) - {0}) > 1:
            progress.doubts += 1
        if progress.doubts > _MOST_DOUBTS:
            raise self._job.fail(ConfigError(_NO_COUNT))

    def _read_clock(self) -> tuple[float, float]:
        return time.perf_counter(), self._job.counters().wait_ns / 1e9


def looks_of(batch: Batch) -> list[list[float]]:
    return [[batch.rows, 0, 0], *batch.evidence.tolist()]


def look_alike(ours: list[list[float]], theirs: list[list[float]]) -> bool:
    return ours == theirs or (
        len(ours) == len(theirs) and not sketches.differing(np.array(ours), np.array(theirs)).any()
    )


def _are_in_proportion(counts: Any) -> bool:
    """`counts` has a row for each worker, and a column for each term."""
    totals = counts.sum(axis=0)
    shares = counts[:, totals > 0] / totals[totals > 0]
    return bool(np.allclose(shares, shares[:, :1], rtol=1e-5))
