"""Gives a worker the GPU of its local rank in every framework, unless the script chooses one.

A framework is pinned in `kps.init()` or when the script imports it, whichever comes later. In
TensorFlow the choice then waits until its runtime starts. Until then the script sees every GPU, and
may index their list by `local_rank()`. `kps.collectives.gpu_check` compares the outcome between
the workers.
"""

import functools
import importlib
import os
from typing import Any

from kps.engine import gpus
from kps.errors import ConfigError
from kps.log import logger
from kps.runtime import imports


def arrange(local_rank: int, local_size: int) -> None:
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # As nvidia-smi counts.
    # JAX would take three quarters of the memory, whatever NCCL and other workers need.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for name, pin in {"tensorflow": _pin_tensorflow, "torch": _pin_torch, "jax": _pin_jax}.items():
        imports.once_imported(name, "pinning", functools.partial(pin, local_rank, local_size))


def _pin_torch(local_rank: int, local_size: int) -> None:
    cuda = importlib.import_module("torch").cuda
    if not (count := cuda.device_count()) or not cuda.is_available():
        return
    # That CUDA is initialised shows no choice: asking for a GPU's name initialises it too.
    if cuda.is_initialized() and cuda.current_device() != 0:
        return
    own = _own(count, local_rank, local_size)
    if own != 0 and cuda.is_initialized() and cuda.memory_allocated(0):
        raise _too_late("PyTorch has tensors on GPU 0")
    cuda.set_device(own)


def _pin_jax(local_rank: int, local_size: int) -> None:
    jax, visible = importlib.import_module("jax"), "jax_cuda_visible_devices"
    if jax.config.values[visible] != "all" or jax.config.jax_default_device is not None:
        return
    if not importlib.import_module("jax._src.xla_bridge").backends_are_initialized():
        if count := gpus.count():
            jax.config.update(visible, str(_own(count, local_rank, local_size)))
        return
    # JAX has read which GPUs are visible, and will not read it again.
    found = [device for device in jax.local_devices() if device.platform == "gpu"]
    if found and (own := _own(len(found), local_rank, local_size)) != 0:
        if jax.live_arrays():
            raise _too_late("JAX has arrays on GPU 0")
        jax.config.update("jax_default_device", found[own])


def _pin_tensorflow(local_rank: int, local_size: int) -> None:
    context = importlib.import_module("tensorflow.python.eager.context").context()
    pin_at_start(context, local_rank, local_size)


def pin_at_start(context: Any, local_rank: int, local_size: int) -> None:
    """`context` is TensorFlow's, which has no public hook for its start."""
    if context._initialized:
        if local_size > 1 and len(context.get_visible_devices("GPU")) > 1:
            raise _too_late("TensorFlow has started on all GPUs")
        return

    def start() -> None:
        vars(context).pop("ensure_initialized", None)
        _pin(context, local_rank, local_size)
        context.ensure_initialized()

    vars(context)["ensure_initialized"] = start


def _pin(context: Any, local_rank: int, local_size: int) -> None:
    found = context.list_physical_devices("GPU")
    divided = any(map(context.get_logical_device_configuration, found))
    if not found or divided or context.get_visible_devices("GPU") != found:
        return
    own = found[_own(len(found), local_rank, local_size)]
    context.set_visible_devices([own], "GPU")
    # It would otherwise take all the memory, and leave none for NCCL or for another worker.
    if local_size > 1 and context.get_memory_growth(own) is None:
        context.set_memory_growth(own, True)


@functools.cache  # So that several frameworks give one warning.
def _own(count: int, local_rank: int, local_size: int) -> int:
    if local_rank == 0 and local_size < count:
        logger.warning(
            "This host has %d GPUs and %d worker(s), so some stay idle. Start a worker for each.",
            count,
            local_size,
        )
    return local_rank % count


def _too_late(state: str) -> ConfigError:
    return ConfigError(
        f"{state} already, so this worker cannot be given a GPU of its own.\n  Call kps.init() "
        "before making any tensor, dataset or model, or give each worker one GPU with "
        "CUDA_VISIBLE_DEVICES."
    )
