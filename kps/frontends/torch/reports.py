"""What workers tell each other about their gradients, and what all of them conclude from it.

Nothing here touches a tensor or a socket. Every worker calls `decide` on the same reports, and so
they send the same gradients or raise the same error.
"""

import functools
import json
import zlib
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from kps.errors import MismatchError

# A gradient's form is one of these or, if it is sparse, the number of its sparse dimensions.
ABSENT, DENSE = -1, 0
_SYNCHRONIZE = (
    "Call optimizer.synchronize() on every worker once the gradients are complete, and before "
    "anything clips, unscales, checks or adds to them."
)


class Point(IntEnum):
    """Where in its loop a worker is."""

    PASS = 0  # At the end of a backward pass.
    USE = 1  # About to use a gradient that has not been averaged.
    SYNCHRONIZE = 2
    STEP = 3


class Base(IntEnum):
    """What a gradient holds, apart from what this worker has added to it."""

    NOTHING = 0
    MEAN = 1
    LATE_MEAN = 2  # It arrived while the worker waited in `step`, so the script has not seen it.
    CHANGED_MEAN = 3  # The script has clipped or scaled it.


class Own(IntEnum):
    """What has added this worker's own part to a gradient, if that is to be sent now."""

    NOTHING = 0
    BACKWARD = 1
    ASSIGNMENT = 2
    ADDITION = 3  # By hand, and in place.


class Gradient(NamedTuple):
    form: int
    base: int
    own: int
    changes: int  # How often it has been scaled or clipped since it was last sent or cleared.


class Report(NamedTuple):
    """
    Attributes:
        gradients: By the number of their group.
        steps: The groups whose optimizer this worker is about to step.
        attempts: For each of those, how often `zero_grad` was called since the last step. None
            where no backward pass has reached the group since then.
        has_more: Whether a gradient has grown since its bucket was sent.
        wants_check: Whether it is time to compare the workers' weights.
        read: The sharded groups whose gradients the script has read since their last step.
    """

    point: int
    gradients: dict[int, list[Gradient]]
    steps: list[int]
    attempts: list[int | None]
    has_more: bool
    wants_check: bool
    read: Sequence[int] = ()

    def encoded(self) -> bytes:
        point, gradients, *rest = self
        return zlib.compress(json.dumps([point, [*gradients.items()], *rest]).encode())


class Decision(NamedTuple):
    """
    Attributes:
        forms: By group and position, the gradients that are to be sent, and in which form.
        late: The ranks whose values count for nothing, since they have missed a clipping.
        earliest: The least `Point` of all workers.
    """

    forms: dict[int, dict[int, int]]
    late: frozenset[int]
    earliest: int
    has_more: bool
    wants_check: bool
    read: frozenset[int]


class Conflict(MismatchError):
    """The workers' loops differ in a way that no single process could follow.

    Its message has `{}` for the name of the parameter at `position` of `group`.
    """

    def __init__(self, message: str, group: int = 0, position: int = -1) -> None:
        super().__init__(message)
        self.group, self.position = group, position


@functools.lru_cache(64)
def decide(encoded: tuple[tuple[int, bytes], ...], has_zeros: bool) -> Decision:
    """
    Args:
        encoded: Each different report, with the first rank that made it.
        has_zeros: Whether some workers are absent and count as zeros, as after Horovod's `join`.
    """
    reports = {rank: _decoded(data) for rank, data in encoded}
    earliest = min(report.point for report in reports.values())
    has_more = any(report.has_more for report in reports.values())
    steps = _common_steps(reports) if earliest == Point.STEP else []
    forms: dict[int, dict[int, int]] = {}
    late: set[int] = set()
    adds = any(each.own for r in reports.values() for own in r.gradients.values() for each in own)
    for group in sorted({group for report in reports.values() for group in report.gradients}):
        for position, all_of_one in enumerate(_by_position(reports, group, group in steps)):
            try:
                form = _to_send(all_of_one, reports, has_zeros)
                if form is None and group in steps and (missed := _late(all_of_one)):
                    if adds:
                        raise _changed_too_late(min(missed))
                    form, late = max(each.form for each in all_of_one.values()), late | missed
            except Conflict as conflict:
                raise Conflict(str(conflict), group, position) from None
            if form is not None:
                forms.setdefault(group, {})[position] = form
    wants_check = any(report.wants_check for report in reports.values())
    read = frozenset(group for report in reports.values() for group in report.read)
    return Decision(forms, frozenset(late), earliest, has_more, wants_check, read)


def _decoded(data: bytes) -> Report:
    point, groups, *rest = json.loads(zlib.decompress(data))
    return Report(point, {n: [Gradient(*each) for each in own] for n, own in groups}, *rest)


