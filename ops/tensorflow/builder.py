"""What it takes to compile against the TensorFlow that is running."""

from pathlib import Path

import tensorflow as tf

from kps.ops.builder import Target

# Separate libraries, so that a change in XLA's headers cannot break training without XLA.
PARTS = {"kernels": "ops", "xla": "XLA calls"}
if tf.test.is_built_with_cuda():
    PARTS["gpu"] = "GPU ops"


def target() -> Target:
    names = ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2")
    files = [file for name in names if (file := Path(tf.sysconfig.get_lib(), name)).exists()]
    # One commit may be built with other options or dependencies, and that shows in the sizes.
    sizes = [file.stat().st_size for file in files]
    return Target(
        f"TensorFlow {tf.__version__}",
        f"tf{tf.__version__}",
        Path(__file__).parent / "csrc",
        tf.sysconfig.get_compile_flags(),
        [tf.version.GIT_VERSION, sorted(tf.sysconfig.get_build_info().items()), sizes],
        [file.name for file in files],
    )


def built(part: str, cache_dir: Path) -> Path:
    """The library for one of `PARTS`: shipped, cached, or else compiled now."""
    return target().built(part, PARTS[part], cache_dir)
