"""One update of a sharded optimizer: Keras's own, on the pieces that this worker holds."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kps.collectives import buckets
from kps.collectives.gradients import Options
from kps.collectives.request import Request, Tensor
from kps.engine.library import OWNERS, Op
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native
from kps.frontends.keras.sharded.slots import KerasShards, is_elementwise
from kps.owners import asking
from kps.owners.exchanges import Exchanges, Tensors
from kps.training.strategies import Update

backend = native.backend
_CHOICE = "which weights have gradients"


class Updater:
    """
    Attributes:
        is_running: Whether Keras is being given pieces.
        stands_in: Whether this worker has no batch, and only updates its part for the others.
        frees: Whether nobody reads the gradients after the update.
    """

    def __init__(self, shards: KerasShards) -> None:
        self.shards = shards
        self._latest: Exchanges | None = None
        self.is_running = self.stands_in = self.frees = False

    @property
    def _exchanges(self) -> Exchanges:
        if not self._latest or self._latest.division is not self.shards.division:
            self._latest = Exchanges(backend, self.shards, self.shards.weights)
        return self._latest

    def apply(self, update: Update, options: Options | None, may_lack_workers: bool) -> None:
        """With no `options`, the gradients are the mean already."""
        shards, variables = self.shards, update.variables
        shards.require_job()
        internals.check_variables(shards.optimizer)(variables)
        places = list(map(internals.variable_index(shards.optimizer), variables))
        pairs = sorted(zip(places, update.gradients, strict=True), key=lambda pair: pair[0])
        if not (given := {i: gradient for i, gradient in pairs if gradient is not None}):
            update.apply(update.gradients)  # Let Keras raise its error.
        if options and self.frees and native.owns_gradients(update.gradients, variables):
            options = dataclasses.replace(options, in_place=True)
        means, done = self._means(given, options, update.count, may_lack_workers)
        changed, due = self._changes(list(given))
        native.give_back(shards.division)
        self._fill_pieces()
        with self._on_pieces():
            backend.run_if(done, lambda: update.apply([means.get(i) for i in places]))
        means.clear()
        if due is None:
            self._spread({i: self._part_of(i) for i in changed})
        else:
            backend.run_if(
                due, lambda: self._spread({i: self._part_of(i) for i in changed}), lambda: None
            )
        native.drop_pieces(list(shards.pieces.values()))

    def stand_in(self, outermost: Any) -> None:
        """Makes the update that the others have called for, with a count of zero."""
        weights = self.shards.weights
        chosen = backend.run([self._choice([])]).tensors[0][0]
        zeros = [
            ops.zeros(weight.shape, weight.dtype) if is_chosen else None
            for weight, is_chosen in zip(weights, ops.convert_to_numpy(chosen), strict=True)
        ]
        with hooks.replaced(self, "stands_in", True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Gradients do not exist")
            native.apply_now(outermost, zeros, weights)

    def are_finite(self, plain: Any, gradients: Any) -> Tensor:
        """Stands in for a loss scaler's check, which sees only this worker's pieces."""
        own = backend.cast(plain(gradients), "int32")
        return self._exchanges.reduced(Op.MIN, own, "the finite check") > 0

    def take_averages(self) -> None:
        """Gives the weights their moving averages, as Keras does at the end of `fit`."""
        index, found = internals.variable_index(self.shards.optimizer), Tensors()
        for leaf in (leaf for leaf in self.shards.leaves if leaf.use_ema):
            pairs = zip(internals.built_for(leaf), internals.averages(leaf), strict=True)
            found |= {index(w): native.value_of(each) for w, each in pairs if each is not None}
        self._spread(dict(sorted(found.items())))

    def _means(
        self, given: Tensors, options: Options | None, count: Tensor, calls: bool
    ) -> tuple[Tensors, Tensor]:
        exchanges, weights = self._exchanges, self.shards.weights
        if not options:
            dense = {
                i: backend.cast(g, weights[i].dtype, like=weights[i]) for i, g in given.items()
            }
            is_divided = exchanges.division.spans
            return {
                i: exchanges.piece_of(i, g) if is_divided[i] else g for i, g in dense.items()
            }, True
        if self.stands_in:
            return exchanges.to_owners(given, options, 0.0)
        call = backend.cast(np.array(asking.Call(self.shards.number + 1), "int32"), "int32")
        calling = [Request(Op.MAX, [call], asking.TITLE, OWNERS), self._choice(list(given))]
        return exchanges.to_owners(given, options, count, calling if calls else ())

    def _choice(self, places: list[int]) -> Request:
        chosen = np.isin(np.arange(len(self.shards.weights)), places).astype("int32")
        return Request(Op.MAX, [backend.cast(chosen, "int32")], _CHOICE, OWNERS)

    def _changes(self, given: list[int]) -> tuple[list[int], Tensor]:
        """Returns the weights that the update may change, and whether it will if not always."""
        leaf, *others = leaves = self.shards.leaves
        if any(each.use_ema and each.ema_overwrite_frequency for each in leaves):
            return list(range(len(self.shards.weights))), None
        if others or not (period := leaf.gradient_accumulation_steps):
            return given, None
        return given, (ops.convert_to_tensor(internals.batches_applied(leaf)) + 1) % period == 0

    def _fill_pieces(self) -> None:
        shards, exchanges = self.shards, self._exchanges
        for i, piece in shards.pieces.items():
            native.fill_piece(piece, exchanges.piece_of(i, native.value_of(shards.weights[i])))
        for dtype, blank in shards.blanks.items():
            native.fill_piece(blank, ops.zeros((0,), dtype))
        # Only now have all workers the same weights.
        for i, slots in shards.followers.items():
            is_first = backend.convert(internals.batches_applied(shards.optimizer)) == 0
            for slot in slots if shards.division.count(i) else ():
                slot.assign(ops.where(is_first, self._part_of(i), native.value_of(slot)))

    def _part_of(self, i: int) -> Tensor:
        weight = self.shards.weights[i]
        if not self.shards.division.count(i):
            return ops.zeros((0,), weight.dtype)
        return native.value_of(self.shards.pieces.get(i, weight))

    def _spread(self, pieces: Tensors) -> None:
        weights = self.shards.weights
        memory = {i: native.memory_of(weights[i]) for i in pieces}
        in_place = all(each is not None for each in memory.values())

        def assign(wholes: Tensors) -> None:
            for i, whole in wholes.items():
                weights[i].assign(whole)

        for wholes, done in self._exchanges.from_owners(pieces, memory if in_place else None):
            if not in_place:
                backend.run_if(done, functools.partial(assign, wholes))

    @contextlib.contextmanager
    def _on_pieces(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.replaced(self, "is_running", True))
            # On JAX, only an optimizer's own variables pass through Keras's conditionals.
            extra = [*self.shards.pieces.values(), *self.shards.blanks.values()]
            for leaf in self.shards.leaves:
                listed = [*internals.listed(leaf), *extra]
                stack.enter_context(hooks.replaced(leaf, internals.listed.name, listed))
                handler = functools.partial(self._update_leaf, leaf)
                stack.enter_context(internals.apply_gradients.around(leaf, handler))
            yield

    def _update_leaf(self, leaf: Any, plain: Any, gradients: Any, variables: Any) -> None:
        """Runs where Keras clips, decays, updates and averages, on what this worker holds."""
        shards, key = self.shards, internals.variable_key(leaf)
        index, built = internals.variable_index(shards.optimizer), internals.built_for(leaf)
        places = list(map(index, variables))
        own = {i: g for i, g in zip(places, gradients, strict=True) if shards.division.count(i)}
        targets = {i: shards.pieces.get(i, shards.weights[i]) for i in own}
        if not own and is_elementwise(leaf):  # Nadam counts on in every update.
            own = {places[0]: gradients[0]}
            targets = {places[0]: shards.blanks[variables[0].dtype]}
        stands_for = {key(v): key(shards.weights[i]) for i, v in (shards.pieces | targets).items()}
        held = [n for n, weight in enumerate(built) if shards.division.count(index(weight))]
        kept = {internals.built_for: [shards.pieces.get(index(built[n]), built[n]) for n in held]}
        if leaf.use_ema:
            kept[internals.averages] = [internals.averages(leaf)[n] for n in held]
        handlers: dict[internals.Private, Any] = {
            internals.variable_key: lambda _, v: stands_for.get(found := key(v), found),
            internals.clip: functools.partial(self._clipped, leaf, places, list(own)),
            internals.decay: functools.partial(_decay, leaf),
        }
        if internals.BACKEND == "torch" and not isinstance(leaf, keras.optimizers.Nadam):
            handlers[internals.update_all] = self._update_in_turn
        with contextlib.ExitStack() as stack:
            for private, value in kept.items():
                stack.enter_context(hooks.replaced(leaf, private.name, value))
            for private, handler in handlers.items():
                stack.enter_context(private.around(leaf, handler))
            plain(list(own.values()), list(targets.values()))

    def _update_in_turn(self, plain: Any, gradients: Any, variables: Any, rate: Any) -> None:
        """On torch, Keras makes several temporary copies of all that it is given at once."""
        for _, places in buckets.buckets(backend, variables, lambda _: None, 8):
            plain([gradients[i] for i in places], [variables[i] for i in places], rate)
            native.give_back(self.shards.division)

    def _clipped(
        self, leaf: Any, places: list[int], own: list[int], plain: Any, gradients: list[Tensor]
    ) -> list[Tensor]:
        """A norm of values that several workers hold is one small sum."""
        division, by_place = self.shards.division, dict(zip(own, gradients, strict=True))
        if (most := leaf.global_clipnorm or 0) > 0:
            norm = ops.sqrt(ops.sum(self._squares(places, by_place)))
            factor = most * ops.minimum(1 / norm, 1 / most) + (norm - norm)  # NaN if not finite.
            return [backend.times(gradient, factor) for gradient in gradients]
        if (most := leaf.clipnorm or 0) <= 0 or not (cut := list(filter(division.is_cut, places))):
            return plain(gradients)  # type: ignore[no-any-return]
        factors = most / ops.maximum(ops.sqrt(self._squares(cut, by_place)), most)
        return [
            backend.times(gradient, factors[cut.index(i)]) if i in cut else plain([gradient])[0]
            for i, gradient in by_place.items()
        ]

    def _squares(self, places: list[int], pieces: Tensors) -> Tensor:
        exchanges, weights = self._exchanges, self.shards.weights
        dtype = "float64" if any(weights[i].dtype == "float64" for i in places) else "float32"
        sums = [
            ops.sum(ops.square(backend.cast(exchanges.owned_part(i, pieces[i]), dtype)))
            if exchanges.division.owned(i)
            else ops.zeros((), dtype)
            for i in places
        ]
        return exchanges.reduced(Op.SUM, ops.stack(sums), "the norms of the gradients")


def _decay(leaf: Any, plain: Any, variables: list[Any]) -> None:
    """On torch, Keras cannot decay an empty list."""
    if any(map(internals.decays(leaf), variables)):
        plain(variables)
