"""`shard_state=True` for Optax: its state keeps its structure, and large leaves become `Part`s."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from kps.collectives.gradients import Options
from kps.collectives.request import Tensor
from kps.engine.arrays import Array
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.jax.dividing import Program
from kps.ops.jax import backend
from kps.owners import asking
from kps.owners.division import Division, Item
from kps.owners.exchanges import Exchanges
from kps.owners.state import Shards, Slot, Source, bytes_of, cut_from, registry

_ONLY_A_PART = (
    "With shard_state, each worker has its own part of the optimizer's state, and {}.\n  Save "
    "optimizer.whole_state(state), and give what you load to optimizer.sharded_state."
)
_NEEDS_MORE = (
    "shard_state cannot be combined with this Optax transformation, whose update needs more than "
    "the gradients, the parameters and the loss, as a line search does: {}\n  Leave the option out."
)
_NOT_AT_HAND = (
    "With shard_state, each worker has its own part of the optimizer's state, but only some have "
    "asked for the whole.\n  Call optimizer.whole_state on every worker."
)


@jax.tree_util.register_pytree_node_class
class Part:
    """This worker's values of one leaf of the state.

    Attributes:
        mark: An empty array whose shape tells its worker, wherever the leaves have been since.
    """

    is_sharded = True

    def __init__(self, shards: "OptaxShards", slot: Slot, value: Tensor) -> None:
        self.shards, self.slot, self.division, self.value = shards, slot, shards.division, value
        self.mark = np.zeros(_mark_of(shards.division), "float32")

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.value, self.mark), (self.shards, self.slot, self.division)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Part":
        made = cls.__new__(cls)
        (made.shards, made.slot, made.division), (made.value, made.mark) = static, leaves
        return made

    def refilled(self, whole: Array) -> "Part":
        """Returns this worker's part of a leaf that has been loaded."""
        slot, division = self.slot, self.shards.division
        if tuple(whole.shape) != slot.shape:
            raise ValueError(
                f"its optimizer has state of the shape {whole.shape}, not {slot.shape}"
            )
        whole = np.asarray(whole, slot.dtype)
        return self.shards.part(slot, cut_from(whole, slot.bytes_held(division, division.rank)))

    def __reduce__(self) -> NoReturn:
        raise ConfigError(_ONLY_A_PART.format("a part cannot be pickled"))


def is_part(leaf: Any) -> bool:
    return isinstance(leaf, Part)


def parts_in(tree: Any) -> list[Part]:
    return list(filter(is_part, jax.tree.leaves(tree, is_part)))


