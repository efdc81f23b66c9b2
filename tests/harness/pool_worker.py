"""One process of the pool."""

import contextlib
import faulthandler
import io
import logging
import os
import socket
import sys
import traceback
from multiprocessing.connection import Connection

import cloudpickle

import kps
from harness.heap import set_heap_aside
from kps.config import APART_VARIABLE
from kps.runtime import session


def run(function, tf_config, settings):
    if (models := sys.modules.get("harness.models")) and getattr(function, "resets", True):
        models.reset()
    set_heap_aside()
    os.environ["TF_CONFIG"] = tf_config
    if os.environ.get("KPS_TRANSPORT") == "rdma":  # As in `over_rdma`.
        os.environ[APART_VARIABLE] = "1" if settings.pop("transport", "") == "tcp" else ""
    try:
        kps.init(**settings)
        value = function()
        kps.shutdown()
    except Exception as error:
        trace = traceback.format_exc()
        with contextlib.suppress(kps.KpsError):
            session._leave(error)  # What the end of the process would do.
        return None, error, trace
    return value, None, ""


def main():
    faulthandler.enable()
    (link := socket.socket(socket.AF_UNIX)).connect(bytes.fromhex(sys.argv[1]))
    pipe = Connection(link.detach())
    with contextlib.suppress(EOFError):
        while True:
            call = cloudpickle.loads(pipe.recv_bytes())
            handler = logging.StreamHandler(io.StringIO())
            logging.getLogger("kps").addHandler(handler)
            outcome = run(*call)
            logging.getLogger("kps").removeHandler(handler)
            pipe.send_bytes(cloudpickle.dumps((*outcome, handler.stream.getvalue())))


main()
