"""Building and caching the ops."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from harness.tasks import KPS, script

import kps
from kps.ops import cache
from kps.ops.tensorflow import builder

EXCHANGE = script("exchange_a_tensor")


def write(path):
    path.write_bytes(b"library")


@pytest.mark.core
def test_workers_that_start_together_build_once_and_the_next_run_needs_no_compiler(site, tmp_path):
    run = [*KPS, "run", "-n", 2, *EXCHANGE]
    output = site.start(run, KPS_CACHE_DIR=tmp_path / "cache").succeeds()
    assert (output.count("Building the ops"), output.count("MEAN 0.5")) == (1, 2)
    shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    output = site.start(run, KPS_CACHE_DIR=tmp_path / "copy", CXX="absent").succeeds()
    assert (output.count("Building"), output.count("MEAN 0.5")) == (0, 2)


def test_kps_build_repairs_a_truncated_library(site, tmp_path):
    for part in builder.PARTS:
        library = builder.built(part, kps.config.Settings.load().cache_dir)
        for file in (library, library.with_suffix(".sha256")):
            shutil.copy(file, tmp_path)
    os.truncate(tmp_path / library.name, 5000)
    output = site.start([*KPS, "build"], KPS_CACHE_DIR=tmp_path).succeeds()
    assert "is damaged" in output and output.count("Building") == 1
    assert (tmp_path / library.name).stat().st_size > 5000


@pytest.mark.parametrize(
    ("variable", "value", "mention"),
    [
        ("PATH", "", "apt-get install g++"),
        ("CXX", "absent++", "'absent++'"),
        ("CXX", "false", "C++17"),
    ],
)
def test_missing_or_broken_compiler(monkeypatch, tmp_path, variable, value, mention):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(kps.ConfigError) as caught:
        builder.built("kernels", tmp_path)
    assert mention in str(caught.value)
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]


def test_cache_that_cannot_be_written(monkeypatch, tmp_path, capsys):
    unwritable = Path("/proc/kps")  # Also for root.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    library = cache.cached(unwritable, "ops.so", write)
    assert library.parent.parent == tmp_path and "KPS_CACHE_DIR" in capsys.readouterr().err

    library.parent.chmod(0o777)
    with pytest.raises(kps.ConfigError, match=r"others can write to .*\n.*KPS_CACHE_DIR"):
        cache.cached(unwritable, "ops.so", write)


@pytest.mark.parametrize("part", ["above/cache/ops.so", "above/cache", "above"])
@pytest.mark.parametrize("opening", ["mode", "group", "owner"])
def test_nothing_is_loaded_that_another_user_could_have_written(
    monkeypatch, tmp_path, need, part, opening
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shared, path = tmp_path / "above" / "cache", tmp_path / part
    planted = cache.cached(shared, "ops.so", lambda path: path.write_bytes(b"planted"))
    assert cache.cached(shared, "ops.so", write) == planted
    if opening != "mode":
        need(not os.geteuid(), "root")
        os.chown(path, *((12345, -1) if opening == "owner" else (-1, 12345)))
    path.chmod({"mode": 0o757, "group": 0o775, "owner": 0o755}[opening])
    assert cache.cached(shared, "ops.so", write).read_bytes() == b"library"


def test_wait_for_another_builder_has_a_deadline(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "BUILD_SECONDS", 0.1)
    with pytest.raises(kps.DeadlineError, match=r"ops\.lock"):
        cache.cached(tmp_path, "ops.so", lambda _: cache.cached(tmp_path, "ops.so", write))
