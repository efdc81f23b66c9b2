"""Which GPU a worker gets. TensorFlow's real context is given a made-up list of devices."""

import importlib.util
from pathlib import Path

import pytest
from harness.tasks import script
from tensorflow.python.eager.context import Context, LogicalDeviceConfiguration, PhysicalDevice

import kps
from kps.runtime import pinning

GPUS = [PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(4)]


class WithGpus(Context):
    def __init__(self):
        super().__init__()
        self.list_physical_devices()
        self._physical_devices += GPUS
        self._visible_device_list += GPUS
        self._memory_growth_map = dict.fromkeys(GPUS)

    def ensure_initialized(self):
        options = self.config.gpu_options
        self.started_with = (options.visible_device_list, options.allow_growth)


def started_with(local_rank, local_size, before=lambda _: None, after=lambda _: None):
    context = WithGpus()
    before(context)
    pinning.pin_at_start(context, local_rank, local_size)
    after(context)
    context.ensure_initialized()
    return context.started_with


def test_local_rank_decides_and_room_is_left_for_nccl():
    assert started_with(0, 1) == ("0", False)
    assert started_with(2, 4) == ("2", True)
    assert started_with(5, 8) == ("1", True)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("choose", "visible"),
    [
        (lambda c: c.set_visible_devices(c.list_physical_devices("GPU")[3], "GPU"), "3"),
        (lambda c: c.set_visible_devices([], "GPU"), ""),
        (
            lambda c: [
                c.set_logical_device_configuration(g, [LogicalDeviceConfiguration(64)])
                for g in GPUS
            ],
            "0,1,2,3",
        ),
    ],
)
def test_the_scripts_choice_stands(when, choose, visible):
    assert started_with(1, 4, **{when: choose})[0] == visible


def test_tensorflow_that_has_started_on_all_gpus_is_refused():
    context = WithGpus()
    context._initialized = True
    pinning.pin_at_start(context, 0, 1)
    with pytest.raises(kps.ConfigError, match=r"Call kps\.init\(\) before"):
        pinning.pin_at_start(context, 1, 2)


@pytest.mark.parametrize(
    ("order", "devices"),
    [
        ("import init", [0, 1]),
        ("init import", [0, 1]),
        ("import ask init", [0, 1]),
        ("import choose init", [3, 2]),
        ("import allocate init", [0, None]),
    ],
)
def test_torch_is_pinned_in_any_order_or_refused(site, order, devices):
    tasks = site.job(site.cluster(worker=2), script("pin_torch", *order.split()))
    if None in devices:
        tasks["worker 1"].fails("PyTorch has tensors on GPU 0", "Call kps.init() before")
        return
    for task, device in zip(tasks.values(), devices, strict=True):
        assert f"DEVICE {device}" in task.succeeds()


def test_launch_pins_a_framework_that_only_its_function_imports(site):
    output = site.start(script("pin_torch", "launch"), CUDA_VISIBLE_DEVICES="0,1,2,3").succeeds()
    assert "DEVICES [0, 1]" in output


def test_nvidias_own_nccl_listens_only_on_loopback(site, need):
    need(importlib.util.find_spec("nvidia"), "the cuda-headers extra")
    output = site.start(script("start_nccl"), NCCL_SOCKET_IFNAME="^lo").succeeds()
    assert "LISTENS ['127.0.0.1']" in output


def test_init_pins_a_worker_when_its_runtime_starts_and_never_a_ps_task(site):
    code = script("pin_at_start")
    tasks = site.job(site.cluster(worker=2, ps=1), code, KERAS_BACKEND="jax")  # Beside another.
    output = tasks["worker 1"].succeeds()
    assert "IMPORTED set()" in output
    assert output.index("CHOSEN") < output.index("PINNED (1, 2)") < output.index("MEAN 0.5")
    assert "through the host" not in output
    assert "TENSORFLOW False" in tasks["ps 0"].succeeds()


@pytest.mark.parametrize(
    ("asked", "visible", "warnings"), [("all", "0", 1), ("all", "-1", 0), ("void", "0", 0)]
)
def test_container_that_was_started_without_its_gpu_says_so(site, asked, visible, warnings):
    if Path("/dev/nvidiactl").exists():
        pytest.skip("Needs a machine with no GPU.")
    env = {"NVIDIA_VISIBLE_DEVICES": asked, "CUDA_VISIBLE_DEVICES": visible}
    tasks = site.job(site.cluster(worker=2), script("only_init"), **env)
    assert sum("--gpus all" in task.succeeds() for task in tasks.values()) == warnings
