"""What NVIDIA's driver says about this machine, without a framework."""

import ctypes
from dataclasses import dataclass, field

from kps import config

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]  # The newest CUDA that it supports.
    error: int  # Of cuInit.
    capabilities: list[tuple[int, int]]  # Of each GPU that this process may use.
    uuids: list[str] = field(default_factory=list)  # Of the same GPUs, in CUDA's order.


def driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def read(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        cuda[function](ctypes.byref(value), *arguments)
        return value.value

    def uuid_of(device: int) -> str:
        value = ctypes.create_string_buffer(16)
        cuda.cuDeviceGetUuid(value, device)
        return value.raw.hex()

    error, version = cuda.cuInit(0), read("cuDriverGetVersion")
    devices = [read("cuDeviceGet", i) for i in range(0 if error else read("cuDeviceGetCount"))]
    capabilities = [
        (read("cuDeviceGetAttribute", _MAJOR, device), read("cuDeviceGetAttribute", _MINOR, device))
        for device in devices
    ]
    newest, error = (version // 1000, version % 1000 // 10), 0 if error == _NO_DEVICE else error
    return Driver(newest, error, capabilities, list(map(uuid_of, devices)))


def count() -> int:
    found = driver()
    return len(found.capabilities) if found else 0


def uuids() -> list[str]:
    found = driver()
    return found.uuids if found else []


def listed_in(variable: str) -> int:
    """How many GPUs a variable lists. Zero if it lists none, or says `all`."""
    entries = config.untyped(config.environment().get(variable, "")).lower().split(",")
    return sum(entry.strip() not in ("", "all", "none", "void") for entry in entries)
