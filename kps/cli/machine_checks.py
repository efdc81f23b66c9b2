"""The checks of `kps doctor` that concern one machine.

Whatever imports a framework runs in a child process, since a bad installation may crash there.
"""

import importlib.metadata
import importlib.util
import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kps import config
from kps.engine import gpus, library
from kps.errors import KpsError
from kps.ops import builder, compiler
from kps.version import VERSION

_TENSORFLOW = ((2, 16), (2, 22))
_LEAST_KERAS = (3, 8)
_CHILD_SECONDS = 900
_LAUNCH_VARIABLES = (
    "TF_CONFIG",
    "DMLC_",
    "OMPI_",
    "SLURM_",
    "KPS_DATA_PORT",
    "KPS_TIMELINE",
    config.LAUNCHER_PREFIX,
)

_FACTS = """
import json, keras, tensorflow as tf
build, backend = tf.sysconfig.get_build_info(), keras.backend.backend()
print(json.dumps([tf.__version__, build, keras.__version__, backend]))
"""
_KERAS = "import json, keras; print(json.dumps([keras.__version__, keras.backend.backend()]))"
_ON_GPU = """
import tensorflow as tf
tf.config.set_soft_device_placement(False)
assert tf.config.list_physical_devices("GPU"), "TensorFlow does not see it"
with tf.device("GPU:0"):
    assert float(tf.reduce_sum(tf.ones((8, 8)) @ tf.ones((8, 8)))) == 512
"""
_GPU_PATH = """
import os, kps
from kps.ops.tensorflow import gpu_check
os.dup2(1, 2)
kps.init(log_level="warning")
print(gpu_check.support())
kps.barrier()
"""
_WITH_IO = """
import tensorflow as tf, tensorflow_io
assert "s3" in tf.io.gfile.get_registered_schemes(), "its libraries do not load"
"""
_PUSH_PULL = """
import kps, tensorflow as tf
kps.init()
tf.config.set_visible_devices([], "GPU")
total = tf.function(lambda: kps.push_pull(tf.fill([1 << 20], kps.rank() + 1.0), op="sum"))()
assert (total.numpy() == 3).all(), "the sum was wrong"
"""
_ON_JAX = """
import jax, kps
kps.init()
total = jax.jit(lambda x: kps.push_pull(x, op="sum"))(jax.numpy.full(1 << 20, kps.rank() + 1.0))
assert (total == 3).all(), "the sum was wrong"
print("RIGHT", jax.__version__, total.device.platform)
"""
_ON_TORCH = """
import torch, kps
kps.init()
device = "cuda" if torch.cuda.is_available() else "cpu"
total = kps.push_pull(torch.full([1 << 20], kps.rank() + 1.0, device=device), op="sum")
assert (total == 3).all(), "the sum was wrong"
print("RIGHT", torch.__version__, device)
"""
_OTHERS = {"jax": ("JAX", _ON_JAX), "torch": ("PyTorch", _ON_TORCH)}


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # "ok", "skip", "warn" or "FAIL".
    detail: str
    fix: str = ""

    @classmethod
    def of_error(cls, name: str, error: object) -> "Check":
        """The last line of a kps error is its advice."""
        *lines, advice = (line.strip() for line in str(error).splitlines())
        return cls(name, "FAIL", " ".join(lines) or advice, advice if lines else "")


def run(trains: bool) -> Iterator[Check]:
    yield Check("Python", "ok", f"{platform.python_version()} at {sys.executable}.")
    try:
        library.load()
        yield Check("engine", "ok", f"kps {VERSION}.")
    except KpsError as error:
        yield Check.of_error("engine", error)
    if not trains:
        yield Check("TensorFlow", "skip", "this task needs none.")
        return
    others = [name for name in _OTHERS if importlib.util.find_spec(name)]
    if others and not importlib.util.find_spec("tensorflow"):
        yield Check("TensorFlow", "skip", "not installed.")
        yield _keras_on(others)
    else:
        yield from _tensorflow()
    for name in others:
        yield _other(name)


def _keras_on(others: list[str]) -> Check:
    """Keras asks for TensorFlow unless it is told otherwise."""
    if not importlib.util.find_spec("keras"):
        return Check("Keras", "skip", "not installed.")
    output, problem = _python("-c", _KERAS)
    if problem:
        fix = " or ".join(f"KERAS_BACKEND={name}" for name in others)
        return Check("Keras", "FAIL", f"`import keras` fails: {problem}", f"Set {fix}.")
    version, backend = json.loads(output.splitlines()[-1])
    return judge_keras(version, backend, "")


