"""The choice between a wheel's ops and compiling. `make test-install` tries a real wheel."""

import ctypes
import dataclasses
import importlib.util
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tensorflow as tf

import kps
from kps.cli import machine_checks
from kps.engine import library
from kps.ops import builder, cache
from kps.ops.tensorflow import builder as tensorflow_builder


@pytest.fixture(autouse=True)
def ship(monkeypatch, tmp_path):
    """Ships an empty library, under the name that the cache would give it."""
    monkeypatch.setattr(builder, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setenv("CXX", "absent")
    builder.SHIPPED.mkdir()

    def ship(target, part):
        with monkeypatch.context() as patch:
            patch.setattr(cache, "cached", lambda _, name, build: builder.SHIPPED / name)
            (path := target.built(part, "ops", tmp_path)).touch()
        return path

    return ship


@pytest.fixture
def target(tmp_path):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc" / "part.cc").write_text('extern "C" int answer() { return ANSWER; }')
    return builder.Target("Framework 1", "f1", tmp_path / "csrc", ["-DANSWER=1", "-I/here"], "cpu")


def test_shipped_ops_need_no_compiler_and_no_cache_wherever_the_framework_lies(
    ship, target, tmp_path
):
    shipped = ship(target, "part")
    moved = dataclasses.replace(target, flags=["-DANSWER=1", "-I/there"])
    assert moved.built("part", "ops", tmp_path / "cache") == shipped
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("change", [{"tag": "f2"}, {"facts": "cuda"}, {"flags": ["-DANSWER=2"]}])
def test_another_abi_is_compiled_for(ship, target, tmp_path, monkeypatch, change):
    ship(target, "part")
    other = dataclasses.replace(target, **change)
    with pytest.raises(kps.ConfigError, match=r"no ops .* Framework 1.*compiler.*\n.*SHIP"):
        other.built("part", "ops", tmp_path / "cache")
    monkeypatch.delenv("CXX")
    built = other.built("part", "ops", tmp_path / "cache")
    library.load()
    assert ctypes.CDLL(str(built)).answer() == (2 if "flags" in change else 1)


@pytest.mark.parametrize("edited", ["csrc/part.cc", "shared/shim.h", "engine/kps.h"])
def test_shipped_ops_are_not_used_once_a_source_differs(
    ship, target, tmp_path, monkeypatch, edited
):
    monkeypatch.setattr(builder, "_SHARED", shutil.copytree(builder._SHARED, tmp_path / "shared"))
    engine = shutil.copytree(library.INCLUDE_DIR, tmp_path / "engine")
    monkeypatch.setattr(library, "INCLUDE_DIR", engine)
    assert ship(target, "part") == target.built("part", "ops", tmp_path / "cache")
    (tmp_path / edited).write_text((tmp_path / edited).read_text() + "\n")
    with pytest.raises(kps.ConfigError, match="compiler"):
        target.built("part", "ops", tmp_path / "cache")


@pytest.mark.parametrize("differing", ["release", "commit", "options", "libraries"])
def test_ops_are_for_one_build_of_tensorflow(ship, tmp_path, monkeypatch, differing):
    shipped = ship(tensorflow_builder.target(), "kernels")
    assert tensorflow_builder.built("kernels", tmp_path / "cache") == shipped
    for name in tensorflow_builder.target().libraries:
        (tmp_path / name).write_text("rebuilt")
    changes = {
        "release": (tf, "__version__", "2.99.0"),
        "commit": (tf.version, "GIT_VERSION", "v2.22.0-1-gabc"),
        "options": (tf.sysconfig, "get_build_info", lambda: {"is_rocm_build": True}),
        "libraries": (tf.sysconfig, "get_lib", lambda: str(tmp_path)),
    }
    monkeypatch.setattr(*changes[differing])
    with pytest.raises(kps.ConfigError, match="compiler"):
        tensorflow_builder.built("kernels", tmp_path / "cache")


def test_calls_are_for_every_jaxlib_with_the_same_ffi(ship, tmp_path, monkeypatch):
    def jaxlib(version, minor, rest=""):
        """The builder, on a stand-in for jaxlib that has only the FFI's header."""
        header = tmp_path / version / "include/xla/ffi/api/c_api.h"
        header.parent.mkdir(parents=True)
        header.write_text(f"#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR {minor}\n{rest}")
        fake = SimpleNamespace(__version__=version, __file__=tmp_path / version / "__init__.py")
        monkeypatch.setitem(sys.modules, "jaxlib", fake)
        source = Path(builder.__file__).parent / "jax" / "builder.py"
        spec = importlib.util.spec_from_file_location("jax_builder", source)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    shipped = ship(jaxlib("0.10.2", 3).target(), "calls")
    assert shipped.name.startswith("calls-jax-ffi0.3-")
    assert jaxlib("0.11.0", 3).built("calls", tmp_path / "cache") == shipped
    for other in (jaxlib("0.11.1", 4), jaxlib("0.11.2", 3, "struct Added;")):
        with pytest.raises(kps.ConfigError, match=r"jaxlib 0\.11.*compiler"):
            other.built("calls", tmp_path / "cache")


@pytest.mark.parametrize(("folder", "status"), [("shipped", "skip"), ("cache", "warn")])
def test_doctor_misses_a_compiler_only_if_the_ops_were_compiled(
    monkeypatch, tmp_path, folder, status
):
    monkeypatch.setattr(machine_checks, "_python", lambda *_: (f"{tmp_path}/{folder}/ops.so", ""))
    assert machine_checks._compiler(machine_checks._ops()).status == status
