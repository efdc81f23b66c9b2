"""The `*_async` calls of the adapters for PyTorch. None of them is differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

from kps.collectives import scattering
from kps.collectives.request import Request, Tensor
from kps.compat._reduction import Reduction
from kps.compat._torch import overwritten
from kps.ops.torch import backend
from kps.runtime import session


class Handle:
    """Starts some requests. `finish` turns the tensors of each into the call's result.

    Where workers may be lost, an exchange may have to be made again, so it is completed at once.
    """

    def __init__(self, requests: Sequence[Request], finish: Callable[..., Any]) -> None:
        job = session.current()
        self._requests, self._finish = requests, finish
        self._started: list[Any] = []
        if job.alone or job.replay:
            self._result = finish(*(backend.run([each]).tensors[0] for each in requests))
        else:
            self._started, self._result = backend.start(requests), []

    def is_over(self) -> bool:
        return all(exchange.is_over() for _, exchange in self._started)

    def result(self) -> Any:
        started, self._started = self._started, []
        if started:
            self._result = self._finish(*backend.wait(self._requests, started).tensors)
        return self._result


def poll(handle: Handle) -> bool:
    return handle.is_over()


def synchronize(handle: Handle) -> Any:
    return handle.result()


def reducing(
    given: Tensor | list[Tensor],
    how: Reduction,
    name: str | None,
    *,
    in_place: bool = False,
    scatters: bool = False,
) -> Handle:
    """The result is one tensor or a list, as `given` is."""
    listed = given if isinstance(given, list) else [given]

    def finish(*results: list[Tensor]) -> Any:
        done = []
        for tensor, (result,) in zip(listed, results, strict=True):
            part = scattering.own_rows(backend, result, how.group) if scatters else result
            own = how.received(part, tensor)
            done.append(overwritten(tensor, own) if in_place else own)
        return done if isinstance(given, list) else done[0]

    return Handle([how.request(tensor.detach(), name, scatters) for tensor in listed], finish)
