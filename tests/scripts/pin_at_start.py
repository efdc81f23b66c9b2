import atexit
import sys

import kps
from kps.engine import nvidia
from kps.runtime import pinning

nvidia.may_have_gpu = lambda: True
pinning._pin = lambda context, *place: print("PINNED", place)
atexit.register(lambda: print("TENSORFLOW", "tensorflow" in sys.modules))
kps.init()
print("IMPORTED", {"tensorflow", "torch", "jax"} & sys.modules.keys())
import tensorflow as tf

tf.config.set_visible_devices([], "GPU")
print("CHOSEN")
print("MEAN", float(kps.push_pull(tf.constant(float(kps.rank())))))