def _common_steps(reports: Mapping[int, Report]) -> list[int]:
    (first, ours), *others = reports.items()
    for rank, theirs in others:
        if theirs.steps != ours.steps:
            raise Conflict(
                f"Rank {first} steps optimizer {_listed(ours.steps)}, but rank {rank} steps "
                f"optimizer {_listed(theirs.steps)}.\n  Wrap and step the same optimizers in the "
                "same order on every worker, also those for which it has no gradients."
            )
    for i in range(len(ours.steps)):
        counts = {r: n for r, each in reports.items() if (n := each.attempts[i]) is not None}
        if len(set(counts.values())) > 1:
            rank = max(counts, key=counts.__getitem__)
            raise Conflict(
                f"Rank {rank} has called zero_grad more often than others since the last step, so "
                "it has skipped a step that they made.\n  Skip a batch on all workers or on none, "
                'as with `if kps.push_pull(int(skips), op="max"): continue`. Or leave out only the '
                "backward pass, and still call step."
            )
    return ours.steps


def _by_position(
    reports: Mapping[int, Report], group: int, is_stepped: bool
) -> list[dict[int, Gradient]]:
    lists = {rank: report.gradients.get(group, []) for rank, report in reports.items()}
    if not is_stepped and not any(each.own for own in lists.values() for each in own):
        return []  # Python may have freed its optimizer on some workers.
    fewest, most = (pick(lists, key=lambda rank: len(lists[rank])) for pick in (min, max))
    if len(lists[fewest]) != len(lists[most]):
        raise Conflict(
            f"The replicas differ: optimizer {group} has {len(lists[most])} parameters on rank "
            f"{most}, but {len(lists[fewest])} on rank {fewest}.\n  Every worker must build the "
            "same model, and wrap the same optimizers in the same order."
        )
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _to_send(
    gradients: Mapping[int, Gradient], reports: Mapping[int, Report], has_zeros: bool
) -> int | None:
    """The form in which one gradient is to be averaged, or None if no worker has added to it.

    The mean of a base plus each worker's own part is right only if the base is the same on all.
    """
    if not any(each.own for each in gradients.values()):
        return None
    bases = {rank: each.base for rank, each in gradients.items()}
    _require_one_base({r: Base.MEAN if b == Base.LATE_MEAN else b for r, b in bases.items()})
    last = max(report.point for report in reports.values())
    # A worker that holds nothing had nothing to scale, unless it has yet to get there.
    holders = {r: g for r, g in gradients.items() if g.own or g.base or reports[r].point < last}
    if len({each.changes for each in holders.values()}) > 1:
        low, high = (pick(holders, key=lambda r: holders[r].changes) for pick in (min, max))
        raise _changed_on_some(high, low)
    if has_zeros and any(bases.values()):
        raise Conflict(
            "The gradient of {} is added to after its mean was taken, while some workers have "
            "joined, so that mean would shrink.\n  Pass backward_passes_per_step, or make all "
            "passes but the last under optimizer.no_sync()."
        )
    how = max(each.own for each in gradients.values())
    for rank, gradient in gradients.items():
        if how >= Own.ASSIGNMENT and gradient.base == Base.LATE_MEAN:
            raise _changed_too_late(rank)
        # A loop over the gradients that are not None has then left this one out.
        if gradient.form == ABSENT and (reports[rank].point == Point.USE or how == Own.ADDITION):
            raise Conflict(
                f"The gradients are being used or added to, but rank {rank} still lacks that of "
                f"{{}}, which other workers have.\n  {_SYNCHRONIZE} If you add up gradients "
                "by hand, do so in tensors of your own, and assign each to grad once."
            )
    forms = {each.form for each in gradients.values()} - {ABSENT}
    return forms.pop() if len(forms) == 1 else DENSE


def _changed_too_late(rank: int) -> Conflict:
    return Conflict(
        f"Rank {rank} was already in step when others changed the gradient of {{}} by hand, since "
        f"it had made fewer backward passes.\n  {_SYNCHRONIZE}"
    )


def _late(gradients: Mapping[int, Gradient]) -> set[int]:
    """Before a step: the ranks that must take this gradient from those that have clipped it."""
    bases = {rank: each.base for rank, each in gradients.items()}
    late = {rank for rank, base in bases.items() if base == Base.LATE_MEAN}
    on_time = {rank: base for rank, base in bases.items() if rank not in late}
    if set(on_time.values()) == {Base.CHANGED_MEAN}:
        return late
    _require_one_base(on_time | dict.fromkeys(late, Base.MEAN))
    return set()


def _require_one_base(bases: Mapping[int, int]) -> None:
    low, high = (pick(bases, key=bases.__getitem__) for pick in (min, max))
    if bases[low] == Base.NOTHING != bases[high]:
        raise Conflict(
            f"Rank {low} has cleared the gradient of {{}}, but rank {high} has not.\n  Call "
            "zero_grad and step equally often on every worker, also where it skips the backward "
            "pass. For a pass on one worker alone, use torch.autograd.grad."
        )
    if bases[low] != bases[high]:
        raise _changed_on_some(high, low)


def _changed_on_some(ahead: int, behind: int) -> Conflict:
    return Conflict(
        f"Rank {ahead} has clipped or scaled the gradient of {{}}, but rank {behind} has not, as "
        f"when they make different passes or only one reads the gradients.\n  {_SYNCHRONIZE}"
    )


def _listed(numbers: Sequence[int]) -> str:
    return " and ".join(map(str, numbers))
