"""Horovod's and BytePS's reductions, in terms of kps's, for tensors of any framework."""

from collections.abc import Sequence
from dataclasses import dataclass

from kps.collectives import groups, scattering, tensors
from kps.collectives.backend import Backend, backend_for
from kps.collectives.objects import checked_name
from kps.collectives.request import Request, Tensor
from kps.compat._shared import Compression, compressor
from kps.engine.library import Op
from kps.runtime.groups import EVERYONE, Group

# Their sums wrap around in 32 bits to the same low bits.
_NARROW = ("int8", "uint8", "int16", "uint16")


@dataclass(frozen=True)
class Reduction:
    """`op` is the value of a `ReduceOp`. The scales are factors before and after it."""

    op: str
    compression: object = Compression.none
    prescale: float = 1.0
    postscale: float = 1.0
    group: Group = EVERYONE

    def allreduce(self, given: Sequence[Tensor], name: str | None) -> list[Tensor]:
        """Those that travel alike share an exchange."""
        sent, codec = list(map(self._sent, given)), compressor(self.compression)
        results: dict[int, Tensor] = {}
        for way in dict.fromkeys(map(self._way, sent)):
            alike = {i: each for i, each in enumerate(sent) if self._way(each) == way}
            if way == "product":
                done = [
                    tensors.allgather(each[None], name=name, group=self.group)
                    for each in alike.values()
                ]
            else:
                lossy = codec if way in ("mean", "sum") else None
                done = tensors.push_pull(
                    [*alike.values()], op=way, compression=lossy, name=name, group=self.group
                )
            results.update(zip(alike, done, strict=True))
        return [self.received(results[i], each) for i, each in enumerate(given)]

    def reducescatter(self, tensor: Tensor, name: str | None) -> Tensor:
        """Horovod's gradient is that of the sum of all workers' losses, times their number."""
        compressor(self.compression)  # It only saves bytes, and kps sends these whole.
        sent = self._sent(tensor)
        part = scattering.reducescatter_with(
            sent, self._way(sent), name, len(self.group), self.group
        )
        return self.received(part, tensor)

    def request(self, tensor: Tensor, name: str | None, scatters: bool = False) -> Request:
        """For a call that is waited for later. Its result then goes through `received`."""
        sent, group = self._sent(tensor), groups.checked(self.group)
        if scatters:
            return scattering.reducescatter_request(sent, self._way(sent), name, self.group)[1]
        if self.op == "product":
            return Request(Op.GATHER, [sent[None]], "allgather", checked_name(name), group=group)
        op = tensors.reduction_named(self._way(sent))
        tensors.check_dtype("allreduce", _backend(sent).spec(sent).dtype, op)
        return Request(op, [sent], "push_pull", checked_name(name), group=group)

    def received(self, result: Tensor, given: Tensor) -> Tensor:
        backend = _backend(given)
        if self.op == "product":
            result = backend.algebra.prod(result, 0)
        elif self._way(given) != self.op:  # Toward zero.
            down = abs(result) // len(self.group)
            result = backend.algebra.where(result < 0, -down, down)
        return _cast(_scaled(result, self.postscale), backend.spec(given).dtype)

    def _sent(self, tensor: Tensor) -> Tensor:
        tensor = _scaled(tensor, self.prescale)
        return _cast(tensor, "int32") if _backend(tensor).spec(tensor).dtype in _NARROW else tensor

    def _way(self, tensor: Tensor) -> str:
        is_whole = not _backend(tensor).spec(tensor).is_float
        return "sum" if self.op == "mean" and is_whole else self.op


def _backend(tensor: Tensor) -> Backend:
    return backend_for([tensor])


def _cast(tensor: Tensor, dtype: str) -> Tensor:
    return _backend(tensor).cast(tensor, dtype)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return tensor
    spec = _backend(tensor).spec(tensor)
    wide = "float32" if spec.is_float and spec.itemsize <= 4 else "float64"
    return _cast(_cast(tensor, wide) * factor, spec.dtype)
