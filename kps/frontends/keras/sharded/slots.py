"""An optimizer whose variables hold only this worker's part of its state.

Keras builds it as ever, with as many variables in the same order. But a *slot* has the size of this
worker's piece of its weight, and is empty if that has none.
"""

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np

from kps.collectives.tensors import label_of
from kps.engine.arrays import Array
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native
from kps.frontends.keras.tables import updates
from kps.owners import asking
from kps.owners.division import Division, Item
from kps.owners.state import Shards, Slot, Source, bytes_of, cut_from, registry
from kps.runtime import session

# Each value of a weight is updated apart from its other values.
_ELEMENTWISE = "Adadelta Adagrad Adam AdamW Adamax Ftrl Lion Nadam RMSprop SGD ScheduleFreeAdamW"
_UNKNOWN = (
    "shard_state cannot divide the state of {}, since {}.\n  Leave shard_state out. Or put the "
    "rule in update_step alone, and make its state with add_optimizer_variables."
)
_ONLY_A_PART = (
    "With shard_state this worker holds only a part of the optimizer's state, which {} cannot "
    "save.\n  Use model.save, model.save_weights, ModelCheckpoint or BackupAndRestore."
)
_Optimizer, _thread = keras.optimizers.Optimizer, threading.local()


class Part(NamedTuple):
    """What the variable of a slot is linked to."""

    shards: "KerasShards"
    slot: Slot


def part_of(variable: Any) -> Part | None:
    return found if isinstance(found := hooks.linked(variable), Part) else None


def whole_shape(variable: Any) -> tuple[int, ...]:
    return part.slot.shape if (part := part_of(variable)) else tuple(variable.shape)


def refuse_part(what: str, *_: Any) -> NoReturn:
    raise ConfigError(_ONLY_A_PART.format(what))


