"""What can be checked of the GPU code without running it."""

import importlib.util
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf
from harness import double, gpu
from harness.tasks import script
from tensorflow.python.framework import kernels

from kps.cli.machine_checks import judge_gpu_path
from kps.engine import library, nvidia
from kps.ops.tensorflow import builder

pytestmark = pytest.mark.skipif(
    "gpu" not in builder.PARTS, reason="Needs a CUDA build of TensorFlow."
)


@pytest.fixture
def nvidia_packages(need):
    need(importlib.util.find_spec("nvidia"), "the cuda-headers extra")
    return [Path(path).parents[1] for path in nvidia.libraries()]


@pytest.mark.core
def test_kernels_are_registered_for_the_gpu_and_for_xla_on_it():
    is_registered = gpu.on_cpu().is_registered
    for op, on_host in (("KpsGpuStart", {"handle"}), ("KpsGpuWait", {"handle", "done"})):
        found = kernels.get_registered_kernels_for_op(op).kernel
        assert [set(k.host_memory_arg) for k in found if k.device_type == "GPU"] == [on_host]
    names = (b"kps_gpu_start", b"kps_gpu_wait", b"kps_xla_start")
    assert [is_registered(name, b"CUDA") & 1 for name in names] == [1, 1, 0]


def test_declarations_agree_with_nvidias_headers(nvidia_packages):
    cuda = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda")
    nccl = nvidia_packages[1] / "include"
    folders = (cuda / "include", cuda / "libcudacxx/include", nccl, library.INCLUDE_DIR)
    includes = [f"-I{folder}" for folder in folders]
    subprocess.run(
        ["g++", "-std=c++17", "-fsyntax-only", *includes, double.SOURCES / "headers.cc"], check=True
    )


def test_double_notices_when_the_thread_of_nccls_first_collective_ends(site):
    """Every test that uses its NCCL therefore checks that the engine keeps that thread."""
    site.start(script("outlive_nccl_thread", double.double()._name)).fails("has ended before it")


def test_nvidias_own_runtime_loads_and_says_why_it_has_no_gpu(site, nvidia_packages):
    site.start(script("open_gpu")).fails("cudaSetDevice failed on GPU 0")


@pytest.mark.parametrize(
    ("said", "count", "status"),
    [("", 2, "ok"), ("0, 1 share a GPU.", 1, "ok"), ("worker 1 has no NCCL.", 2, "warn")],
)
def test_doctors_verdict(said, count, status):
    output = f"[worker 0] kps: {said}\n" * bool(said) + "[worker 0] Support(kernels=True, xla=True)"
    assert judge_gpu_path(output, "", count).status == status
