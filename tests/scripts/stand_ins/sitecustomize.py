"""Makes each Python that has this folder on its path believe in NVIDIA's driver."""

from kps.engine import nvidia

nvidia.may_have_gpu = lambda: True