class KerasShards(Shards):
    """
    Args:
        unwrap: Makes the optimizer a plain one again, if it turns out to lie within another.

    Attributes:
        weights: Those that it was built for, one for each item.
        leaves: The optimizers that make updates: itself, or those of a `MultiOptimizer`.
        pieces: For each weight that is cut, a variable for the values that this worker holds.
        blanks: By dtype, a variable with no values.
        followers: For each weight, the slots that begin as copies of it.
        number: Stands for it in a trace.
    """

    def __init__(self, optimizer: Any, unwrap: Callable[[], None]) -> None:
        super().__init__()
        self.optimizer, self._unwrap = optimizer, unwrap
        self._by_slot: dict[Slot, Any] = {}
        self._firsts: dict[int, tuple[tuple[int, ...], Any]] = {}  # Each shape and initializer.
        self.followers: dict[int, list[Any]] = {}
        self.pieces: dict[int, Any] = {}
        self.blanks: dict[str, Any] = {}
        self._pieces_of: Division | None = None
        vars(optimizer)["build"] = functools.partial(self._build, optimizer.build)
        asking.enrol()
        self.divide_if_built()

    @property
    def is_fresh(self) -> bool:
        has_stepped = int(internals.batches_applied(self.optimizer).numpy())
        return bool(self._firsts) and not (has_stepped or self.origin)

    def slots(self) -> list[Slot]:
        return list(self._by_slot)

    def read(self, slot: Slot) -> Array:
        return bytes_of(np.array(keras.ops.convert_to_numpy(self._by_slot[slot])))

    def take(self, slots: Sequence[Slot], source: Source) -> None:
        division, given = self.division, set(slots)
        with native.outside_traces():
            for slot, variable in self._by_slot.items():
                if slot in given:
                    self.put(slot, source(slot, slot.bytes_held(division, division.rank)))
                else:
                    internals.resize(variable, self.first_value(slot, slot.own_shape(division)))
            native.give_back(division)
            if division is self._pieces_of:  # Traces may still be in use.
                return
            self._pieces_of = division
            cut = [i for i in range(len(self.weights)) if division.is_cut(i) and division.count(i)]
            self.pieces = {i: native.piece(self.weights[i], division.count(i)) for i in cut}
            self.blanks = {w.dtype: w for w in self.weights}
            self.blanks = {dtype: native.piece(w, 0) for dtype, w in self.blanks.items()}

    def put(self, slot: Slot, data: Array) -> None:
        value = data.view(slot.dtype).reshape(slot.own_shape(self.division))
        internals.resize(self._by_slot[slot], value)

    def put_whole(self, slot: Slot, whole: Array) -> None:
        """Keeps this worker's part of a slot that has been loaded."""
        if tuple(whole.shape) != slot.shape:
            label = label_of(self._by_slot[slot])
            raise ValueError(f"{label} has the shape {slot.shape}, but got {whole.shape}.")
        whole = whole.astype(slot.dtype, copy=False)
        self.put(slot, cut_from(whole, slot.bytes_held(self.division, self.division.rank)))
        self._note_origin(whole)

    def first_value(self, slot: Slot, shape: tuple[int, ...]) -> Any:
        initializer = self._firsts.get(id(self._by_slot[slot]), ((), "zeros"))[1]
        return keras.initializers.get(initializer)(shape, dtype=slot.dtype)

    def copy(self) -> Callable[[], None]:
        variables = [each for each in self._by_slot.values() if 0 not in tuple(each.shape)]
        values = native.copies(variables)

        def restore() -> None:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

        return restore

    def divide_if_built(self) -> None:
        """Drops all but this worker's part of a state that was built before it was wrapped."""
        if self.is_divided or not (self.optimizer.built and session.has_peers()):
            return
        self._find_slots()
        wholes = {slot: self.read(slot) for slot in self._by_slot}
        if wholes:
            self._note_origin(next(iter(wholes.values())))
        self.take(list(wholes), lambda slot, ranges: cut_from(wholes.pop(slot), ranges))

    def _note_origin(self, whole: Array) -> None:
        steps = int(internals.batches_applied(self.optimizer).numpy())
        self.origin = f"{steps}-{zlib.crc32(bytes_of(whole)[: 1 << 16].data):08x}" if steps else ""
        self.is_lost, self.spares = False, []

    def _build(self, plain: Any, variables: Any) -> None:
        if is_inner := getattr(_thread, "builds", False):
            self._unwrap()
        if is_inner or self.optimizer.built or not session.has_peers():
            return plain(variables)  # type: ignore[no-any-return]
        with native.outside_traces(), self._building_empty():
            plain(list(variables))
        self._find_slots()
        self.take([], lambda *_: np.empty(0))

    @contextlib.contextmanager
    def _building_empty(self) -> Iterator[None]:
        plain_add, plain_assign = _Optimizer.add_variable, _Optimizer.assign

        def add(
            leaf: Any, shape: Any, initializer: Any = "zeros", *args: Any, **kwargs: Any
        ) -> Any:
            made = plain_add(leaf, (0,) if len(shape) else (), initializer, *args, **kwargs)
            self._firsts[id(made)] = tuple(shape), initializer
            if not isinstance(keras.initializers.get(initializer), _constants()):
                _refuse(leaf, "its state does not begin as a constant")
            return made

        def assign(leaf: Any, variable: Any, value: Any) -> None:
            if id(variable) not in self._firsts:
                plain_assign(leaf, variable, value)
            elif not _is_stock(leaf, "build"):
                _refuse(leaf, "it sets its state when it is built")

        with (
            hooks.replaced(_thread, "builds", True),
            hooks.set_for_a_while(_Optimizer, "add_variable", add),
            hooks.set_for_a_while(_Optimizer, "assign", assign),
        ):
            yield

    def _find_slots(self) -> None:
        optimizer = self.optimizer
        self.weights = weights = list(internals.built_for(optimizer))
        updates.refuse(
            weights, "shard_state", "Leave that out. Its rows are on the servers anyway."
        )
        self.leaves = [each for each in getattr(optimizer, "optimizers", [optimizer]) if each.built]
        index, names = internals.variable_index(optimizer), list(map(id, optimizer.variables))
        items = [Item((0,), 0, False)] * len(weights)
        for leaf in self.leaves:
            for weight, own in _slots_by_weight(leaf, self._firsts):
                i, cost = index(weight), 0
                for variable in own:
                    shape = self._firsts.get(id(variable), [tuple(variable.shape)])[0]
                    itemsize = np.dtype(variable.dtype).itemsize
                    slot = Slot(str(names.index(id(variable))), i, shape, variable.dtype, itemsize)
                    self._by_slot[slot], cost = variable, cost + slot.nbytes
                    hooks.link(variable, Part(self, slot))
                    vars(variable)["is_sharded"] = True  # No broadcast may overwrite it.
                    internals.refuse_tf_checkpoints(
                        variable, functools.partial(refuse_part, "that")
                    )
                    if _is(leaf, "ScheduleFreeAdamW") and variable.name.endswith("_momentum"):
                        self.followers.setdefault(i, []).append(variable)
                # A constraint needs the whole weight.
                may_cut = is_elementwise(leaf, weight) and not getattr(weight, "constraint", None)
                items[i] = Item(
                    tuple(weight.shape), cost or native.backend.spec(weight).nbytes, may_cut
                )
        self.divide(items)
        self.number = zlib.crc32(self.key.encode()) >> 2
        registry().in_use.add(self)


