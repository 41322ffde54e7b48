"""Giving back the memory of a part of a file, which Python has no call for."""

import ctypes
import os
from ctypes import c_int, c_int64

_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE and FALLOC_FL_KEEP_SIZE

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = [c_int, c_int, c_int64, c_int64]


def punch(fd: int, start: int, length: int) -> None:
    """These bytes then read as zeros, and the file keeps its size."""
    if _fallocate(fd, _PUNCH_HOLE, start, length):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
