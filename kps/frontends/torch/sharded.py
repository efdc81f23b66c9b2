"""`shard_state=True` for `torch.optim`.

The optimizer keeps its parameters, and `optimizer.state` has only this worker's pieces. Torch's own
step runs on stand-ins for those. Gradients stay each worker's own unless the script reads one.
"""

import collections
import contextlib
import copy
import mmap
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from kps.collectives.gradients import Options
from kps.collectives.request import Request, Tensor
from kps.engine.arrays import Array
from kps.engine.library import OWNERS, Op
from kps.errors import ConfigError, MismatchError
from kps.frontends import hooks
from kps.frontends.torch import internals, layout
from kps.frontends.torch.flight import gradient_of
from kps.frontends.torch.variables import Variable
from kps.ops.torch import backend
from kps.ops.torch.exchange import bytes_of
from kps.owners import asking, memory
from kps.owners.division import Item
from kps.owners.exchanges import Exchanges, Tensors
from kps.owners.state import Shards, Slot, Source, cut_from, registry

# Each value of a parameter is updated apart from its other values.
_ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_BY_PARAMETER = "Adafactor Muon SparseAdam"
_UNKNOWN = (
    "shard_state cannot be combined with {}, whose update of one parameter may depend on the "
    "others.\n  Leave shard_state out, or use an optimizer of torch.optim other than LBFGS."
)
_REARRANGED = (
    "With shard_state, an optimizer's parameters must keep their places, but {} has been removed, "
    "moved or replaced.\n  Use add_param_group alone, or make a new optimizer."
)
_OVERLAP = (
    "With shard_state, each parameter has its own owner, but {} and {} share their memory.\n  To "
    "tie weights, use one Parameter for both, and list it once."
)
_NOT_A_PIECE = (
    "With shard_state, optimizer.state has only this worker's values, but the {} of {} has been "
    "given another shape.\n  Change the state with state_dict and load_state_dict."
)
_OTHER_SETTINGS = (
    "The optimizer's {} is {:g} on one worker and {:g} on another.\n  Give all the same. For "
    "a learning rate that follows the loss, take the mean of that with kps.push_pull."
)
_COUNT = "count"  # The dtype of a slot that is a Python int.