class OptaxShards(Shards):
    """The division of one state. Its arrays are in the script's hands.

    Attributes:
        holders: Dicts that have the state now, if kps knows of any.
        leaves: Those of the parameters, as the exchanges need them.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        super().__init__()
        self.leaves, self.holders = leaves, list[MutableMapping[Any, Any]]()

    def slots(self) -> list[Slot]:
        return list(self._parts())

    def read(self, slot: Slot) -> Array:
        return bytes_of(np.asarray(self._parts()[slot].value))

    def take(self, slots: Sequence[Slot], source: Source) -> None:
        division, given = self.division, set(slots)

        def taken(slot: Slot) -> Part:
            if slot in given:
                return self.part(slot, source(slot, slot.bytes_held(division, division.rank)))
            return Part(self, slot, jnp.zeros(slot.own_shape(division), slot.dtype))

        self._replace({slot: taken(slot) for slot in self.slots()})

    def copy(self) -> Callable[[], None]:
        copies = jax.tree.map(jnp.copy, list(self._parts().values()))
        return lambda: self._replace({part.slot: part for part in jax.tree.map(jnp.copy, copies)})

    def part(self, slot: Slot, data: Array) -> Part:
        return Part(
            self, slot, jnp.array(data.view(slot.dtype).reshape(slot.own_shape(self.division)))
        )

    def _parts(self) -> dict[Slot, Part]:
        if not self.holders:
            raise self.require_job().fail(ConfigError(_NOT_AT_HAND))
        found = parts_in([list(holder.values()) for holder in self.holders])
        return {part.slot: part for part in found if part.shards is self}

    def _replace(self, parts: dict[Slot, Part]) -> None:
        def replaced(leaf: Any) -> Any:
            return parts[leaf.slot] if is_part(leaf) and leaf.shards is self else leaf

        for holder in self.holders:
            for key in [key for key, value in holder.items() if parts_in(value)]:
                holder[key] = jax.tree.map(replaced, holder[key], is_leaf=is_part)


class Transformation:
    """
    Args:
        describe: Gives a leaf's name, shape and dtype, as an exchange expects of a variable.
    """

    def __init__(
        self, inner: Any, options: Options, describe: Callable[[str, Tensor], Any]
    ) -> None:
        self._inner, self._options, self._describe = inner, options, describe
        self._jitted, self._stateless = jax.jit(self._update), set[object]()
        asking.enrol()

    def init(self, params: Any) -> Any:
        shards, slots, follows_params = self._divided(params)
        exchanges = Exchanges(backend, shards, shards.leaves)
        if follows_params and not backend.is_tracing():  # Then they must be the same everywhere.
            shards.origin = _digest(params)

        def own(params: Any) -> Any:
            leaves, structure = jax.tree.flatten(self._inner.init(params))
            for n, slot in slots.items():
                is_shaped = slot.shape == shards.division.items[slot.tensor].shape
                if is_shaped or not shards.division.count(slot.tensor):
                    leaves[n] = exchanges.piece_of(slot.tensor, leaves[n])
                leaves[n] = Part(shards, slot, leaves[n])
            return structure.unflatten(leaves)

        return jax.jit(own)(params)  # XLA makes only the values that are kept.

    def sharded_state(self, whole: Any, params: Any) -> Any:
        def taken(own: Any, loaded: Any) -> Any:
            return own.refilled(loaded) if is_part(own) else loaded

        state = jax.tree.map(taken, self.init(params), whole, is_leaf=is_part)
        for part in parts_in(state)[:1]:
            part.shards.origin = _digest(whole)
        return state

    def update(self, updates: Any, state: Any, params: Any, count: Tensor, extra: Any) -> Any:
        for part in parts_in(state):
            part.shards.require_job()
            registry().in_use.add(part.shards)
            if part.division is not part.shards.division or part.mark.shape != _mark_of(
                part.division
            ):
                raise ConfigError(_ONLY_A_PART.format("this one has been given another's"))
        return self._jitted(updates, state, params, count, extra)

    def refuse_whole(self, params: Any) -> None:
        """Called for a state with no part, which is right only if it has nothing to divide."""
        key = jax.tree.structure(params), *(each.shape for each in jax.tree.leaves(params))
        if key not in self._stateless and self._analysed(params)[1]:
            raise ConfigError(_ONLY_A_PART.format("update has been given a whole one"))
        self._stateless.add(key)

    def _update(self, updates: Any, state: Any, params: Any, count: Tensor, extra: Any) -> Any:
        shards = parts_in(state)[0].shards
        exchanges = Exchanges(backend, shards, shards.leaves)
        gradients, weights = jax.tree.leaves(updates), jax.tree.leaves(params)
        own, layout = jax.tree.flatten(state, is_part)
        if [each.shape for each in gradients] != [each.shape for each in shards.leaves]:
            raise ValueError("The gradients do not have the shapes of the parameters.")
        places = [i if spans else None for i, spans in enumerate(shards.division.spans)]
        homes = [each.slot.tensor if is_part(each) else None for each in own]
        forms = [jax.ShapeDtypeStruct(x.slot.shape, x.slot.dtype) if is_part(x) else x for x in own]
        program = self._program(updates, layout.unflatten(forms), params, extra)
        shapes = [item.shape for item in shards.division.items]
        program.find_homes([*places, *homes, *places[: len(weights)]], shapes)
        if any(map(shards.division.is_cut, program.uncuttable)):
            raise ConfigError("With shard_state, update must get the same arguments in every step.")
        used = (i for i in places if i is not None and program.inputs[i] in program.used)
        means = exchanges.to_owners({i: gradients[i] for i in used}, self._options, count)[0]
        inputs = [means.get(i, gradient) for i, gradient in enumerate(gradients)]
        inputs += [each.value if is_part(each) else each for each in own]
        inputs += [
            w if i is None else exchanges.piece_of(i, w)
            for i, w in zip(places, weights, strict=False)
        ]
        changes = program.outputs[: len(gradients)]
        theirs = [
            i if each.home == i and not each.reduction else None for i, each in enumerate(changes)
        ]
        results = program.run(exchanges, inputs, [*theirs, *homes])
        arrivals = exchanges.from_owners({i: results[i] for i in theirs if i is not None})
        wholes = {i: whole for some, _ in arrivals for i, whole in some.items()}
        pairs = zip(own, results[len(gradients) :], strict=True)
        kept = [_like(old, new) if is_part(old) else new for old, new in pairs]
        found = [wholes.get(i, each) for i, each in enumerate(results[: len(gradients)])]
        return jax.tree.structure(program.result).unflatten([*found, *kept])

    def _program(self, updates: Any, state: Any, params: Any, extra: dict[str, Any]) -> Program:
        return Program(functools.partial(self._inner.update, **extra), [updates, state, params])

    def _analysed(self, params: Any) -> tuple[list[Item], dict[int, Slot], bool]:
        """Also tells whether the first state has values of the parameters."""
        weights, first = jax.tree.leaves(params), Program(self._inner.init, [params])
        is_shared = [jnp.issubdtype(each.dtype, jnp.floating) and each.size for each in weights]
        places = [i if shared else None for i, shared in enumerate(is_shared)]
        shapes, leaves = [each.shape for each in weights], jax.tree.leaves(first.result)
        first.find_homes(places, shapes)
        try:
            program = self._program(params, first.result, params, {})
        except TypeError:  # It follows the loss.
            try:
                program = self._program(params, first.result, params, {"value": jnp.float32(0)})
            except TypeError as error:
                raise ConfigError(_NEEDS_MORE.format(error)) from error
        homes = [each.home if each.aval.size > 1 else None for each in first.outputs]
        follows_params, before = any(home is not None for home in homes), None
        while homes != before:
            program.find_homes([*places, *homes, *places], shapes)
            before, news = homes, program.outputs[len(weights) :]
            pairs = zip(before, news, strict=True)
            homes = [v.home if old is None and v.aval.size > 1 else old for old, v in pairs]
        slots = {
            n: Slot(str(n), home, leaf.shape, leaf.dtype.name, leaf.dtype.itemsize)
            for n, (home, leaf) in enumerate(zip(homes, leaves, strict=True))
            if home is not None
        }
        costs = [0] * len(weights)
        for slot in slots.values():
            costs[slot.tensor] += slot.nbytes
        # Frozen parameters have no state, and must not count in the others' division.
        items = [
            Item(shapes[i], cost or weights[i].size, i not in program.uncuttable, bool(cost))
            if is_shared[i]
            else Item((0,), 0, False)
            for i, cost in enumerate(costs)
        ]
        return items, slots, follows_params

    def _divided(self, params: Any) -> tuple[OptaxShards, dict[int, Slot], bool]:
        items, slots, follows_params = self._analysed(params)
        named = jax.tree.leaves_with_path(params)
        shards = OptaxShards([self._describe(jax.tree_util.keystr(path), x) for path, x in named])
        shards.divide(items)
        return shards, slots, follows_params


def whole_state(state: Any) -> Any:
    """Returns a plain state with NumPy's arrays."""
    wholes = {}
    for shards in dict.fromkeys(part.shards for part in parts_in(state)):
        with _held(shards, state):
            for slot, data in asking.whole(shards, shards.slots()):
                wholes[shards, slot] = data.view(slot.dtype).reshape(slot.shape)
    return jax.tree.map(
        lambda x: wholes[x.shards, x.slot] if is_part(x) else x, state, is_leaf=is_part
    )


@contextlib.contextmanager
def _held(shards: OptaxShards, state: Any) -> Iterator[None]:
    with hooks.replaced(shards, "holders", shards.holders or [{"": state}]):
        yield


def _like(part: Part, value: Tensor) -> Part:
    slot = part.slot._replace(dtype=value.dtype.name, itemsize=value.dtype.itemsize)
    return Part(part.shards, slot, value)


def _mark_of(division: Division) -> tuple[int, int]:
    return 0 if division.rank is None else division.rank + 1, 0


def _digest(tree: Any) -> str:
    samples = (np.asarray(leaf).ravel()[:256].tobytes() for leaf in jax.tree.leaves(tree))
    return f"{zlib.crc32(b''.join(samples)):08x}"
