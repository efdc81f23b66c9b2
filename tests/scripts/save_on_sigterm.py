import signal
import sys
import time

import kps

signal.signal(signal.SIGTERM, lambda *_: sys.exit(143 if kps.rank() else int(sys.argv[1])))
kps.init()
print("ready")
time.sleep(200)
