"""Makes the test double's first collective on a thread that ends, and then aborts."""

import ctypes
import sys
import threading
import time


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char * 128),)


nccl, unique, handle = ctypes.CDLL(sys.argv[1]), UniqueId(), ctypes.c_void_p()
state, config = ctypes.c_int(), ctypes.create_string_buffer(256)
nccl.ncclGetUniqueId(ctypes.byref(unique))
nccl.ncclCommInitRankConfig(ctypes.byref(handle), 1, unique, 0, config)
nccl.ncclCommGetAsyncError(handle, ctypes.byref(state))
thread = threading.Thread(target=nccl.ncclAllReduce, args=(None, None, 0, 0, 0, handle, None))
thread.start()
thread.join()
for _ in range(100):  # Python's join returns a moment before the thread has ended.
    nccl.ncclCommAbort(handle)
    time.sleep(0.05)
