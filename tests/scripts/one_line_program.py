import json
import os
import signal
import sys
import time

import keras
from harness import elastic, one_line
from harness.tasks import until

import kps

options = json.loads(sys.argv[1])
script = one_line.generate(options["seed"])
kps.distribute(micro_batch_size=script.micro_batch_size, overlap=script.program.overlap)


def fault():
    if options.get("dies"):
        elastic.say("dying")
        os.kill(os.getpid(), signal.SIGKILL)
    elif script.fault == "return" and not options.get("returns"):
        until(lambda: os.path.exists(options["back"]), "the victim's return")
        time.sleep(0.5)


back = keras.callbacks.LambdaCallback(on_train_begin=lambda _: open(options["back"], "w").close())
callbacks = [one_line.After(script.fault_at, fault), *([back] if options.get("returns") else [])]
outcome = one_line.run(script, callbacks)
elastic.say("outcome", **{name: value.tolist() for name, value in outcome.items()})
