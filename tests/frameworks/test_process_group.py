"""The `torch.distributed` back end, against sums made in one process."""

import copy
import functools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness.tasks import KPS, PYTHON, SCRIPTS, script
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import kps

OPS = {
    "SUM": lambda stack: stack.sum(0),
    "PRODUCT": lambda stack: stack.prod(0),
    "MIN": lambda stack: stack.amin(0),
    "MAX": lambda stack: stack.amax(0),
}


def in_a_group(function, **options):
    @functools.wraps(function)
    def run():
        import kps.torch  # noqa: F401

        dist.init_process_group("kps", **options)
        try:
            return function()
        finally:
            dist.destroy_process_group()

    return run


def numbers(rank, *shape, dtype=torch.float32):
    return torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def check_all_collectives(group, rows):
    ranks = dist.get_process_group_ranks(group)
    size, own, root = len(ranks), dist.get_rank(group), ranks[-1]
    for dtype in (torch.float32, torch.bfloat16, torch.int8, torch.bool):
        each = torch.stack([numbers(rank, size, 3, rows, dtype=dtype) for rank in range(size)])
        new = functools.partial(torch.empty, dtype=dtype)
        for name, oracle in OPS.items():
            op, right = getattr(dist.ReduceOp, name), oracle(each).to(dtype)
            a, b, c, part = each[own].clone(), each[own].clone(), each[own].mT.clone(), new(3, rows)
            works = [
                dist.all_reduce(a, op, group, async_op=True),
                dist.reduce(b, root, op, group, async_op=True),
                dist.all_reduce(c.mT, op, group, async_op=True),
            ]
            dist.reduce_scatter(part, list(each[own]), op, group)
            assert all(work.wait() for work in reversed(works))
            assert_close([a, c.mT, part], [right, right, right[own]])
            assert_close(b, right if own == size - 1 else each[own])
        dist.broadcast(sent := each[own].clone(), root, group)
        dist.all_gather_single(whole := new(size * size, 3, rows), each[own], group)
        dist.all_gather(listed := list(new(each.shape)), each[own], group)
        dist.all_to_all_single(swapped := new(size, 3, rows), each[own], group=group)
        assert_close(
            [sent, whole, listed, swapped], [each[-1], each.flatten(0, 1), [*each], each[:, own]]
        )
        parts = list(new(each.shape)) if own == size - 1 else None
        dist.gather(each[own], parts, root, group)
        dist.scatter(taken := new(size, 3, rows), parts, root, group)
        assert_close(taken, each[own])
    uneven = [torch.empty(rank * rows) for rank in range(size)]
    dist.all_gather(uneven, torch.full([own * rows], 1.0 * own), group)
    assert [set(part.tolist()) for part in uneven[1:]] == [{rank} for rank in range(1, size)]
    dist.all_to_all(uneven, [torch.full([own * rows], 1.0 * to) for to in range(size)], group)
    assert set(torch.cat(uneven).tolist()) == {own}
    dist.all_gather_object(objects := [None] * size, {"rank": own}, group)
    assert objects == [{"rank": rank} for rank in range(size)]


@pytest.mark.parametrize("where", [{}, {"transport": "tcp", "servers": 2}], ids=["host", "ps"])
def test_all_collectives_in_the_job_and_in_subgroups(pool, where):
    def run():
        groups = [
            dist.group.WORLD,
            dist.new_group([0, 2]),
            dist.new_group([2, 0, 1], sort_ranks=False),
        ]
        for group in groups:
            for rows in (2, 9000) if dist.get_rank(group) >= 0 else ():
                check_all_collectives(group, rows)

    pool.run(in_a_group(run), 3, **where)
    assert not any("summed 0 bytes" in log for log in pool.server_logs)


def test_means_coalesced_calls_and_futures(pool):
    def run():
        rank = dist.get_rank()
        tensors = [torch.tensor([rank + 1.0]), torch.tensor([3 * rank]), torch.tensor([rank * 1j])]
        with dist._coalescing_manager(async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor, dist.ReduceOp.AVG)
        manager.wait()
        assert [tensor.item() for tensor in tensors] == [1.5, 1, 0.5j]
        wholes, parts = [torch.empty(2), torch.empty(4)], [torch.empty(1), torch.empty(2)]
        with dist._coalescing_manager():
            for whole, part in zip(wholes, parts, strict=True):
                dist.all_gather_single(whole, part.fill_(rank))
        with dist._coalescing_manager():
            for whole, part in zip(wholes, parts, strict=True):
                dist.reduce_scatter_single(part, whole)
        assert torch.cat(parts).tolist() == [2 * rank] * 3

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait() == 4
        dist.all_reduce(sparse := torch.eye(3)[rank].to_sparse())
        assert sparse.to_dense().tolist() == [1, 1, 0]

    pool.run(in_a_group(run))


