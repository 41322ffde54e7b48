"""The C calls that we need. Python's mmap keeps an fd per mapping and cannot pick an address."""

import ctypes
import os
import signal
from ctypes import c_int, c_int64, c_size_t, c_void_p

PROT_NONE = 0
MAP_FIXED = 0x10
MAP_NORESERVE = 0x40 if os.uname().machine.startswith("ppc") else 0x4000
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = [c_void_p, c_size_t]
_libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
_MAP_FAILED = c_void_p(-1).value

munmap = _libc.munmap
madvise = _libc.madvise
memmove = ctypes.memmove  # releases the GIL, as all of these do
read = ctypes.string_at


def return_free_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which is most of a model's tensors."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def mmap(address: int, size: int, protection: int, flags: int, fd: int = -1) -> int:
    result: int = _libc.mmap(address, size, protection, flags, fd, 0)
    if result == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
