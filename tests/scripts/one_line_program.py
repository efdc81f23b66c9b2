import json
import os
import signal
import sys

from harness import elastic, one_line

options = json.loads(sys.argv[1])
script = one_line.generate(options["seed"])
script.distribute()


def die():
    elastic.say("dying")
    os.kill(os.getpid(), signal.SIGKILL)


callbacks = [one_line.After(script.fault_at, die)] if options.get("dies") else []
if script.fault == "return" and not options.get("returns"):
    # Only once they have gone on without the victim.
    later = script.fault_at + 2 * script.program.steps_per_execution - 1
    callbacks.append(one_line.After(later, one_line.await_candidate))
outcome = one_line.run(script, callbacks)
elastic.say("outcome", **{name: value.tolist() for name, value in outcome.items()})