def test_messages_find_each_other_by_rank_and_tag(pool):
    def run():
        rank, size = dist.get_rank(), dist.get_world_size()
        after, before = (rank + 1) % size, (rank - 1) % size
        large, small = torch.empty(300_000), torch.empty(1)
        works = [dist.irecv(small, before, tag=2), dist.irecv(large, before, tag=1)]
        dist.send(torch.full([300_000], 1.0 * rank), after, tag=1)
        dist.send(torch.tensor([-1.0 * rank]), after, tag=2)
        assert all(work.wait() for work in works)
        assert (set(large.tolist()), small.item()) == ({before}, -before)
        if rank:
            return dist.send(torch.tensor([10.0 * rank]), 0)
        return {dist.recv(small): small.item() for _ in range(size - 1)}

    assert pool.run(in_a_group(run), 3)[0] == {1: 10, 2: 20}


@pytest.mark.parametrize("where", ["job", "subgroup", "future"])
def test_the_timeout_is_kept_and_names_the_late_worker(pool, where):
    def run():
        group = dist.new_group(timeout=timedelta(seconds=1)) if where == "subgroup" else None
        time.sleep(3 * dist.get_rank())
        if where == "future":
            dist.all_reduce(torch.ones(9), async_op=True).get_future().wait()
        dist.all_reduce(torch.ones(9), group=group)

    timeout = timedelta(seconds=99 if where == "subgroup" else 1)
    pool.fail(in_a_group(run, timeout=timeout), RuntimeError, "all_reduce", "for worker 1")


def test_a_timeout_may_be_longer_than_the_jobs(pool):
    def run():
        time.sleep(3 * dist.get_rank())
        dist.all_reduce(total := torch.ones(99_999))
        return total[0].item()

    longer = in_a_group(run, timeout=timedelta(seconds=60))
    assert pool.run(longer, transport="tcp", stall_timeout=1, peer_timeout=1) == [2, 2]


def test_tensors_that_differ_are_named(pool):
    run = in_a_group(lambda: dist.all_reduce(torch.ones(2 + dist.get_rank())))
    pool.fail(run, kps.MismatchError, "all_reduce", "worker 1", "(3,)")


def model_and_rows(normalizes=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(8) if normalizes else nn.Identity()
    model = nn.Sequential(nn.Linear(5, 8, bias=False), middle, nn.Tanh(), nn.Linear(8, 1))
    return model.double(), torch.randn(4, 12, 5).double()


def train(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for rows in batches:
        optimizer.zero_grad()
        (model(rows) - rows[:, :1]).square().mean().backward()
        optimizer.step()
    return optimizer


def own_rows(batches):
    return batches.chunk(dist.get_world_size(), 1)[dist.get_rank()]


def one_process(normalizes=False):
    model, batches = model_and_rows(normalizes)
    train(model, batches)
    return model.state_dict()


@pytest.mark.parametrize(
    "kind", ["plain", "SyncBatchNorm", "fp16 hook", "PowerSGD hook", "ZeRO", "compiled"]
)
def test_ddp_trains_the_model_of_one_process(pool, kind):
    def run():
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model, batches = model_and_rows(kind == "SyncBatchNorm")
        ddp, optimizer = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(model)), None
        if kind == "fp16 hook":
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif kind == "PowerSGD hook":  # At full rank it loses nothing.
            state = powerSGD_hook.PowerSGDState(None, 5, 2, min_compression_rate=0.1)
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif kind == "ZeRO":
            optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, lr=0.01)
        forward = torch.compile(ddp, backend="aot_eager") if kind == "compiled" else ddp
        train(forward, own_rows(batches), optimizer)
        if kind == "ZeRO":
            optimizer.consolidate_state_dict(to=1)
        return ddp.module.state_dict()

    tolerance = 1e-4 if "hook" in kind else 1e-12
    for state in pool.run(in_a_group(run), 3):
        assert_close(state, one_process(kind == "SyncBatchNorm"), rtol=0, atol=tolerance)


