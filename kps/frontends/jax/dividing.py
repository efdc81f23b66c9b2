"""Runs a JAX function on only those parts of its arrays that this worker holds.

An Optax transformation is any function of pytrees. So kps traces it once with whole arrays, and
finds each value's *home*: the one parameter that it comes from, if any. Only that parameter's
holders compute it. Where several homes meet, as in a global norm, their small values are first
*published* to all workers.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from kps.collectives.request import Tensor
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.owners.exchanges import Exchanges

_ELEMENTWISE = frozenset(
    """abs add add_any and cbrt ceil clamp conj convert_element_type copy cos div eq exp exp2 expm1
    floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow real
    rem round rsqrt select_n sign sin sqrt square stop_gradient sub tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = {
    "reduce_sum": Op.SUM,
    "reduce_max": Op.MAX,
    "reduce_min": Op.MIN,
    "reduce_or": Op.MAX,
    "reduce_and": Op.MIN,
}
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint")
_MOST_PUBLISHED_VALUES = 1
_MIXES = (
    "shard_state cannot be combined with this Optax transformation, since its {} works on several "
    "whole parameters at once, as optax.flatten and optax.lbfgs do.\n  Leave one of them out."
)


@dataclasses.dataclass(eq=False)
class Value:
    """An input, a constant or a result of a step.

    Attributes:
        home: The place of its parameter, or None if every worker can compute it.
        round: How many publications must come before it.
        reduction: Only where it reduces all values of a parameter: the name of that step.
    """

    aval: Any
    constant: Any = None
    home: int | None = None
    round: int = 0
    reduction: str = ""


@dataclasses.dataclass(eq=False)
class _Step:
    name: str
    run: Callable[..., Sequence[Tensor]]
    inputs: list[Value]
    outputs: list[Value]
    home: int | None = None
    round: int = 0


