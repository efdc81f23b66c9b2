"""Pins the real JAX as local rank 1 of 2. Its CPU devices stand in for two GPUs."""

import sys
from unittest import mock

import kps
from kps.engine import gpus
from kps.runtime import pinning

gpus.count = lambda: 2
if sys.argv[1] == "unimported":
    pinning.arrange(1, 2)
    import jax

    print("VISIBLE", jax.config.values["jax_cuda_visible_devices"])
    sys.exit()

import jax

jax.config.update("jax_num_cpu_devices", 2)
with mock.patch.object(type(jax.devices()[0]), "platform", "gpu"):
    array = jax.device_put(1.0)
    try:
        pinning.arrange(1, 2)
    except kps.ConfigError as error:
        print(error)
    del array
    pinning.arrange(1, 2)
print("DEVICE", jax.numpy.zeros(1).device.id)
