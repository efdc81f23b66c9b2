"""The far end of `kps run` over ssh: runs one task, for as long as the launcher lives.

Its input is lines of JSON: the orders, and then signal numbers and the records of tasks that have
ended. Signal 0 is a heartbeat.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading

from kps.cli import local
from kps.cli.keep_alives import HEARTBEAT_SECONDS, REPORT_MARK, Mailbox, Watchdog
from kps.cli.memory_kills import MemoryKills
from kps.clock import patient_clock
from kps.cluster import nesting
from kps.runtime.launcher import SOCKET_VARIABLE

_PATIENCE = 12 * HEARTBEAT_SECONDS


def main() -> int:
    lines = os.fdopen(0, "rb", buffering=0)
    orders = json.loads(lines.readline())
    memory_kills = MemoryKills()
    with Watchdog() as watchdog, contextlib.closing(Mailbox()) as mailbox:
        try:
            process = subprocess.Popen(
                orders["command"],
                cwd=orders["directory"],
                env=local.shared_by(orders["workers"])
                | orders["environment"]
                | nesting.for_own_job()
                | {SOCKET_VARIABLE: mailbox.name},
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            print(f"kps run: {error}. Every host needs the same paths.", file=sys.stderr)
            return 127
        watchdog.guard([process.pid])

        lock = threading.Lock()

        def relay(last: bool = False) -> None:
            with lock:
                reports = mailbox.read()
                if last and mailbox.record:
                    reports.append(json.dumps(["record", mailbox.record]).encode())
                for report in reports:
                    os.write(1, REPORT_MARK + report + b"\n")

        def obey() -> None:
            clock, heard = patient_clock(_PATIENCE), 0.0
            with contextlib.suppress(OSError):
                while clock.read() - heard < _PATIENCE:
                    ready = select.select([lines, mailbox], [], [], HEARTBEAT_SECONDS)[0]
                    if mailbox in ready:
                        relay()
                    if lines not in ready:
                        continue
                    if not (line := lines.readline()):
                        break
                    heard = clock.read()
                    if isinstance(order := json.loads(line), int):
                        os.killpg(process.pid, order)
                        memory_kills.look()
                    else:
                        with lock:
                            mailbox.announce(order)
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

        threading.Thread(target=obey, daemon=True).start()
        status = process.wait()
        with contextlib.suppress(OSError):
            if memory_kills.explain(status):
                os.write(1, REPORT_MARK + b'["out of memory"]\n')
            relay(last=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    os._exit(main())
