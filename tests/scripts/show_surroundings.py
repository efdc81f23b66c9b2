import os
import sys

import kps

kps.init()
print(sys.argv[1:], os.environ["MINE"], os.getcwd())
