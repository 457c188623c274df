"""The format of a bundle: what its header and its manifest promise. A change needs a new number."""

from __future__ import annotations

import ctypes
import enum

from fuser.dtypes import DataType

KIND = "fuser bundle"
FORMAT = 2

MANIFEST = "manifest.json"
# The build writes these two.
ISA_FILE = "isa.txt"
CHECKSUMS = "checksums.txt"

MAX_RANK = 32
MESSAGE_BYTES = 1024
NUMBER = -1

DTYPES = tuple(
    DataType(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2"),
    )
)


class Status(enum.IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_SIZE = 2
    BAD_INDEX = 3
    UNSUPPORTED = 4
    SMALL_WORKSPACE = 5
    TOO_LARGE = 6
    WRONG_CPU = 7
    NOT_FOUND = 8
    DUPLICATE = 9
    TABLE_FULL = 10
    GPU_ERROR = 11


MEANINGS = {
    Status.OK: "success",
    Status.BAD_ARGUMENT: "a wrong count, dtype, rank, number, address or output",
    Status.BAD_SIZE: "the sizes or strides fail one of the fusion's checks",
    Status.BAD_INDEX: "an index is out of range, and the outputs are unfinished",
    Status.UNSUPPORTED: "the call is valid, but needs a variant that was not exported",
    Status.SMALL_WORKSPACE: "the workspace is missing or too small",
    Status.TOO_LARGE: "a size in bytes overflows",
    Status.WRONG_CPU: "this CPU lacks the bundle's instructions",
    Status.NOT_FOUND: "no kernel has this name and a key that fits",
    Status.DUPLICATE: "the name and key are registered already",
    Status.TABLE_FULL: "the registry has reached its capacity",
    Status.GPU_ERROR: "there is no driver, or it refuses a kernel",
}


class Value(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int32),
        ("data", ctypes.c_void_p),
        ("shape", ctypes.c_int64 * MAX_RANK),
        ("strides", ctypes.c_int64 * MAX_RANK),
        ("integer", ctypes.c_int64),
        ("real", ctypes.c_double),
        ("imag", ctypes.c_double),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("inputs", ctypes.POINTER(Value)),
        ("outputs", ctypes.POINTER(Value)),
        ("input_count", ctypes.c_int32),
        ("output_count", ctypes.c_int32),
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
        ("parallel_for", ctypes.c_void_p),
        # Or, on a GPU, the stream.
        ("pool", ctypes.c_void_p),
        ("threads", ctypes.c_int32),
        ("message", ctypes.c_char * MESSAGE_BYTES),
    )
