"""Does in a forked process what the `python` command would do, from start to exit."""

import atexit
import ctypes
import gc
import multiprocessing
import os
import runpy
import signal
import sys
import threading
import traceback

_NETWORK_NAMESPACE = 0x40000000


def run(arguments, env, cwd, log, namespace):
    gc.freeze()  # Or each collection would walk, and so copy, all that Keras has imported.
    libc = ctypes.CDLL(None)
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if namespace:
        assert libc.setns(os.open(namespace, os.O_RDONLY), _NETWORK_NAMESPACE) == 0
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
        stream.reconfigure(line_buffering=True)
    atexit._clear()
    status = 0
    try:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        traceback.print_exc()
        sys.last_value, status = error, 130 if isinstance(error, KeyboardInterrupt) else 1
    for hook in reversed(threading._threading_atexits):
        hook()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)
