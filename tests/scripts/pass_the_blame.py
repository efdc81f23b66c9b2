"""Each worker blames the one that the first argument names. Worker 2 speaks and exits first."""

import sys
import time
from pathlib import Path

import kps
from kps.runtime import launcher


def wait_for(*workers):
    while not all(Path(sys.argv[2], str(each)).exists() for each in workers):
        time.sleep(0.01)


index = kps.ClusterResolver.from_env().task_id
if index != 2:
    wait_for(2)
launcher.blame(f"worker {index}", f"worker {sys.argv[1][index]}")
Path(sys.argv[2], str(index)).touch()
wait_for(0, 1)
time.sleep(0 if index == 2 else 2)
sys.exit(10 + index)
