"""A NumPy job that saves after each epoch's last batch. Its one argument is JSON.

`backup` is the directory, and `epochs` is 10,000 unless given. `then` maps an epoch to what follows
its save: "raise", "exit", "wait" for a SIGTERM, or the name of a file to wait for. From the epoch
`breaks` on, each write of weights does `fault`: "fail", or sleep for so many seconds.
"""

import json
import sys
import time
from pathlib import Path

from harness.elastic import await_checkpoints, say
from harness.numpy_fit import Model, batches
from harness.tasks import until

import kps
from kps.runtime import session
from kps.storage import claim

options = json.loads(sys.argv[1])
claim.RENEWAL_SECONDS, claim.LAPSE_SECONDS = 0.2, options.get("lapse", 60)
if "machine" in options:  # Stands for another host, whose processes cannot be seen from here.
    claim._system = lambda: options["machine"]
write_bytes = Path.write_bytes


def faulty(path, data):
    write_bytes(path, data[:100])
    say("writing")
    if options["fault"] == "fail":
        raise OSError("the disk is broken")
    time.sleep(options["fault"])
    write_bytes(path, data)


def on_batch(protocol, epoch, number):
    if number == 0:
        return await_checkpoints()
    if epoch == options.get("breaks"):
        Path.write_bytes = faulty
    then = options.get("then", {}).get(str(epoch))
    if then == "wait":
        say("waiting")
        return until(lambda: session.current().termination.requested, "a SIGTERM")
    protocol.save()
    if then == "raise":
        raise RuntimeError("The script has a bug.")
    if then == "exit":
        sys.exit()
    await_checkpoints()
    say("epoch", epoch=epoch, rank=kps.rank(), size=kps.size())
    if then:
        until(Path(then).exists, then)
    time.sleep(0.02)


kps.init()
data, epochs = batches(kps.rank(), [4, 4]), options.get("epochs", 10_000)
(model := Model()).fit(data, epochs, backup=options["backup"], on_batch=on_batch)
say("end", updates=model.updates())
