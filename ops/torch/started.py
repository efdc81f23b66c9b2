"""One request as an exchange of torch's own memory."""

import ctypes
import functools
from collections.abc import Sequence

import torch

from kps.collectives.request import Request, Results, Tensor
from kps.engine.exchange import Buffer, Exchange, OnGpu
from kps.engine.library import GATHERS, GPU_ROOM, Op
from kps.errors import KpsError
from kps.ops.torch import devices
from kps.runtime import session


class TensorExchange(Exchange):
    """Starts when it is made. Call `result` exactly once."""

    def __init__(self, request: Request) -> None:
        self._request, gpu = request, None
        inputs = [_plain(each, request.on_gpu) for each in request.tensors]
        if request.outputs:
            self._outputs = list(request.outputs)
        elif request.in_place or request.op in GATHERS:  # The latter never write.
            self._outputs = inputs
        else:
            self._outputs = list(map(torch.Tensor.new_empty, inputs, request.result_shapes()))
        wholes = (
            self._outputs if request.op == Op.BROADCAST else inputs
        )  # With owners, they differ.
        buffers = [
            Buffer((a, b), a.data_ptr(), b.data_ptr(), whole.nbytes, name_of(a.dtype), whole.shape)
            for a, b, whole in zip(inputs, self._outputs, wholes, strict=True)
        ]
        if request.on_gpu:
            size = sum(each.nbytes for each in buffers) + GPU_ROOM
            self._room = torch.empty(size, dtype=torch.uint8, device=inputs[0].device)
            gpu = OnGpu(self._room, self._room.data_ptr(), devices.stream(), request.rehearsal)
        super().__init__(
            session.current().engine, request.op, buffers, gpu=gpu, **request.options()
        )

    def result(self) -> list[Tensor]:
        request, outputs = self._request, self._outputs
        with self:
            if request.on_gpu:
                self.collect(devices.stream())
                devices.used_on_stream([self._room, *outputs])
            elif request.outputs:
                return outputs
            elif request.op in (Op.GATHER, Op.ALLTOALLV):
                address, counts = self.gathered()
                splits = [each.new_tensor([*counts.values()]) for each in outputs[:-1]]
                outputs = [*splits, _copied(address, sum(counts.values()), outputs[-1])]
            elif request.op == Op.ROWS:
                count, *addresses = self.rows()
                outputs = [_copied(a, count, t) for a, t in zip(addresses, outputs, strict=True)]
        pairs = zip(outputs, request.tensors, strict=True)
        return [own if like.is_cpu else own.to(like.device) for own, like in pairs]


def start(requests: Sequence[Request]) -> list[TensorExchange]:
    return list(map(TensorExchange, requests))


def wait(handles: Sequence[TensorExchange]) -> Results:
    with session.current().explaining(KpsError):
        tensors = [handle.result() for handle in handles]
    return Results(tensors, not any(handle.was_cancelled for handle in handles))


@functools.cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _plain(tensor: Tensor, on_gpu: bool) -> Tensor:
    """Its values in a row. Asking first is several times faster than a call that does nothing."""
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not on_gpu and not tensor.is_cpu:
        tensor = tensor.cpu()
    return tensor.contiguous()


def _copied(address: int, rows: int, like: Tensor) -> Tensor:
    tensor = like.new_empty(rows, *like.shape[1:])
    ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
    return tensor