def is_elementwise(leaf: Any, weight: Any = None) -> bool:
    if not _is_stock(leaf, "update_step"):
        return False
    return _is(leaf, *_ELEMENTWISE.split()) or bool(
        weight is not None and _is(leaf, "Muon") and internals.muon_uses_adam(leaf)(weight)
    )


def _slots_by_weight(leaf: Any, firsts: dict[int, Any]) -> list[tuple[Any, list[Any]]]:
    """Keras's optimizers keep their state in lists or dicts, with an entry for each weight."""
    for name in internals.UPDATE_METHODS:
        if not _is_stock(leaf, name):
            _refuse(leaf, f"it has its own {name}")
    weights, listed = internals.built_for(leaf), {id(each): each for each in leaf.variables}
    counter, found = internals.batches_applied(leaf), [list[Any]() for _ in weights]
    for held in vars(leaf).values():
        if isinstance(held, dict):
            keys = ((getattr(w, "path", None), internals.variable_key(leaf)(w)) for w in weights)
            held = [held.get(path, held.get(key)) for path, key in keys]
        if (
            isinstance(held, list)
            and len(held) == len(weights)
            and held[:1]
            and held[0] is not counter
        ):
            for own, variable in zip(found, held, strict=True):
                own += [listed.pop(id(variable))] if id(variable) in listed else []
    others = [
        v for v in listed.values() if v is not counter and v is not internals.learning_rate(leaf)
    ]
    for variable in () if _is_stock(leaf, "build") else others:
        _refuse(leaf, f"its variable {variable.name!r} belongs to no one weight")
    # Float8 training keeps its scales in weights, which every worker overwrites.
    pairs = zip(weights, found, strict=True)
    shared = [own for weight, own in pairs if getattr(weight, "overwrite_with_gradient", False)]
    for variable in (variable for own in shared for variable in own if id(variable) in firsts):
        internals.resize(variable, keras.ops.zeros(firsts[id(variable)][0], variable.dtype))
    pairs = zip(weights, found, strict=True)
    return [pair for pair in pairs if not getattr(pair[0], "overwrite_with_gradient", False)]


def _is(leaf: Any, *names: str) -> bool:
    return isinstance(leaf, tuple(getattr(keras.optimizers, name, ()) for name in names))


def _is_stock(leaf: Any, method: str) -> bool:
    owner = next((kind for kind in type(leaf).__mro__ if method in vars(kind)), _Optimizer)
    return owner.__module__.startswith("keras.")


def _constants() -> tuple[type, ...]:
    return keras.initializers.Zeros, keras.initializers.Ones, keras.initializers.Constant


def _refuse(leaf: Any, reason: str) -> NoReturn:
    raise ConfigError(_UNKNOWN.format(type(leaf).__name__, reason))