def _other(name: str) -> Check:
    """It also builds what that framework needs, and checks its GPU path if there is one."""
    title, code = _OTHERS[name]
    output, problem = _python("-m", "kps", "run", "-n", "2", sys.executable, "-P", "-c", code)
    if problem:
        return Check(
            title, "FAIL", problem, "Run `kps build`, or your script, for the whole error."
        )
    version, device = re.findall(r"RIGHT (\S+) (\S+)", output)[0]
    return Check(title, "ok", f"{version}. 2 workers got the right sum on {device}.")


def _tensorflow() -> Iterator[Check]:
    output, problem = _python("-c", _FACTS)
    if missing := re.search(r"No module named '(jax|torch)'", problem):
        fix = f"Install {missing[1]}, or set KERAS_BACKEND=tensorflow."
        yield Check("Keras", "FAIL", f"`import keras` fails: {problem}", fix)
        return
    if problem:
        yield Check(
            "TensorFlow", "FAIL", problem, "pip install 'tensorflow>=2.16,<2.23' 'keras>=3.8'"
        )
        return
    tensorflow, build, keras, backend = json.loads(output.splitlines()[-1])
    yield judge_tensorflow(tensorflow)
    yield judge_keras(keras, backend, tensorflow)
    ops = _ops()
    yield _compiler(ops)
    yield ops
    gpu = _gpu(build)
    yield gpu
    if gpu.status == ops.status == "ok":
        yield _gpu_path()
    yield _tensorflow_io(tensorflow)
    if ops.status == "ok":
        _, problem = _python("-m", "kps", "run", "-n", "2", sys.executable, "-P", "-c", _PUSH_PULL)
        fix = problem and "Run `kps run -n 2 kps bench` to see the whole error."
        yield Check(
            "push-pull on this machine",
            "FAIL" if problem else "ok",
            problem or "2 workers got the right sum.",
            fix,
        )


def judge_tensorflow(version: str) -> Check:
    if _TENSORFLOW[0] <= _numbers(version) <= _TENSORFLOW[1]:
        return Check("TensorFlow", "ok", f"{version}.")
    status = "FAIL" if _numbers(version) < _TENSORFLOW[0] else "warn"
    return Check(
        "TensorFlow", status, f"{version} is not tested.", "pip install 'tensorflow>=2.16,<2.23'"
    )


def judge_keras(version: str, backend: str, tensorflow: str) -> Check:
    if _numbers(version) < _LEAST_KERAS:
        return Check("Keras", "FAIL", f"{version} is too old.", "pip install 'keras>=3.8'")
    if backend != "tensorflow" and (backend not in _OTHERS or _numbers(version) < (3, 16)):
        fix = "Set KERAS_BACKEND=tensorflow. jax and torch need Keras 3.16 or later."
        return Check("Keras", "FAIL", f"{version} has the backend {backend}.", fix)
    if _numbers(tensorflow) == (2, 16) and _numbers(version) >= (3, 16):
        return Check(
            "Keras",
            "warn",
            f"{version} cannot save models on TensorFlow 2.16.",
            "pip install 'keras==3.8.*'",
        )
    return Check("Keras", "ok", f"{version}.")


def judge_gpu(driver: gpus.Driver | None, build: dict[str, Any]) -> Check:
    if driver and driver.error:
        fix = "Check `nvidia-smi` on the host. After a driver update, reboot."
        return Check("GPU", "FAIL", f"the driver does not start (CUDA error {driver.error}).", fix)
    if not driver or not driver.capabilities:
        return Check("GPU", "skip", "none is visible, so training runs on the CPU.")
    if not build.get("is_cuda_build"):
        return Check(
            "GPU",
            "warn",
            "this TensorFlow has no GPU support.",
            "pip install 'tensorflow[and-cuda]'",
        )
    needed = _numbers(str(build.get("cuda_version") or _cuda_requirement()))
    supports = "the driver supports CUDA {}.{}".format(*driver.cuda)
    if needed and driver.cuda[0] < needed[0]:
        detail = f"{supports}, but TensorFlow needs CUDA {needed[0]}."
        return Check("GPU", "FAIL", detail, "Update the host's NVIDIA driver.")
    # sm_86 is machine code for 8.6 and later 8.x; compute_86 is also compiled for any later GPU.
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", str(build.get("cuda_compute_capabilities")))
    for gpu in driver.capabilities:
        fits = (
            (int(a), int(b)) <= gpu and (kind == "compute" or int(a) == gpu[0])
            for kind, a, b in targets
        )
        if targets and not any(fits):
            detail = "this TensorFlow has no code for compute capability {}.{}.".format(*gpu)
            return Check("GPU", "FAIL", detail, "Install a TensorFlow built for that GPU.")
    return Check("GPU", "ok", f"{len(driver.capabilities)} visible, and {supports}.")


