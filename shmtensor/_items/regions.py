"""A file mapped as plain bytes. It needs no NumPy, so the daemon can use it too."""

import ctypes
import mmap
from functools import partial
from typing import Any

from shmtensor._os import libc, limits, linux
from shmtensor._os.finalizer import Finalized, Step

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_PRIVATE = mmap.MAP_PRIVATE | libc.MAP_NORESERVE


class RawMapping(Finalized):
    """It is unmapped when it and all of its views have died."""

    def __init__(self, fd: int, size: int, *, is_private: bool = False) -> None:
        # Empty addresses come first, so that an interrupt can leak only those and never the file.
        self._address = _mmap(0, size, libc.PROT_NONE, _PRIVATE | mmap.MAP_ANONYMOUS)
        self._size = size
        self._clean_up: list[Step] = [partial(libc.munmap, self._address, size)]
        self.finalize_with(self._clean_up)
        self.map(fd, is_private=is_private)

    def map(self, fd: int, *, is_private: bool) -> None:
        """Atomically replace what is mapped. No other process sees a write to a private mapping."""
        flags = _PRIVATE if is_private else mmap.MAP_SHARED
        _mmap(self._address, self._size, _READ_WRITE, flags | libc.MAP_FIXED, fd)

    def view(self) -> memoryview:
        memory: Any = (ctypes.c_char * self._size).from_address(self._address)
        memory.region = self
        return memoryview(memory).cast("B")

    def move_to(self, address: int) -> None:
        """Put the mapping in the place of another, whose owner will unmap it."""
        self._clean_up.clear()
        linux.move_mapping(self._address, self._size, address)


def _mmap(address: int, size: int, protection: int, flags: int, fd: int = -1) -> int:
    try:
        return libc.mmap(address, size, protection, flags, fd)
    except OSError as error:
        limits.refuse(error)
        raise
