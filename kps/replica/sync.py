"""Compares, sends and averages lists of variables, and makes the workers' seeds differ."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kps.collectives import arrays, objects, tensors
from kps.collectives.backend import backend_for
from kps.engine.library import Op
from kps.errors import MismatchError
from kps.replica.interface import Replica, Variable
from kps.runtime import encoding, session

Snapshot = list[tuple[Variable, object]]


@encoding.message
class _Description(NamedTuple):
    form: str
    fingerprint: bytes
    label: str


def without(variables: Sequence[Variable], others: Sequence[Variable]) -> list[Variable]:
    left_out = set(map(id, others))
    return [variable for variable in variables if id(variable) not in left_out]


def snapshot(variables: Sequence[Variable]) -> Snapshot:
    return list(zip(variables, map(backend_for(variables).convert, variables), strict=True))


def restore(values: Snapshot) -> None:
    for variable, value in values:
        variable.assign(value)


def checksum(variables: Sequence[Variable]) -> bytes:
    return hashlib.sha256(repr([each[:2] for each in _described(variables)]).encode()).digest()


def spread(
    variables: Sequence[Variable], source: int, assign: bool = True
) -> dict[int, list[Variable]]:
    """Sends the source's value of each variable that differs somewhere.

    Returns:
        For each worker that differed, the variables in which it did.
    """
    reports = objects.survey("the comparison of variables", _described(variables))
    for rank, report in reports.items():
        _check_same_model(rank, report, source, reports[source])
    differing = {}
    for rank, report in reports.items():
        rows = zip(variables, report, reports[source], strict=True)
        if changed := [v for v, theirs, wanted in rows if theirs.fingerprint != wanted.fingerprint]:
            differing[rank] = changed
    stale = {id(variable) for changed in differing.values() for variable in changed}
    sent = [variable for variable in variables if id(variable) in stale]
    if assign and not session.current().replay:
        tensors.broadcast_variables(sent, source)
        return differing
    # In one exchange, so that the loss of the source cannot leave two states mixed.
    values = tensors.broadcast(sent, source)
    restore(list(zip(sent, values, strict=True)) if assign else [])
    return differing


def average(variables: Sequence[Variable], factor: float = 1) -> None:
    backend = backend_for(variables)
    # Zeros, since what is not to count may not be finite.
    given = (v if factor else np.zeros(v.shape) for v in variables)
    own = map(backend.cast, given, (backend.spec(variable).dtype for variable in variables))
    means = tensors.push_pull([backend.times(value, factor) for value in own])
    restore(list(zip(variables, means, strict=True)))


def weighted_mean(variables: Sequence[Variable], weight: float) -> None:
    """Sets small variables to their weighted mean over the workers.

    In float64, so that values which are equal everywhere keep their bits.
    """
    if not variables:
        return
    factor = np.array(float(weight))
    parts = [np.asarray(np.asarray(v.numpy(), "float64") * factor) for v in variables]
    *sums, whole = arrays.exchange(Op.SUM, [*parts, factor], title="merging state").values()
    if whole:
        for variable, total in zip(variables, sums, strict=True):
            variable.assign((total / whole).astype(variable.dtype))


def seed_values(replica: Replica) -> list[int]:
    return [int(seed.numpy()[0]) for seed in replica.seeds()]


def part_seeds(replica: Replica, values_by_rank: Mapping[int, list[int]]) -> None:
    """Changes each seed that a lower rank has too, so that dropout masks differ."""
    rank = session.rank()
    lower = {value for other, values in values_by_rank.items() if other < rank for value in values}
    for seed in replica.seeds():
        own = seed.numpy()
        if int(own[0]) in lower:
            own[0] = np.random.SeedSequence([int(own[0]) % 2**32, rank]).generate_state(1)[0] >> 1
            seed.assign(own)


def _described(variables: Sequence[Variable]) -> list[_Description]:
    backend = backend_for(variables)
    return [
        _Description(f"{spec.dtype} {spec.shape}", backend.fingerprint(v), tensors.label_of(v))
        for v, spec in zip(variables, map(backend.spec, variables), strict=True)
    ]


def _check_same_model(
    rank: int, report: list[_Description], source: int, wanted: list[_Description]
) -> None:
    details = [
        f"{ours.label} is {ours.form} on rank {source}, but {theirs.form} on rank {rank}"
        for theirs, ours in zip(report, wanted, strict=False)
        if theirs.form != ours.form
    ]
    if len(report) != len(wanted):
        extra = max(report, wanted, key=len)[min(len(report), len(wanted))].label
        counts = f"{len(wanted)} variables on rank {source}, but {len(report)} on rank {rank}"
        details.append(f"there are {counts}, from {extra} on")
    if details:
        advice = "Every worker must build the same model and optimizer."
        raise session.current().fail(
            MismatchError(f"The replicas differ: {details[0]}.\n  {advice}")
        )
