"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): a matrix of gradients travels as two thin ones.

Each step is one power iteration on the joined gradient, from where the last one ended. What the
factors leave out is added to the next gradient. Both products are linear in a worker's gradient, so
the factors are summed like any other tensor, and no worker ever holds the joined gradient.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kps.collectives.backend import Algebra, Backend, Cell
from kps.collectives.gradients import Options, Packing, Phases, rows_of, scaled
from kps.collectives.identity import ByIdentity
from kps.collectives.request import IN_FULL, Request, Tensor
from kps.collectives.tensors import label_of
from kps.engine.arrays import Array
from kps.engine.codecs import UNCOMPRESSED, Codec, stream_named
from kps.engine.library import Op


class _Memory(NamedTuple):
    """Of one variable. Nothing needs to be alike on all workers, since an exchange makes it so.

    Attributes:
        residual: This worker's part of what has not been sent. The parts add up to the whole.
        right: The last right factor.
        total: The workers' counts in the last step.
    """

    shape: tuple[int, int]
    drawn: Array
    residual: Cell
    right: Cell
    total: Cell


# Tapes live for one step, so it is kept by variable, and then by the exchanges' name and rank.
_memories: ByIdentity[dict[tuple[str, int], _Memory]] = ByIdentity()


def phases(
    backend: Backend,
    gradients: Sequence[Tensor],
    variables: Sequence[Any],
    options: Options,
    count: Tensor,
) -> Phases:
    pairs = enumerate(zip(gradients, variables, strict=True))
    kept = {i: found for i, pair in pairs if (found := _memory_for(backend, *pair, options))}
    rest = [i for i in range(len(variables)) if i not in kept]
    plain = dataclasses.replace(options, codec=UNCOMPRESSED, in_place=False)
    others = [gradients[i] for i in rest], [variables[i] for i in rest]
    packing, xp = Packing(backend, *others, plain, count), backend.algebra
    if not kept:
        results = yield packing.requests
        return packing.unpack(results), results.done

    def summed(title: str, tensors: list[Tensor], codec: Codec | None = None) -> Request:
        labels = [*(f"PowerSGD's factor for {label_of(variables[i])}" for i in kept), "the count"]
        request = Request(
            Op.SUM, tensors, title, options.name, labels=labels[: len(tensors)], group=options.group
        )
        shapes = (memory.shape for memory in kept.values())
        stream = stream_named(title, options.name + options.group.key, *shapes)
        return dataclasses.replace(request, stream=stream, codec=codec) if codec else request

    sums = options.op == Op.SUM or count is IN_FULL
    weight = xp.reshape(backend.cast(1.0 if sums or count is None else count, "float32"), ())
    own = {
        i: xp.reshape(backend.cast(gradients[i], "float32", like=variables[i]), memory.shape)
        for i, memory in kept.items()
    }
    residuals = {i: memory.residual.read() for i, memory in kept.items()}
    totals = {i: memory.total.read() for i, memory in kept.items()}
    # This factor only chooses directions, so the last total can stand in for the one to come.
    guesses = {i: weight * own[i] + totals[i] * residuals[i] for i in kept}
    lefts = [
        xp.transposed(guesses[i] @ xp.transposed(memory.right.read())) for i, memory in kept.items()
    ]
    # Neighbours in an exchange are rounded to one grid, so all factors must be of about one size.
    rounding = options.codec.factors
    peaks = [xp.amax(abs(guesses[i]), (0, 1)) if rounding else 0 * totals[i] for i in kept]
    beside = weight + 0 * totals[min(kept)]  # On the factors' device.
    first = yield [
        *packing.requests,
        summed("PowerSGD's left factors", lefts, rounding),
        summed("the sizes of PowerSGD's factors", [*peaks, beside]),
    ]
    *plain_results, lefts, (*peaks, total) = first.tensors
    share, total = (weight, total / total) if sums else (weight / total, total)
    bases = {i: xp.orthonormal(xp.transposed(left)) for i, left in zip(kept, lefts, strict=True)}
    parts = {i: share * own[i] + residuals[i] for i in kept}
    rights = {i: xp.transposed(bases[i]) @ parts[i] for i in kept}
    units = {
        i: peak / total + 1e-20 if rounding else 1 for i, peak in zip(kept, peaks, strict=True)
    }
    second = yield [
        summed("PowerSGD's right factors", [rights[i] / units[i] for i in kept], rounding)
    ]

    joined = {i: right * units[i] for i, right in zip(kept, second.tensors[0], strict=True)}
    done = first.done & second.done
    # A step that is cancelled, or is skipped for an overflow, must leave no trace.
    arrived = [*(each for some in first.tensors for each in some), *joined.values()]
    counts = done & (sum(xp.sum(backend.cast(each, "float32") * 0) for each in arrived) == 0)
    for i, memory in kept.items():
        memory.residual.write(xp.where(counts, parts[i] - bases[i] @ rights[i], residuals[i]))
        memory.right.write(xp.where(counts, _start(xp, joined[i], memory), memory.right.read()))
        memory.total.write(xp.where(counts, total, totals[i]))
    products = [xp.reshape(bases[i] @ joined[i], tuple(variables[i].shape)) for i in kept]
    means = dict(zip(kept, scaled(backend, products, options.scale), strict=True))
    means |= zip(rest, packing.unpack(first._replace(tensors=plain_results)), strict=True)
    return [means[i] for i in range(len(variables))], done


def _start(xp: Algebra, right: Tensor, memory: _Memory) -> Tensor:
    """For the next step. Its rows are of one length, such that the left factor's is about 1.

    A row of zeros, as after a gradient of zeros, might stay so for ever.
    """
    lengths = xp.reshape(xp.sum(right * right, 1), (-1, 1)) ** 0.5
    rows = xp.where(lengths < 1e-15, xp.constant(memory.drawn, right), right / (lengths + 1e-37))
    longest = xp.amax(lengths, (0, 1))
    return xp.where(longest < 1e-12, rows, rows / (longest + 1e-37))


def _memory_for(
    backend: Backend, gradient: Tensor, variable: Any, options: Options
) -> _Memory | None:
    """None if that gradient is to travel as it is."""
    spec, rank = backend.spec(variable), int(options.codec.parameter)
    is_weight = hasattr(variable, "assign") and not getattr(variable, "overwrite_with_gradient", 0)
    if gradient is None or not is_weight or spec.dtype != "float32" or not spec.size:
        return None
    assert spec.shape is not None
    # Frameworks order a kernel's dimensions differently, so the squarest matrix is taken.
    cuts = range(len(spec.shape) + 1)
    rows, columns = min(
        ((math.prod(spec.shape[:k]), math.prod(spec.shape[k:])) for k in cuts), key=sum
    )
    if 2 * rank * (rows + columns) > spec.size or rows_of(backend, gradient, variable, options):
        return None
    known, key = _memories.setdefault(variable, {}), (options.name, rank)
    if key not in known:
        drawn = np.random.default_rng(0).standard_normal((rank, columns), "float32")
        firsts = np.zeros((rows, columns), "float32"), drawn, np.zeros((), "float32")
        cells = [backend.algebra.cell(first, gradient) for first in firsts]
        known[key] = _Memory((rows, columns), drawn, *cells)
    return known[key]