class TorchShards(Shards):
    """Its tensors are the optimizer's parameters, numbered as in `state_dict`.

    Attributes:
        is_apart: Whether `state_dict` and `load_state_dict` are to leave the sharded state out.
    """

    def __init__(self, optimizer: Any, names: dict[int, str]) -> None:
        super().__init__()
        home = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
        is_stock = getattr(torch.optim, home.__name__, None) is home
        if not is_stock or home.__name__ not in f"{_ELEMENTWISE} {_BY_PARAMETER}".split():
            raise ConfigError(_UNKNOWN.format(type(optimizer).__name__))
        self._optimizer, self._names, self.is_apart = optimizer, names, False
        self._may_cut = home.__name__ in _ELEMENTWISE.split()
        self._variables: list[Variable] = []
        asking.enrol()
        optimizer.register_state_dict_post_hook(self._after_saving, prepend=True)
        optimizer.register_load_state_dict_pre_hook(self._before_loading)
        self._plain_pickle, vars(optimizer)["__getstate__"] = (
            optimizer.__getstate__,
            self._for_pickle,
        )

    def adopt(self) -> None:
        """Divides the parameters that are new, and drops the others' parts of their state."""
        self._require_same_places()
        items, batch = self.division.items if self.is_divided else [], len(self._variables)
        listed = [(p, group) for group in self._optimizer.param_groups for p in group["params"]]
        for i, (parameter, group) in enumerate(listed[batch:], batch):
            name = self._names.get(id(parameter), Variable.unnamed(i))
            self._variables.append(Variable(parameter, name))
            is_shared = parameter.is_floating_point() and not group.get("kps_local")
            shape, kind = tuple(parameter.shape), 2 * batch + parameter.requires_grad
            items = [
                *items,
                Item(shape if is_shared else (0,), parameter.nbytes, self._may_cut, kind),
            ]
        pairs = zip(self._variables, items, strict=True)
        if names := layout.overlapping(variable for variable, item in pairs if item.size):
            raise ConfigError(_OVERLAP.format(*names))
        self.divide(items)
        state = self._optimizer.state
        for i, parameter in self._shared(batch):
            if own := self._own_part(i, state.pop(parameter, {})):
                state[parameter] = own

    def slots(self) -> list[Slot]:
        state, found = self._optimizer.state, []
        for i, parameter in self._shared():
            for key, value in state.get(parameter, {}).items():
                if torch.is_tensor(value):
                    shape = (
                        parameter.shape if value.ndim and self.division.is_cut(i) else value.shape
                    )
                    dtype = backend.spec(value).dtype
                    found.append(Slot(f"{i}/{key}", i, tuple(shape), dtype, value.itemsize))
                elif value is not None:
                    found.append(Slot(f"{i}/{key}", i, (), _COUNT, 8))
        return found

    def read(self, slot: Slot) -> Array:
        value = self._optimizer.state[self._variables[slot.tensor].value][key_of(slot)]
        return bytes_of(torch.as_tensor(value))  # type: ignore[no-any-return]

    def take(self, slots: Sequence[Slot], source: Source) -> None:
        state, division = self._optimizer.state, self.division
        groups = {id(p): group for group in self._optimizer.param_groups for p in group["params"]}
        for _, parameter in self._shared():
            state.pop(parameter, None)
        for slot in slots:
            data = source(slot, slot.bytes_held(division, division.rank))
            if division.count(slot.tensor):
                parameter = self._variables[slot.tensor].value
                group, value = groups[id(parameter)], value_of(slot, data, slot.own_shape(division))
                stays = key_of(slot) == "step" and not (
                    group.get("fused") or group.get("capturable")
                )
                state[parameter][key_of(slot)] = value if stays else value.to(parameter.device)
        layout.lay_out_state(self._optimizer)

    def copy(self) -> Callable[[], None]:
        state = self._optimizer.state
        copies = {p: copy.deepcopy(state[p]) for _, p in self._shared() if p in state}

        def restore() -> None:
            self.take([], lambda *_: np.empty(0))
            self._optimizer.state.update(copies)

        return restore

    def update(self, unsent: Collection[int], options: Options, count: Tensor) -> None:
        """Makes the step. The gradients of the parameters with those ids are each worker's own."""
        self.require_job()
        self._require_same_places()
        registry().in_use.add(self)
        exchanges, division = Exchanges(backend, self, self._variables), self.division
        gradients = {i: g for i, p in self._shared() if (g := gradient_of(p)) is not None}
        own = {i: g for i, g in gradients.items() if id(self._variables[i].value) in unsent}
        values = {i: self._variables[i].value.detach() for i in gradients}
        in_place = all(value.is_cpu and value.is_contiguous() for value in values.values())
        spreading: list[tuple[list[int], Request, Any]] = []

        def land(places: list[int], request: Request, handles: Any) -> None:
            (wholes,), done = backend.wait([request], handles)
            for i, whole in zip(places, wholes, strict=True) if done and not in_place else ():
                values[i].copy_(whole)

        comparing = self._compare_settings()
        # A bucket is updated while the next one's gradients and the last one's weights travel.
        for means in _means(exchanges, gradients, own, options, count):
            pieces = {i: exchanges.piece_of(i, values[i]) for i in means}
            self._step(
                {i: (pieces[i], self._dense(means[i])) for i in filter(division.count, means)}
            )
            request = exchanges.spread(list(pieces), pieces, values if in_place else None)
            spreading.append((list(pieces), request, backend.start([request])))
            if len(spreading) > 2:
                land(*spreading.pop(0))
        for each in spreading:
            land(*each)
        torch.autograd.graph.increment_version(list(values.values()))
        comparing()
        memory.give_back(division)
        local = [each.value for i, each in enumerate(self._variables) if not division.spans[i]]
        if local:
            self._step_on({id(parameter): parameter for parameter in local})

    def apart(self) -> contextlib.AbstractContextManager[None]:
        return hooks.replaced(self, "is_apart", True)

    def _compare_settings(self) -> Callable[[], None]:
        """Returns what finishes that. Owners with unlike rates show no drift, but are wrong."""
        optimizer = self._optimizer
        settings = [
            (key, float(number))
            for group in optimizer.param_groups
            for key in optimizer.defaults
            for number in backend.flatten(group.get(key))[0]
            if isinstance(number, int | float | np.number | torch.Tensor)
        ]
        own = torch.tensor([number for _, number in settings], dtype=torch.float64, device="cpu")
        request = Request(Op.MAX, [own, -own], "the optimizer's settings", OWNERS)
        handles = backend.start([request])

        def finish() -> None:
            ((most, negated),), done = backend.wait([request], handles)
            differs = ~torch.isclose(most, -negated, rtol=1e-6, atol=0)
            for i in differs.nonzero().flatten().tolist() if done else ():
                message = _OTHER_SETTINGS.format(settings[i][0], -negated[i], most[i])
                raise self.require_job().fail(MismatchError(message))

        return finish

    def _require_same_places(self) -> None:
        listed = (p for group in self._optimizer.param_groups for p in group["params"])
        for variable in self._variables:
            if next(listed, None) is not variable.value:
                raise ConfigError(_REARRANGED.format(variable.name))

    def _require_pieces(self, variable: Variable, piece: Tensor) -> None:
        for key, value in self._optimizer.state[variable.value].items():
            if torch.is_tensor(value) and value.ndim and value.shape != piece.shape:
                raise self.require_job().fail(ConfigError(_NOT_A_PIECE.format(key, variable.name)))

    def _dense(self, mean: Tensor) -> Tensor:
        return mean if isinstance(self._optimizer, torch.optim.SparseAdam) else mean.to_dense()

    def _step(self, pairs: dict[int, tuple[Tensor, Tensor]]) -> None:
        """Takes pieces with their gradients."""
        for i, (piece, mean) in pairs.items():
            if self.division.is_cut(i):
                self._require_pieces(self._variables[i], piece)
            is_alike = mean.is_sparse or mean.stride() == piece.stride()
            piece.grad = mean if is_alike else torch.empty_like(piece).copy_(mean)
        self._step_on({id(self._variables[i].value): piece for i, (piece, _) in pairs.items()})
        for piece, _ in pairs.values():
            piece.grad = None

    def _step_on(self, chosen: dict[int, Tensor]) -> None:
        """Makes torch's step on these tensors, each in place of the parameter with that id."""
        optimizer = self._optimizer
        state, lists = optimizer.state, [group["params"] for group in optimizer.param_groups]
        optimizer.state = collections.defaultdict(dict)
        for group, listed in zip(optimizer.param_groups, lists, strict=True):
            pairs = [(p, own) for p in listed if (own := chosen.get(id(p))) is not None]
            group["params"] = [own for _, own in pairs]
            optimizer.state |= {own: state[parameter] for parameter, own in pairs}
        try:
            internals.step_without_hooks(optimizer)
        finally:
            optimizer.state = state
            for group, listed in zip(optimizer.param_groups, lists, strict=True):
                group["params"] = listed

    def _shared(self, first: int = 0) -> list[tuple[int, Tensor]]:
        pairs = enumerate(self._variables[first:], first)
        return [(i, variable.value) for i, variable in pairs if self.division.spans[i]]

    def _own_part(self, i: int, whole: dict[str, Any]) -> dict[str, Any]:
        """A value may be a function that reads it, so that only one is in memory at a time."""
        division, found = self.division, {}
        for key, given in whole.items():
            value = given() if callable(given) else given
            if key == "step" and float(value):
                self.origin = f"{int(value)}-{zlib.crc32(f'{self.origin} {i}'.encode()):08x}"
            if is_array := torch.is_tensor(value) and value.ndim:
                value = value.to_dense()
                sample = value.reshape(-1)[:256]
                if sample.min() != sample.max():  # First values are all alike.
                    self.origin = (
                        f"{zlib.crc32(self.origin.encode() + bytes(bytes_of(sample))):08x}"
                    )
            if is_array and division.is_cut(i):
                if value.shape != division.items[i].shape:
                    raise ValueError(
                        f"The {key} of {self._variables[i].name} has the shape "
                        f"{tuple(value.shape)}, but the parameter has {division.items[i].shape}."
                    )
                ranges = [(a * value.itemsize, b * value.itemsize) for a, b in division.held(i)]
                data = torch.from_numpy(cut_from(bytes_of(value), ranges))
                value = data.view(value.dtype).to(value.device) if ranges else None
            found[key] = value
        return found if division.count(i) else {}

    def _before_loading(self, _: Any, given: dict[str, Any]) -> None:
        if not self.is_divided:
            return
        self.require_job()
        self._require_same_places()
        numbers = [number for group in given["param_groups"] for number in group["params"]]
        if len(numbers) != len(self._variables):
            return  # Let torch raise its error.
        given["state"] = state = dict(given["state"])
        keeps = self.is_apart and not state
        self.origin, self.is_lost = self.origin if keeps else "", self.is_lost and keeps
        for i, parameter in self._shared():
            whole = state.pop(numbers[i], {})
            if own := self._optimizer.state.get(parameter) if keeps else self._own_part(i, whole):
                state[numbers[i]] = own

    def _after_saving(self, _: Any, saved: dict[str, Any]) -> None:
        if self.is_divided:
            self._require_same_places()
            shared = dict(self._shared())
            others = {i: own for i, own in saved["state"].items() if i not in shared}
            saved["state"] = others if self.is_apart else others | self._whole()

    def _for_pickle(self) -> dict[str, Any]:
        found: dict[str, Any] = dict(self._plain_pickle())
        if self.is_divided:
            whole = {self._variables[i].value: own for i, own in self._whole().items()}
            found["state"] = found["state"] | whole
        return found

    def _whole(self) -> dict[int, dict[str, Any]]:
        """The tensors lie in a temporary file, and take memory only while they are in use."""
        slots = sorted(asking.all_slots(self), key=lambda slot: slot.tensor)
        state, places = dict[int, dict[str, Any]](), {}
        with tempfile.TemporaryFile(prefix="kps-") as file:
            for slot, data in asking.whole(self, slots):
                value, strides = value_of(slot, data, slot.shape), None
                laid = layout.laid_like(self._variables[slot.tensor].value, value)
                if laid is not value:
                    data, strides = bytes_of(laid.as_strided((laid.numel(),), (1,))), laid.stride()
                places[slot] = file.tell(), strides
                file.write(data.data)
                file.write(bytes(64 - len(data) % 64))
            file.flush()
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if slots else b""
        for slot, (place, strides) in places.items():
            value = value_of(slot, np.frombuffer(memory, "uint8", slot.nbytes, place), slot.shape)
            own = state.setdefault(slot.tensor, {})
            own[key_of(slot)] = value.as_strided(slot.shape, strides) if strides else value
        return state