def test_join_lets_the_others_go_on(pool):
    def run():
        from torch.distributed.algorithms.join import Join

        model, batches = model_and_rows()
        with Join([ddp := DDP(model)], divide_by_initial_world_size=False):
            train(ddp, own_rows(batches)[: 4 - 2 * dist.get_rank()])
        return model.state_dict()

    model, batches = model_and_rows()
    train(model, [*batches[:2], *batches[2:, :6]])
    assert_close(pool.run(in_a_group(run)), [model.state_dict()] * 2)


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["FSDP2", "HSDP"])
def test_sharded_training_goes_on_from_a_distributed_checkpoint(pool, shape, tmp_path):
    def run():
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        from torch.distributed.fsdp import fully_shard

        names = ("replicate", "shard")[-len(shape) :]
        mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
        first, batches = model_and_rows()
        second = copy.deepcopy(first)
        for module in (first[0], first, second[0], second):
            fully_shard(module, mesh=mesh)
        saved = get_state_dict(first, train(first, own_rows(batches)[:2]))
        checkpoint.async_save(dict(zip("mo", saved, strict=True)), checkpoint_id=tmp_path).result()
        optimizer = torch.optim.Adam(second.parameters(), 0.01)
        loaded = dict(zip("mo", get_state_dict(second, optimizer), strict=True))
        checkpoint.load(loaded, checkpoint_id=tmp_path)
        set_state_dict(
            second, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"]
        )
        train(second, own_rows(batches)[2:], optimizer)
        return {name: value.full_tensor() for name, value in second.state_dict().items()}

    settings = [{"transport": "tcp" if rank < 2 else "auto"} for rank in range(4)]
    assert_close(pool.run(in_a_group(run), 4, settings=settings), [dict(one_process())] * 4)


def test_ddp_with_no_loop_is_refused_where_workers_may_be_lost(pool):
    def run():
        model, batches = model_and_rows()
        train(DDP(model), own_rows(batches))

    pool.fail(in_a_group(run), kps.ConfigError, "kps.Loop", min_workers=2)


def test_gradients_are_not_averaged_twice(pool):
    def run():
        model, batches = model_and_rows()
        optimizer = kps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        train(DDP(model), own_rows(batches), optimizer)

    pool.fail(in_a_group(run), kps.ConfigError, "DistributedDataParallel", "DistributedOptimizer")


@pytest.mark.parametrize("launcher", ["kps run", "torchrun", "TF_CONFIG", "spawn"])
def test_a_script_for_torchrun_runs_under_each_launcher(site, launcher):
    path, env = SCRIPTS / "ddp_script.py", {"KPS_TRANSPORT": "tcp"}
    torchrun = [*PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", "3"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", site.port()]
    if launcher == "TF_CONFIG":
        tasks = site.job(site.cluster(worker=2, ps=1), script("ddp_script"), **env).values()
    elif launcher == "kps run":
        tasks = [site.start([*KPS, "run", "-n", "2", "--servers", "1", path, "reads LOCAL_RANK"])]
    elif launcher == "torchrun":
        tasks = [site.start([*torchrun, path, "reads LOCAL_RANK"], KPS_SERVERS=1, **env)]
    else:
        tasks = [site.start(script("ddp_script", "spawns"), MASTER_PORT=site.port())]
    output = "".join(task.succeeds() for task in tasks)
    assert all(f"rank {rank} of 2 has 1.5, and 2 by Gloo" in output for rank in range(2))
    assert launcher == "spawn" or ("it summed" in output and "summed 0 bytes" not in output)


def test_a_failure_that_nobody_waits_for_fails_the_script(site, tmp_path):
    (tmp_path / "train.py").write_text("""
import time, torch, kps.torch
torch.distributed.init_process_group("kps")
work = torch.distributed.all_reduce(torch.ones(2 + kps.rank()), async_op=True)
while not work.is_completed():
    time.sleep(0.01)
""")
    site.start([*KPS, "run", "-n", 2, tmp_path / "train.py"]).fails("MismatchError", "all_reduce")


def test_kps_run_sets_torchs_variables_and_is_not_misled_by_them(site):
    code = (
        "import os, kps; names = 'RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR'.split();"
        "kps.init(); print(kps.rank(), kps.size(), *map(os.environ.get, names))"
    )
    cluster = site.cluster(worker=2)
    command = [*KPS, "run", "--per-host", "2", *PYTHON, "-c", code]
    output = "".join(task.succeeds() for task in site.job(cluster, command).values())
    assert all(f"{rank} 4 {rank} 4 {rank % 2} 2 127.0.0.1" in output for rank in range(4))
