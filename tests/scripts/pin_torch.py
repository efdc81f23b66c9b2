"""Does what its arguments say, in their order, with a test double for torch."""

import importlib
import json
import os
import sys
from pathlib import Path

import kps
from kps.engine import nvidia

STAND_INS = str(Path(__file__).with_name("stand_ins"))
sys.path.insert(0, STAND_INS)
nvidia.may_have_gpu = lambda: True


def cuda():
    return importlib.import_module("torch").cuda


if sys.argv[1] == "launch":
    os.environ["PYTHONPATH"] = f"{STAND_INS}:{os.environ.get('PYTHONPATH', '')}"
    print("DEVICES", kps.launch(lambda: cuda().current_device(), workers=2))
    sys.exit()
for step in sys.argv[1:]:
    if step == "init":
        kps.init()
    elif step == "import":
        cuda()
    elif step == "ask":
        cuda().get_device_name()
    elif step == "choose":
        cuda().set_device(3 - json.loads(os.environ["TF_CONFIG"])["task"]["index"])
    elif step == "allocate":
        cuda().allocated[cuda().current_device()] += 512
print("DEVICE", cuda().current_device())
