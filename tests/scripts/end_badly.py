"""One worker ends badly. The arguments are its index, where that happens, and how."""

import os
import signal
import sys
import time

import kps
from kps.runtime import session


class Unlanded:
    def land(self):
        raise kps.MismatchError("They have drifted.") if how == "drift" else OSError("disk full")


def has_failures(membership):
    return any(record.error for record in membership.status.ended)


def reach(place):
    if (index, place) != (int(victim), where):
        return
    if how in ("drift", "break"):
        session.current().unfinished.add(unlanded)
    elif how == "raise":
        raise OSError("disk full")
    elif how == "preempt":
        signal.raise_signal(signal.SIGTERM)
    elif how == "hang":
        time.sleep(200)
    else:
        raise SystemExit(int(how))


victim, where, how = sys.argv[1:4]
index, unlanded = kps.ClusterResolver.from_env().task_id, Unlanded()
if how == "preempt":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
reach("before init")
kps.init()
kps.barrier()
if "after a loss" in sys.argv:
    if index == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    kps.barrier()
if "lingers" in sys.argv and index == int(victim):  # Until the others' failure has reached it.
    job, close = session.current(), session.current()._close
    job._close = lambda: [job.presence.watch(has_failures, 60), close()]
reach("before a barrier")
kps.barrier()
print("PASSED")
reach("at the end")
