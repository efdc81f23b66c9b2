"""Workers 2 and 3 go on summing while one worker is killed. Worker 2 alone loses a result."""

import itertools
import os
import signal
import sys
import time

import numpy as np

import kps
from kps.ops.numpy import backend
from kps.runtime import session

kps.init()
first_rank, pair, plain_wait, calls = kps.rank(), kps.group([2, 3]), backend.wait, itertools.count()


def lossy(requests, handles):
    results = plain_wait(requests, handles)
    if next(calls) == 2 and first_rank == 2 and session.current().replay:
        time.sleep(0.2)
        raise session.current().fail(kps.PeerLostError("The result is lost."))
    return results


backend.wait = lossy
for step in range(20):
    if step == 10 and first_rank == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    if first_rank in (2, 3):
        own = np.full(50_000, step * first_rank)
        assert set(kps.push_pull(own, op="sum", group=pair)) == {5 * step}
        assert set(kps.broadcast(own, pair.ranks[1], group=pair)) == {3 * step}
    kps.barrier()
print("ranks", pair.ranks)
