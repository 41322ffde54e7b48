"""Names of Linux's that some Pythons lack.

A Python has only the names that its glibc had when it was built, and conda builds against an old
one. The numbers belong to the kernel, and are the same on every architecture that torch runs on.
"""

import ctypes
import os
from ctypes import c_int, c_size_t, c_void_p

F_OFD_GETLK = 36
F_OFD_SETLK = 37
F_SETPIPE_SZ = 1031
F_GETPIPE_SZ = 1032
MADV_WIPEONFORK = 18
O_PATH = 0o10000000
O_TMPFILE = 0o20000000 | os.O_DIRECTORY

_MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE and MREMAP_FIXED

_mremap = ctypes.CDLL(None, use_errno=True).mremap
_mremap.argtypes = [c_void_p, c_size_t, c_size_t, c_int, c_void_p]
_mremap.restype = c_void_p


def view(address: int, size: int) -> memoryview:
    """These bytes, which the caller must keep mapped."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def move_mapping(address: int, size: int, target: int) -> None:
    """Move a mapping to `target`, atomically replacing what was there."""
    if _mremap(address, size, size, _MREMAP_TO_ADDRESS, target) != target:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
