"""The first job regroups and loses every worker. The second loses one too, and then succeeds."""

import os
import signal
import sys
import time
from pathlib import Path

import kps

mark = Path(sys.argv[1])
index, is_second = kps.ClusterResolver.from_env().task_id, mark.exists()
if not is_second and mark.with_suffix(f".{index}").exists():
    while not mark.exists():  # A restart stays out of the first job.
        time.sleep(0.05)
    is_second = True
mark.with_suffix(f".{index}").touch()
kps.init()
kps.barrier()
if not is_second:
    for victim in (2, 1):
        if index == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        kps.barrier()
    mark.touch()
    os.kill(os.getpid(), signal.SIGKILL)
if index == 2 and "lose one more" in sys.argv and not mark.with_suffix(".lost").exists():
    mark.with_suffix(".lost").touch()
    os.kill(os.getpid(), signal.SIGKILL)
kps.barrier()
print("DONE")
