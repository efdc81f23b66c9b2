"""A process's share of the cores, under made-up bindings and cgroups."""

import os

import pytest

from kps.runtime import cores


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(allowed, cgroups="0::/", files=(), masks=""):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
        monkeypatch.setenv("SLURM_CPU_BIND_LIST", masks)
        monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
        for name, text in {"own": cgroups, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return set_up


def test_cores_that_all_may_use_are_divided(machine):
    machine(32)
    assert [cores.share(count) for count in (1, 4, 5, 64)] == [32, 8, 6, 1]


def test_cores_that_srun_has_divided_are_not_divided_again(machine):
    machine(8, masks="0x000000FF,0x0000FF00,0x00FF0000,0xFF000000")
    assert cores.share(4) == 8
    assert cores.share(8) == 4  # Each task has two slots.
    assert cores.share(2, children=True) == 4
    machine(16, masks="0x0000FFFF,0xFFFF0000,0x0000FFFF,0xFFFF0000")  # Two tasks to a socket.
    assert cores.share(4) == 8


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "800000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/own", {"pod/cpu.max": "400000 100000", "pod/own/cpu.max": "max 100000"}, 2),
        (
            "4:cpu,cpuacct:/docker/a\n3:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "600000", "cpu/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_the_smallest_quota_counts(machine, cgroups, files, expected):
    machine(64, cgroups, files)
    assert cores.share(2) == cores.share(2, children=True) == expected