class Program:
    """A function of flat lists of arrays, as one row of steps.

    Attributes:
        uncuttable: The homes in which some step needs all values of the parameter.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        closed, self.result = jax.make_jaxpr(function, return_shape=True)(*inputs)
        self._steps: list[_Step] = []
        self.inputs = [Value(each.aval) for each in closed.jaxpr.invars]
        self.outputs = self._inline(closed, self.inputs)
        needed, kept = set(self.outputs), []
        for step in reversed(self._steps):
            if step.name == "effect" or needed.intersection(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        self._steps, self.used = kept[::-1], needed

    def find_homes(self, homes: Sequence[int | None], shapes: Sequence[tuple[int, ...]]) -> None:
        """`homes` are those of the inputs, and `shapes` those of the parameters."""
        self.uncuttable: set[int] = set()
        self._published: dict[Value, None] = {}
        for value, home in zip(self.inputs, homes, strict=True):
            value.home = home
            if home is not None and value.aval.shape != shapes[home]:
                self.uncuttable.add(home)
        for step in self._steps:
            homed = [each for each in step.inputs if each.home is not None]
            large = {each.home for each in homed if each.aval.size > _MOST_PUBLISHED_VALUES}
            if len(large) > 1:
                raise ConfigError(_MIXES.format(step.name))
            # A reduction may be only a part of the whole, until it has been published.
            own = large or {each.home for each in homed if not each.reduction}
            step.home = own.pop() if len(own) == 1 and step.name != "effect" else None
            step.round = 0
            for each in step.inputs:
                is_foreign = each.home is not None and (each.home != step.home or each.reduction)
                step.round = max(step.round, each.round + bool(is_foreign))
                if is_foreign:
                    self._published[each] = None
            reduction = self._note_kind(step, shapes[step.home]) if step.home is not None else ""
            for each in step.outputs:
                each.home, each.round, each.reduction = step.home, step.round, reduction

    def run(
        self, exchanges: Exchanges, inputs: Sequence[Tensor], homes: Sequence[int | None]
    ) -> list[Tensor]:
        """Takes this worker's pieces of the inputs that have a home.

        Returns:
            Its pieces of the outputs, if they are wanted with these `homes`, and else the whole.
        """
        division, own = exchanges.division, dict(zip(self.inputs, inputs, strict=True))
        pairs = list(zip(self.outputs, homes, strict=True))
        leaving = (v for v, home in pairs if v.home is not None and (v.home != home or v.reduction))
        published, shared = self._published | dict.fromkeys(leaving), dict[Value, Tensor]()

        def read(value: Value, home: int | None, shape: tuple[int, ...]) -> Tensor:
            if value.home is not None and value.home == home and not value.reduction:
                return own[value]
            found = own.get(value, value.constant) if value.home is None else shared[value]
            if home is None or not division.is_cut(home) or not np.ndim(found):
                return found
            return exchanges.piece_of(home, jnp.broadcast_to(found, shape))

        for number in range(1 + max((v.round for v in [*self._steps, *published]), default=0)):
            for step in (step for step in self._steps if step.round == number):
                if (home := step.home) is not None and not division.count(home):
                    continue
                is_cut = home is not None and division.is_cut(home)
                shape = step.outputs[0].aval.shape if is_cut else ()
                given = [read(each, home, shape) for each in step.inputs]
                if home is not None and is_cut and step.outputs[0].reduction:
                    given = [exchanges.owned_part(home, given[0])]
                    results = [getattr(lax, step.name)(given[0], (0,))]
                elif is_cut and step.name == "reshape":  # A piece is flat anyway.
                    results = given
                else:
                    results = list(step.run(*given))
                own.update(zip(step.outputs, results, strict=True))
            shared |= _publish(exchanges, [v for v in published if v.round == number], own)
        return [
            jnp.zeros(0, value.aval.dtype)
            if home is not None and not division.count(home)
            else read(value, home, value.aval.shape)
            for value, home in pairs
        ]

    def _note_kind(self, step: _Step, shape: tuple[int, ...]) -> str:
        """Returns the step's name if it is a `Value.reduction`."""
        assert step.home is not None
        first, result, size = step.inputs[0].aval, step.outputs[0].aval, math.prod(shape)
        if step.name in _REDUCTIONS and not result.shape and first.size == size:
            return step.name
        if step.name not in (*_ELEMENTWISE, "reshape") or result.size != size:
            self.uncuttable.add(step.home)
        return ""

    def _inline(self, closed: Any, given: Sequence[Value]) -> list[Value]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.invars, given, strict=True))
        known |= {v: Value(v.aval, c) for v, c in zip(jaxpr.constvars, constants, strict=True)}

        def read(atom: Any) -> Value:
            return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            inputs = list(map(read, equation.invars))
            outputs = [Value(each.aval) for each in equation.outvars]
            if name in _CALLS:
                outputs = self._inline(params.get("jaxpr") or params["call_jaxpr"], inputs)
            elif name == "cond" and not equation.effects:
                branches = [self._inline(branch, inputs[1:]) for branch in params["branches"]]
                for output, *choices in zip(outputs, *branches, strict=True):
                    self._steps.append(_Step("select_n", _select, [inputs[0], *choices], [output]))
            else:
                name = "transpose" if name == "reshape" and params["dimensions"] else name
                run = functools.partial(_bind, equation)
                self._steps.append(
                    _Step("effect" if equation.effects else name, run, inputs, outputs)
                )
            known.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))


def _bind(equation: Any, *inputs: Tensor) -> Sequence[Tensor]:
    result = equation.primitive.bind(*inputs, **equation.params)
    return result if equation.primitive.multiple_results else [result]


def _select(index: Tensor, *choices: Tensor) -> Sequence[Tensor]:
    return [lax.select_n(index, *choices)]


def _publish(
    exchanges: Exchanges, values: list[Value], own: dict[Value, Tensor]
) -> dict[Value, Tensor]:
    """One exchange for each way to combine them. Only first owners give anything."""
    kinds, found = collections.defaultdict(list), {}
    for value in values:
        is_float = jnp.issubdtype(value.aval.dtype, jnp.floating)
        dtype = jnp.promote_types(value.aval.dtype, "float32") if is_float else np.dtype("int32")
        kinds[_REDUCTIONS.get(value.reduction, Op.SUM), dtype].append(value)
    for (op, dtype), alike in kinds.items():
        limits = (-math.inf, math.inf) if dtype.kind == "f" else (-(2**31), 2**31 - 1)
        nothing = {Op.SUM: 0, Op.MAX: limits[0], Op.MIN: limits[1]}[op]
        parts = []
        for value in alike:
            assert value.home is not None
            if exchanges.division.is_cut(value.home) and not value.reduction:
                raise ConfigError(_MIXES.format("state"))
            gives = exchanges.division.owned(value.home)
            part = own[value] if gives else jnp.full(value.aval.shape, nothing, dtype)
            parts.append(jnp.asarray(part, dtype).ravel())
        whole = exchanges.reduced(op, jnp.concatenate(parts), "numbers that join the parameters")
        for value in alike:
            part, whole = whole[: value.aval.size], whole[value.aval.size :]
            found[value] = part.reshape(value.aval.shape).astype(value.aval.dtype)
    return found