def _gpu(build: dict[str, Any]) -> Check:
    check = judge_gpu(gpus.driver(), build)
    if check.status == "ok" and (problem := _python("-c", _ON_GPU)[1]):
        return Check(
            "GPU", "FAIL", problem, "pip install 'tensorflow[and-cuda]', for its CUDA libraries."
        )
    return check


def _gpu_path() -> Check:
    count = gpus.count()
    command = ("-m", "kps", "run", "-n", str(max(2, count)), sys.executable, "-P", "-c", _GPU_PATH)
    return judge_gpu_path(*_python(*command), count)


def judge_gpu_path(output: str, problem: str, count: int) -> Check:
    """From what the workers of a job on this machine said in their check of it."""
    name, said = "GPU path", re.findall(r"\] +kps: (.*)", output)
    # With one GPU, the two workers have to share it.
    warnings = [line for line in said if count > 1 or "share a GPU" not in line]
    if problem or "kernels=True" not in output:
        fix = "pip install 'tensorflow[and-cuda]', and check `nvidia-smi`."
        return Check(name, "FAIL", next(iter(warnings), problem or "it was not taken."), fix)
    if warnings:
        return Check(name, "warn", warnings[0], "None is needed, but training is slower.")
    return Check(name, "ok", f"the known answer came out right on {count} GPU(s).")


def _cuda_requirement() -> str:
    """Newer builds say which CUDA they need only through the packages that they ask for."""
    for package in importlib.metadata.distributions(name="tensorflow"):
        if found := re.search(
            r"nvidia-cuda-runtime[\w-]*\W.*?[>=]=(\d+\.\d+)", " ".join(package.requires or ())
        ):
            return found[1]
    return ""


def _compiler(ops: Check) -> Check:
    if ops.detail.startswith(str(builder.SHIPPED)):
        return Check("compiler", "skip", "the wheel has the ops for this TensorFlow.")
    try:
        return Check("compiler", "ok", f"{' '.join(compiler.find())}.")
    except KpsError as error:
        check = Check.of_error("compiler", error)
        return check if ops.status != "ok" else Check(check.name, "warn", check.detail, check.fix)


def _ops() -> Check:
    output, problem = _python("-m", "kps", "build")
    if problem:
        return Check("ops", "FAIL", problem, "Run `kps build` to see the whole error.")
    return Check("ops", "ok", f"{output.splitlines()[0]}.")


def _tensorflow_io(tensorflow: str) -> Check:
    if not importlib.util.find_spec("tensorflow_io"):
        return Check(
            "tensorflow-io", "skip", "not installed; only s3:// and similar paths need it."
        )
    if problem := _python("-c", _WITH_IO)[1]:
        fix = "It loads only on TensorFlow 2.16. Uninstall it, and read remote files with fsspec."
        return Check("tensorflow-io", "warn", f"on TensorFlow {tensorflow}, {problem}", fix)
    return Check("tensorflow-io", "ok", "its file systems load.")


def _python(*arguments: str) -> tuple[str, str]:
    """Its output, and what went wrong if anything did."""
    outside = {k: v for k, v in config.environment().items() if not k.startswith(_LAUNCH_VARIABLES)}
    if "rdma" in outside.get("KPS_TRANSPORT", "").lower():  # It has a check of its own.
        del outside["KPS_TRANSPORT"]
    try:
        done = subprocess.run(
            [sys.executable, "-P", *arguments],
            env=outside,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_CHILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return "", f"it did not finish in {_CHILD_SECONDS} s."
    if not done.returncode:
        return done.stdout, ""
    errors = re.findall(r"[\w.]*Error: .*", done.stderr)
    return "", errors[-1].rstrip(
        "."
    ) + "." if errors else f"it ended with status {done.returncode}."


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
