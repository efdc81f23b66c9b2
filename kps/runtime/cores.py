"""How many cores a process may count on, given its binding and its cgroup's quota."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from kps import config

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def share(processes: int, *, children: bool = False) -> int:
    """Returns the cores that fall to one of several processes, and at least one.

    Args:
        processes: How many of the job's processes run on this machine.
        children: Whether they are children of this process, and so inherit its binding.
    """
    return share_within(limits(children), processes)


def limits(children: bool = False) -> tuple[int, int]:
    """Returns the cores that this process may run on, and those of the machine's tasks together."""
    own = len(os.sched_getaffinity(0))
    return own, min([own if children else max(own, _bound_by_srun()), *_quotas()])


def share_within(limits: tuple[int, int], processes: int) -> int:
    return max(1, min(limits[0], limits[1] // processes))


def _bound_by_srun() -> int:
    """Counts the cores in the masks that srun has given this machine's tasks, if it bound them."""
    union = 0
    for mask in config.environment().get("SLURM_CPU_BIND_LIST", "").split(","):
        if mask.startswith("0x"):
            union |= int(mask, 16)
    return union.bit_count()


def _quotas() -> Iterator[int]:
    """Yields the quota, in cores, of this process's cgroup and of each above it that has one."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = _CGROUP_ROOT, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # Version 1 of cgroups.
            root, files = _CGROUP_ROOT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own cgroup as the root, whatever the path says.
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            fields = " ".join(_read(root / group / name) for name in files).split()
            if fields and fields[0].isdigit():  # "max" and "-1" stand for no quota.
                yield math.ceil(int(fields[0]) / int(fields[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
