"""Finds NVIDIA's libraries for the engine, without starting any of them."""

import ctypes.util
import importlib.util
import os
import sys
from pathlib import Path

from kps import config
from kps.engine import library
from kps.engine.engine import to_exception
from kps.engine.library import CError

_DRIVER_FILES = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg")  # The last is WSL's.
_MAPS = Path("/proc/self/maps")
_opened: int | None = None


def may_have_gpu() -> bool:
    return not _is_hidden() and any(Path(name).exists() for name in _DRIVER_FILES)


def lacks_its_gpu() -> bool:
    """Whether this is a container for GPUs that was started without them."""
    asked = config.environment().get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "none", "void")
    return asked and not _is_hidden() and not may_have_gpu()


def _is_hidden() -> bool:
    return config.environment().get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1")


def libraries() -> tuple[str, str]:
    """The CUDA runtime and NCCL: those that a framework has loaded, a wheel's, or the system's."""
    spec = importlib.util.find_spec("nvidia")
    roots = list(spec.submodule_search_locations or ()) if spec else []
    loaded = [Path(line.split(maxsplit=5)[-1]) for line in _MAPS.read_text().splitlines()]

    def find(stem: str, *versions: int) -> str:
        names = [f"{stem}.so.{version}" for version in versions]
        paths = [path for path in loaded if path.name.startswith(tuple(names))]
        paths += [p for name in names for root in roots for p in Path(root).glob(f"*/lib/{name}")]
        return str(paths[0]) if paths else ctypes.util.find_library(stem[3:]) or names[0]

    return find("libcudart", 12, 13), find("libnccl", 2)


def open_gpu(ordinal: int) -> None:
    """Only the first call that succeeds has an effect."""
    global _opened
    _keep_nccl_on_loopback()
    error = CError()
    if library.load().kps_gpu_open(*(path.encode() for path in libraries()), ordinal, error):
        raise to_exception(error)
    _opened = ordinal if _opened is None else _opened


def _keep_nccl_on_loopback() -> None:
    """kps uses NCCL only within a host, and NCCL's sockets let anyone in who can reach them."""
    # NCCL chooses its interface once in a process, and the script's own group may span hosts.
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized() and "nccl" in group.get_backend():
        return
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    os.environ.pop("NCCL_COMM_ID", None)  # An address that would take the interface's place.


def opened() -> int | None:
    """The one GPU whose memory the engine can use."""
    return _opened
