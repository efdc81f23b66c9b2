"""`kps.tables.calls.Backend` for torch."""

import torch

from kps.collectives.request import Tensor
from kps.ops.torch import autodiff
from kps.tables import calls
from kps.tables.calls import Call, Keys

opaque = torch.compiler.disable


def run(call: Call) -> Tensor:
    device = call.operands[-1].device
    if device.type == "meta":  # Keras is finding out shapes.
        return torch.empty(call.size, device=device)
    arrays = [operand.detach().cpu().numpy() for operand in call.operands]
    return torch.from_numpy(calls.run_on_arrays(call._replace(operands=arrays))).to(device)


def rows(keys: Keys, width: int, weight: Tensor) -> Tensor:
    def forward(given: list[Tensor]) -> list[Tensor]:
        call = calls.lookup(keys, len(keys.vector) * width, given[0].to(keys.vector.device))
        return [run(call).reshape(-1, width)]

    def backward(upstream: list[Tensor]) -> list[Tensor]:
        return [run(calls.keep(keys, upstream[0]))]

    return autodiff.with_gradient(forward, backward, [weight])[0]


def trace() -> None:
    return None
