import ctypes
import sys
import time

import kps


def read_the_data():
    ctypes.PyDLL(None).sleep(200) if str(kps.rank()) in sys.argv[1] else time.sleep(200)


def take_the_lock():
    time.sleep(200)


kps.init()
kps.barrier()
take_the_lock() if kps.rank() == 2 else read_the_data()
