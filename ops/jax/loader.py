"""Loads the compiled FFI calls into JAX, once."""

import ctypes
import functools
from pathlib import Path

import jax

from kps.engine import library
from kps.errors import ConfigError
from kps.ops.jax import builder
from kps.runtime import session

CALLS = {
    "cpu": ("kps_start", "kps_wait", "kps_exchange", "kps_tables"),
    "CUDA": ("kps_gpu_start", "kps_gpu_wait"),
}


@functools.cache
def load() -> Path:
    library.load()  # The calls link to the engine by name, not by path.
    path = builder.built("calls", session.settings().cache_dir)
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise ConfigError(
            f"{error}\n  If it was built on another system, delete it. If that file system forbids "
            "running code, set KPS_CACHE_DIR to another."
        ) from None
    for platform, names in CALLS.items():
        for name in names:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(loaded[f"{name}_call"]), platform)
    return path
