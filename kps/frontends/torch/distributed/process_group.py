"""The process group. Its methods have the names and the arguments that torch calls."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from kps.collectives.request import Request, Tensor
from kps.engine.library import Op
from kps.errors import ConfigError
from kps.frontends.torch.distributed.messages import Messages
from kps.frontends.torch.distributed.operations import Call, joined
from kps.frontends.torch.distributed.work import Operation, Work
from kps.frontends.torch.internals import methods_not_compiled
from kps.runtime import session
from kps.runtime.groups import EVERYONE, Chosen, Group

Tensors = list[Tensor]
NAME = "kps"


@methods_not_compiled
class ProcessGroup(dist.ProcessGroup):
    """
    Args:
        ranks: In the job, by rank in this group. None for the default group.
        timeout: In seconds, or 0 for `KPS_STALL_TIMEOUT`.
    """

    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any, ranks: Sequence[int], timeout: float) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._own_rank, self._timeout, self._desc = rank, timeout, ""
        self._group_name, self._store = options.group_id, options.store
        self._name = f"process group {options.group_id}" if ranks else ""
        ranks = list(ranks or range(size))
        in_order = sorted(ranks)
        self._places = range(size) if ranks == in_order else list(map(in_order.index, ranks))
        self.members: Group = EVERYONE
        if size < session.current().first_size:
            if session.current().replay:
                raise ConfigError("new_group cannot run under KPS_MIN_WORKERS, as ranks change.")
            self.members = Chosen(in_order)
        self._messages = Messages(options.store, ranks, rank)
        self._coalesced: list[Any] | None = None
        self.kept_work: Work | None = None
        self.on_shutdown: Callable[[], None] = lambda: None

    def allreduce(self, tensors: Any, opts: Any = None, **options: Any) -> Work:
        """Scripts also call it with one tensor, and with an `op` in place of the options."""
        tensors = [tensors] if torch.is_tensor(tensors) else tensors
        how = getattr(
            opts, "reduceOp", options.get("op", dist.ReduceOp.SUM) if opts is None else opts
        )
        how = how if hasattr(how, "op") else dist.ReduceOp(how)

        if how.op.name in ("SUM", "AVG"):
            session.current().refuse_sum_of_parts()

        def operations(call: Call) -> list[Operation]:
            sparse = (
                o for each in tensors if each.is_sparse for o in call.reduce_sparse(each, how)
            )
            return [*call.reduce([each for each in tensors if not each.is_sparse], how), *sparse]

        return self._run("all_reduce", opts, tensors, operations)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        keeps = opts.rootRank != self._own_rank
        return self._run("reduce", opts, tensors, lambda c: c.reduce(tensors, opts.reduceOp, keeps))

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        tensors = [tensors] if torch.is_tensor(tensors) else tensors
        root = getattr(opts, "rootRank", opts or root)
        return self._run("broadcast", opts, tensors, lambda call: call.broadcast(tensors, root))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        if torch.is_tensor(inputs):
            outputs, inputs = [outputs], [inputs]
        result = [each for own in outputs for each in own]
        return self._each("all_gather", opts, result, Call.gather, outputs, inputs)

    def allgather_coalesced(
        self, by_rank: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([list(own) for own in zip(*by_rank, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.allgather([[output]], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([[each] for each in outputs], inputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        how = (opts or dist.ReduceScatterOptions()).reduceOp

        def scatter(call: Call, output: Tensor, parts: Tensors) -> list[Operation]:
            if all(part.numel() == output.numel() for part in parts):
                return call.reduce_scatter(output, joined(parts), how)
            own = [*parts[: self._own_rank], output, *parts[self._own_rank + 1 :]]
            output.detach().copy_(parts[self._own_rank])
            return [o for each in own for o in call.reduce([each], how, keeps=each is not output)]

        return self._each("reduce_scatter", opts, outputs, scatter, outputs, inputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        hows = [(opts or dist.ReduceScatterOptions()).reduceOp] * len(inputs)
        return self._each(
            "reduce_scatter", opts, outputs, Call.reduce_scatter, outputs, inputs, hows
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        (own,), parts = inputs, [each for listed in outputs for each in listed]
        given = [own.numel() * (rank == opts.rootRank) for rank in range(self.size())]
        return self._all_to_all("gather", opts, parts, self._lengths(parts), own, given)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        (own,), parts = outputs, [each for listed in inputs for each in listed]
        taken = [own.numel() * (rank == opts.rootRank) for rank in range(self.size())]
        whole = joined(parts) if parts else own.new_empty(0)
        return self._all_to_all("scatter", opts, outputs, taken, whole, self._lengths(parts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        taken, given = self._lengths(outputs), self._lengths(inputs)
        return self._all_to_all("all_to_all", opts, outputs, taken, joined(inputs), given)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, taken: list[int], given: list[int], opts: Any = None
    ) -> Work:
        def values(tensor: Tensor, rows: list[int]) -> list[int]:
            counts = list(rows) or [len(tensor) // self.size()] * self.size()
            if sum(counts) != len(tensor):
                raise ValueError(f"all_to_all_single cannot split {len(tensor)} rows as {counts}.")
            return [count * tensor.shape[1:].numel() for count in counts]

        lengths = values(output, taken), input, values(input, given)
        return self._all_to_all("all_to_all", opts, [output], *lengths)

    def barrier(self, opts: Any = None) -> Work:
        return self._run("barrier", opts, [], Call.barrier)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every barrier of kps names all workers that are late."""
        options = dist.BarrierOptions()
        options.timeout = (
            options.timeout if timeout is None else max(timeout, timedelta(seconds=1e-3))
        )
        self.barrier(options).wait()

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        with _profiled("send"):
            return self._noted(
                self._messages.start(self._common(), tensors, self._own_rank, to, tag)
            )

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        with _profiled("recv"):
            work = self._messages.start(self._common(), tensors, source, self._own_rank, tag)
            return self._noted(work)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        with _profiled("recvAnySource"):
            return self._messages.from_any(self._common(), tensors, tag)

    # Other releases of torch call these.
    allreduce_coalesced, alltoall_base = allreduce, all_to_all_single
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _start_coalescing(self, device: Any) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: Any) -> Work:
        works, self._coalesced = self._coalesced or [], None
        for work in works:
            work.wait()
        return Work([], [], is_async=False)

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self.on_shutdown()

    def _get_backend(self, device: Any) -> "ProcessGroup":
        return self

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu"), torch.device("cuda")]

    def getBackendName(self) -> str:
        return NAME

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return str(self._group_name)

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def getGroupDesc(self) -> str:
        return self._desc

    def setGroupDesc(self, desc: str) -> None:
        self._desc = desc

    def _common(self, title: str = "", opts: Any = None) -> Request:
        own = getattr(opts, "timeout", timedelta()).total_seconds()
        timeout = own if own > 0 else self._timeout
        return Request(Op.SUM, (), title, self._name, group=self.members, timeout=timeout)

    def _run(
        self, title: str, opts: Any, result: Tensors, make: Callable[[Call], list[Operation]]
    ) -> Work:
        with _profiled(title):
            operations = make(Call(self._common(title, opts), self._places, self._own_rank))
            return self._noted(Work(operations, result, getattr(opts, "asyncOp", True)))

    def _each(
        self, title: str, opts: Any, result: Tensors, make: Any, *arguments: Iterable[Any]
    ) -> Work:
        rows = list(zip(*arguments, strict=True))
        return self._run(title, opts, result, lambda c: [o for r in rows for o in make(c, *r)])

    def _all_to_all(self, title: str, opts: Any, outputs: Tensors, *rest: Any) -> Work:
        return self._run(title, opts, outputs, lambda call: call.all_to_all(outputs, *rest))

    def _lengths(self, parts: Tensors) -> list[int]:
        return [each.numel() for each in parts] or [0] * self.size()

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def _profiled(title: str) -> Any:
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"{NAME}:{title}")
    return contextlib.nullcontext()