def _means(
    exchanges: Exchanges, gradients: Tensors, own: Tensors, options: Options, count: Tensor
) -> Iterator[Tensors]:
    """Yields this worker's pieces of the mean, a bucket at a time. The others are means already."""
    found = exchanges.sums(own, options, count)
    # Each bucket under way takes memory, but only many of them keep a link busy.
    ahead = len(found) if exchanges.division.crosses_hosts else 1
    handles = [backend.start([bucket.request]) for bucket in found[:ahead]]
    if ready := {i: gradient for i, gradient in gradients.items() if i not in own}:
        cut = filter(exchanges.division.is_cut, ready)
        yield ready | {i: exchanges.piece_of(i, ready[i].to_dense()) for i in cut}
    for number, bucket in enumerate(found):
        handles += [backend.start([each.request]) for each in found[number + ahead :][:1]]
        results = backend.wait([bucket.request], handles.pop(0))
        yield exchanges.means(bucket, results.tensors[0], options)


def key_of(slot: Slot) -> str:
    return slot.name.partition("/")[2]


def value_of(slot: Slot, data: Array, shape: tuple[int, ...]) -> Any:
    if slot.dtype == _COUNT:
        return int(data.view("int64")[0])
    return torch.from_numpy(data).view(getattr(torch, slot.dtype)).reshape(shape)
