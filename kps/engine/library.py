"""Loads the engine, and mirrors the declarations of csrc/kps.h."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

from kps.errors import ConfigError

INCLUDE_DIR = Path(__file__).parent / "csrc"
LIBRARY = Path(__file__).parent / "_engine.abi3.so"

# kps_dtype by NumPy's name. Every other type travels as plain bytes, which is 0.
DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "float64": 4, "int32": 5, "int64": 6}
GPU_ROOM = 4096
LAST_WORDS = "kps last words"  # KPS_LAST_WORDS.
OWNERS = "kps owners"  # KPS_OWNERS.
FIRST_PRESENT, POLL, SCATTER, EVEN = -1, -2, -3, -4  # Arguments of exchanges.
THIS_HOST = -1  # As the size of a group.


class State(IntEnum):
    JOINING, RUNNING, CLOSED = range(3)


class Outcome(IntEnum):
    PENDING, DONE, CANCELLED, FAILED = range(4)


class Op(IntEnum):
    SUM, MEAN, MIN, MAX, BROADCAST, GATHER, ROWS, ALLTOALL, ALLTOALLV = range(9)
    BARRIER, ALIKE, UPDATE, PULL = range(9, 13)


OPAQUE = (Op.BROADCAST, Op.GATHER, Op.ALLTOALL, Op.ALLTOALLV, Op.BARRIER)  # They take any dtype.
GATHERS = (Op.GATHER, Op.ROWS, Op.ALLTOALLV, Op.BARRIER)  # The engine holds their results.


class Absence(IntEnum):
    GO_ON, CANCEL, FORBID, AS_ZEROS, AS_OWNER = range(5)


def fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class CError(ctypes.Structure):
    _fields_ = fields(kind=c_int32, culprit=c_int32, message=ctypes.c_char * 4096)


class CTask(ctypes.Structure):
    _fields_ = fields(
        name=c_char_p,
        incarnation=c_char_p,
        address=c_char_p,
        ip=c_char_p,
        local_name=c_char_p,
        port=c_int32,
        host=c_int32,
        share=c_double,
        holds_tables=c_int32,
    )


class CPlan(ctypes.Structure):
    _fields_ = fields(
        tasks=POINTER(CTask),
        task_count=c_int32,
        worker_count=c_int32,
        self=c_int32,
        generation=c_uint32,
        key=ctypes.c_uint8 * 16,
        peer_timeout=c_double,
        stall_timeout=c_double,
        warnings=c_int32,
        tracing=c_int32,
        timeline=c_char_p,
        threads=c_int32,
        tls_key=c_char_p,
        tries_links=c_int32,
        rdma=c_int32,
    )


class CRdmaDevice(ctypes.Structure):
    _fields_ = fields(provider=ctypes.c_char * 64, device=ctypes.c_char * 128)


class CTensor(ctypes.Structure):
    _fields_ = fields(
        input=c_void_p,
        output=c_void_p,
        bytes=c_uint64,
        dtype=c_char_p,
        shape=POINTER(c_int64),
        dimensions=c_int32,
        label=c_char_p,
        note=c_char_p,
    )


class CRequest(ctypes.Structure):
    _fields_ = fields(
        name=c_char_p,
        title=c_char_p,
        op=c_int32,
        dtype=c_int32,
        priority=c_int32,
        tensor_count=c_int32,
        argument=c_int64,
        tensors=POINTER(CTensor),
        stream=c_int64,
        codec=c_int32,
        codec_parameter=c_double,
        group=POINTER(c_int32),
        group_size=c_int32,
        timeout=c_double,
        spans=POINTER(c_int64),
        span_count=c_int32,
    )


STATS = (
    "bytes_sent",
    "bytes_received",
    "bytes_served",
    "exchanges",
    "cancelled",
    "wait_ns",
    "chunked_bytes",
    "chunked_ns",
    "steps",
    "stalls",
    "negotiated",
)


class CStats(ctypes.Structure):
    _fields_ = fields(**dict.fromkeys(STATS, c_uint64))


# The result type, then the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "kps_wire_version": (c_int32,),
    "kps_try_rdma": (c_int32, c_char_p, POINTER(CRdmaDevice), POINTER(CError)),
    "kps_open": (c_void_p, c_char_p, c_int32, POINTER(CError)),
    "kps_data_port": (c_int32, c_void_p),
    "kps_local_name": (c_char_p, c_void_p),
    "kps_inherit": (None, c_void_p, c_void_p),
    "kps_join": (c_int32, c_void_p, POINTER(CPlan), POINTER(CError)),
    "kps_await_state": (c_int32, c_void_p, c_int32, c_double),
    "kps_leave": (None, c_void_p),
    "kps_abort": (None, c_void_p, c_int32, c_char_p),
    "kps_give_notice": (None, c_void_p),
    "kps_heed_notices": (c_int32, c_void_p, c_int32),
    "kps_watch_interrupts": (None,),
    "kps_clear_interrupt": (None,),
    "kps_failure": (c_int32, c_void_p, POINTER(CError)),
    "kps_doubts": (c_int32, c_void_p, c_int32),
    "kps_read_stats": (None, c_void_p, POINTER(CStats)),
    "kps_set_earlier_steps": (None, c_void_p, c_uint64),
    "kps_survey": (None, c_void_p, c_int32),
    "kps_accounts": (c_uint64, c_void_p, c_int32, c_char_p, c_uint64),
    "kps_note_script": (None, c_void_p, c_char_p, c_int64),
    "kps_note_stacks": (None, c_void_p, c_char_p),
    "kps_dump_stacks_on": (None, c_int32, c_int32),
    "kps_add_checkers": (c_int32, c_int32),
    "kps_set_default": (None, c_void_p),
    "kps_stay_for_groups": (None, c_void_p),
    "kps_count_step": (None, c_void_p),
    "kps_signal_when_over": (None, c_void_p, c_int32),
    "kps_keep_input": (None, c_void_p),
    "kps_default_count": (c_int64,),
    "kps_close": (None, c_void_p),
    "kps_start_weighted": (c_void_p, c_void_p, POINTER(CRequest), c_double),
    "kps_try": (c_void_p, c_void_p, POINTER(CRequest), c_void_p, c_void_p),
    "kps_wait": (c_int32, c_void_p, c_double),
    "kps_exchange_error": (None, c_void_p, POINTER(CError)),
    "kps_contributors": (c_int32, c_void_p),
    "kps_contribution": (None, c_void_p, c_int32, POINTER(c_int32), POINTER(c_int64)),
    "kps_gathered": (c_void_p, c_void_p, POINTER(c_uint64)),
    "kps_rows": (c_int64, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "kps_release": (None, c_void_p),
    "kps_round_trip": (
        c_int64,
        c_int32,
        c_double,
        c_void_p,
        c_void_p,
        c_uint64,
        c_uint64,
        c_void_p,
    ),
    "kps_gpu_open": (c_int32, c_char_p, c_char_p, c_int32, POINTER(CError)),
    "kps_gpu_start": (c_void_p, c_void_p, POINTER(CRequest), c_void_p, c_void_p, c_int32),
    "kps_gpu_collect": (c_int32, c_void_p, POINTER(c_void_p), c_void_p, c_void_p, POINTER(CError)),
}


@functools.cache
def load() -> ctypes.CDLL:
    return declared({})


def declared(more: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """With the functions of another header too."""
    try:
        library = ctypes.CDLL(str(LIBRARY))
        for name, (result, *arguments) in (_FUNCTIONS | more).items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise ConfigError(
            f"The kps engine does not load: {error}\n"
            "  If this is a source checkout, it hides any installed kps: run from another "
            "directory, or build it with `pip install -e .`. Otherwise, reinstall the package."
        ) from None
    return library
