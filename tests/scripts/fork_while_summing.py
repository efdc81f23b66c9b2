"""Forks as a data loader does, while sums are under way. Then leaves a child behind."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time

import numpy as np

import kps


def work(values):
    values[:] = -1  # In the child, this must change only the child's pages.


def fork_until(over, values):
    while not over.is_set():
        child = multiprocessing.get_context("fork").Process(target=work, args=(values,))
        child.start()
        child.join()
        statuses.append(child.exitcode)


kps.init()
with open("/proc/self/smaps") as maps:  # The registered memory is not copied to a child.
    assert re.search(r"^Size: +65536 kB\n(?:(?!VmFlags).*\n)*VmFlags:.* dc ", maps.read(), re.M)
own, statuses, over = np.zeros(1_500_000, "float32"), [], threading.Event()
(forker := threading.Thread(target=fork_until, args=(over, own))).start()
step = 0
while kps.push_pull(np.int32(min(step, len(statuses))), op="min") < 10:
    own[:] = step = step + 1
    assert (kps.push_pull(own, op="sum") == step * kps.size()).all()
over.set()
forker.join()
assert set(statuses) == {0}, statuses
if not (child := os.fork()):
    sys.exit()  # By way of the libraries' destructors.
assert os.waitpid(child, 0)[1] == 0
if not os.fork():
    signal.pause()
print("forked")
while True:
    assert (kps.push_pull(own, op="sum") == step * kps.size()).all()
    time.sleep(0.01)
