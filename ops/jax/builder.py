"""What it takes to compile against the installed jaxlib. Only its headers are read."""

import re
from pathlib import Path

import jaxlib

from kps.ops.builder import Target

PARTS = {"calls": "FFI calls"}


def target() -> Target:
    include = Path(jaxlib.__file__).parent / "include"
    # The calls reach XLA only through this C header, so all releases that share it share them.
    header = (include / "xla/ffi/api/c_api.h").read_text()
    version = ".".join(re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
    sources = Path(__file__).parent / "csrc"
    title = f"jaxlib {jaxlib.__version__}"
    return Target(title, f"jax-ffi{version}", sources, [f"-I{include}"], header)


def built(part: str, cache_dir: Path) -> Path:
    """The library for one of `PARTS`: shipped, cached, or else compiled now."""
    return target().built(part, PARTS[part], cache_dir)
