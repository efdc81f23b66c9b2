import os
import sys
import time

import kps

kps.init()

import torch


def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if sys.argv[1] != "forgets":
        kps.DistributedOptimizer(optimizer)
    model(torch.full([2], 1.0 + kps.rank())).backward()
    optimizer.step()


main()
other = kps.allgather_object(os.getpid())[1]
while kps.rank() == 0 and os.path.exists(f"/proc/{other}"):
    time.sleep(0.05)
if kps.rank() == 0:
    print("the others have ended")
