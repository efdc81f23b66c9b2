"""Load the ops for the installed frameworks, and compile now any that are missing."""

import argparse
import importlib.util

from kps.config import Settings
from kps.errors import ConfigError


def main(arguments: argparse.Namespace) -> int:
    settings = Settings.load()
    settings.configure_logging()
    found = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
    if not found:
        raise ConfigError("`kps build` needs TensorFlow, JAX or PyTorch, and none is installed.")
    if "tensorflow" in found:
        from kps.ops.tensorflow import builder, loader

        for part in builder.PARTS:
            loader.load(part)
            print(builder.built(part, settings.cache_dir))
    if "jax" in found:
        from kps.ops.jax.loader import load

        print(load())
    if "torch" in found:
        print("PyTorch needs no compiled ops")
    return 0
