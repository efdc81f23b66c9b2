import os
import sys

import kps

kps.init()
kps.barrier()
if kps.rank() == 0:
    sys.exit()
sys.exit(7) if sys.argv[1] == "exit" else os.kill(os.getpid(), 9)
