"""Whole jobs whose workers share the GPU that TEST_GPU names. Without one they use the CPU."""

import importlib.util
import os
import signal

import numpy as np
import pytest
from harness.tasks import script, warm_script

GPU = os.environ.get("TEST_GPU", "")


@pytest.fixture(params=["jax", "torch"])
def env(request, site):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"Needs {request.param}.")
    exact = {"NVIDIA_TF32_OVERRIDE": 0, "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    env = {"KERAS_BACKEND": request.param, "CUDA_VISIBLE_DEVICES": GPU} | exact
    if GPU and "gpu" not in site.start(script("fit_on_device", "device"), **env).succeeds().split():
        pytest.skip(f"This build of {request.param} has no GPU.")
    return env


def command_for(env, *arguments):
    is_loaded = not GPU and env["KERAS_BACKEND"] == os.environ.get("KERAS_BACKEND")
    return (warm_script if is_loaded else script)("fit_on_device", *arguments)


def fit(site, folder, workers, *arguments, **env):
    command = command_for(env, folder, *arguments)
    return list(site.job(site.cluster(worker=workers), command, **env).values())


def check_workers(tasks, folder):
    """Returns the weights that all of them have."""
    for task in tasks:
        assert f"WORKING WAYS {1 if GPU else None}" in task.succeeds()
    first, *others = (np.load(folder / f"{rank}.npy") for rank in range(len(tasks)))
    assert all(first.tobytes() == other.tobytes() for other in others)
    return first


def one_process(site, folder, env, *arguments):
    site.start(command_for(env, folder, *arguments), **env).succeeds()
    return np.load(folder / "plain.npy")


def test_fit_on_unequal_batches_is_like_one_process(site, tmp_path, env):
    ours = check_workers(fit(site, tmp_path, 2, **env), tmp_path)
    np.testing.assert_allclose(ours, one_process(site, tmp_path, env), atol=1e-5)


def test_killed_worker_is_named(site, tmp_path, env):
    survivor, killed = fit(site, tmp_path, 2, "kill", **env)
    assert killed.wait() == -signal.SIGKILL
    survivor.fails("PeerLostError", "worker 1")


def test_survivors_of_a_killed_worker_go_on_like_one_process(site, tmp_path, env):
    *survivors, killed = fit(site, tmp_path, 3, "kill", KPS_MIN_WORKERS=2, **env)
    assert killed.wait() == -signal.SIGKILL
    ours = check_workers(survivors, tmp_path)
    np.testing.assert_allclose(ours, one_process(site, tmp_path, env, "kill"), atol=1e-5)
