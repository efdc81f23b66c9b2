"""Runs requests on the host or on the GPU, wherever their tensors lie."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from kps.collectives import counts
from kps.collectives.request import Request, Results, Tensor
from kps.engine import nvidia
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.ops.torch import devices, started
from kps.ops.torch.gpu_check import check
from kps.runtime import session

Handle = tuple[Request, started.TensorExchange]
_ON_THE_FIRST_GPU = (
    "The tensors of {} are on GPU 0, but this worker's GPU is {}, so the workers would share one.\n"
    '  Write "cuda" in place of "cuda:0", or call torch.cuda.set_device after kps.init().'
)


def start(requests: Sequence[Request]) -> list[Handle]:
    session.current().settle()
    placed = list(map(_placed, requests))
    return [(each, started.TensorExchange(_multiplied(each))) for each in placed]


def wait(requests: Sequence[Request], handles: Sequence[Handle]) -> Results:
    return counts.divided([each for each, _ in handles], started.wait([h for _, h in handles]))


def run(requests: Sequence[Request]) -> Results:
    job, first = session.current(), requests[0]
    if job.alone:
        return Results([[tensor.clone() for tensor in each.tensors] for each in requests], True)
    job.end_abandoned_fit()
    if not job.replay or first.needs_host:  # No result of those is handed on.
        return wait(requests, start(requests))

    def once() -> Results:
        # A second try needs the inputs, and what is handed to another worker must be plain data.
        kept = [dataclasses.replace(request, in_place=False) for request in requests]
        tensors, done = wait(kept, start(kept))
        return Results([[(tuple(t.shape), bytes_of(t)) for t in own] for own in tensors], done)

    check.working_ways()
    parcels, done = job.together(first.title, once, first.root, first.group.key)
    pairs = zip(requests, parcels, strict=True)
    return Results([list(map(_unpacked, r.tensors, own)) for r, own in pairs], done)


def bytes_of(tensor: Tensor) -> Any:
    # A tensor of one value or none counts as contiguous with any stride.
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def _unpacked(like: Tensor, parcel: tuple[tuple[int, ...], Any]) -> Tensor:
    shape, data = parcel
    flat = torch.from_numpy(data).view(like.dtype) if data.size else like.new_empty(0)
    return flat.reshape(shape).to(like.device)


def _placed(request: Request) -> Request:
    if request.op > Op.MAX or request.needs_host or not request.tensors[0].is_floating_point():
        return request  # Those are rare, or are merged on the host.
    if not check.working_ways():
        return request
    check.rehearse_if_new()
    # A bucket's empty tensors stand for gradients that travel in another way.
    full = [tensor for tensor in request.tensors if tensor.numel()]
    places = set(map(devices.ordinal_of, full))
    if 0 in places and nvidia.opened():
        problem = _ON_THE_FIRST_GPU.format(request.title, nvidia.opened())
        raise session.current().fail(ConfigError(problem))
    if places != {nvidia.opened()}:
        return request
    tensors = [tensor.to(full[0].device) for tensor in request.tensors]
    return dataclasses.replace(request, tensors=tensors, on_gpu=True)


def _multiplied(request: Request) -> Request:
    like = request.tensors[0]
    return counts.multiplied(request, lambda count, _: torch.as_tensor(count).to(like))
