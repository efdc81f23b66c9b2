"""Has NVIDIA's own NCCL open its first socket, which needs no GPU, and prints where it listens."""

import contextlib
import ctypes
import os
import socket

import kps
from kps.engine import nvidia

with contextlib.suppress(kps.KpsError):
    nvidia.open_gpu(0)
assert ctypes.CDLL(nvidia.libraries()[1]).ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
addresses = set()
for descriptor in map(int, os.listdir("/proc/self/fd")):
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as opened:
        if opened.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            addresses.add(opened.getsockname()[0])
print("LISTENS", sorted(addresses))
