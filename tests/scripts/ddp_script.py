"""A script for torchrun, or one that spawns its own workers, with "kps" in place of "gloo"."""

import os
import sys

import torch
import torch.distributed as dist

import kps.torch  # noqa: F401


def main(rank=None):
    if "reads LOCAL_RANK" in sys.argv:
        assert os.environ["LOCAL_RANK"] == os.environ["RANK"]
    dist.init_process_group("kps", **({} if rank is None else {"rank": rank, "world_size": 2}))
    rank, model = int(os.environ.get("RANK", rank)), torch.nn.Linear(9999, 1)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ddp(torch.full([9999], rank + 1.0)).backward()
    dist.all_reduce(count := torch.tensor(1), group=dist.new_group(backend="gloo"))
    mean = model.weight.grad.mean()
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} has {mean}, and {count} by Gloo")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if "spawns" in sys.argv:
        os.environ["MASTER_ADDR"] = "localhost"
        torch.multiprocessing.spawn(main, nprocs=2)
    else:
        main()
