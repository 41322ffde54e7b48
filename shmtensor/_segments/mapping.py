"""A segment mapped into this process, for as long as any tensor points into it."""

import mmap
import os
import weakref
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from shmtensor._os import libc
from shmtensor._os.finalizer import Finalized
from shmtensor._segments import Mode
from shmtensor.errors import OutOfSpaceError
from shmtensor.sizes import MIB, format_size

if TYPE_CHECKING:
    from shmtensor._session.connection import Hold
    from shmtensor._tree.leaves import Buffer

HUGE_PAGE = 2 * MIB
_MAX_PIECE = 256 * MIB  # of a patch: ctypes reads less than 2 GiB at a time

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_PRIVATE = mmap.MAP_PRIVATE | libc.MAP_NORESERVE
_ANONYMOUS = _PRIVATE | mmap.MAP_ANONYMOUS
_MODES = {
    "copy_on_write": (_READ_WRITE, _PRIVATE),
    "read_only": (mmap.PROT_READ, _PRIVATE),  # older kernels refuse MAP_SHARED on a sealed memfd
    "shared": (_READ_WRITE, mmap.MAP_SHARED),
}

_leased: set["weakref.ref[Mapping]"] = set()

Patch = list[tuple[int, bytes]]


def array_interface(address: int, nbytes: int) -> dict[str, Any]:
    return {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}


def bytes_at(address: int, nbytes: int) -> "Buffer":
    """This process's memory as an array, which keeps nothing alive."""
    import numpy as np

    return np.asarray(SimpleNamespace(__array_interface__=array_interface(address, nbytes)))


class Mapping(Finalized):
    """A range of addresses. `np.asarray(mapping)` gives its bytes and keeps it alive.

    It has no `close`: nothing can unmap the memory under a live tensor.
    """

    mode: Mode = "read_only"
    hold: "Hold | None" = None
    segment = 0
    reused = False  # its bytes are overwritten once this process lets go, so a handle is no use

    def __init__(self, size: int) -> None:
        """Reserve the addresses first, so that Ctrl-C can orphan nothing but empty ones.

        Huge pages map only where the addresses are aligned like the pages.
        """
        self.size = size
        slack = HUGE_PAGE if size >= HUGE_PAGE else 0
        base = self._mmap(0, size + slack, libc.PROT_NONE, _ANONYMOUS)
        self.finalize_with([partial(libc.munmap, base, size + slack)])
        self.address = base + (-base % HUGE_PAGE if slack else 0)

    def map(self, fd: int, mode: Mode) -> None:
        """Put a segment at these addresses, atomically replacing what was there."""
        protection, flags = _MODES[mode]
        self._mmap(self.address, self.size, protection, flags | libc.MAP_FIXED, fd)
        self.mode = mode

    def clear(self) -> None:
        """Let go of the segment. The addresses read as zeros, for a traceback that prints them."""
        self._mmap(self.address, self.size, mmap.PROT_READ, _ANONYMOUS | libc.MAP_FIXED)

    def keep_leased(self, hold: "Hold", segment: int) -> None:
        """Make the lease last as long as this mapping, which is that segment of its version."""
        self.hold, self.segment = hold, segment
        _leased.add(weakref.ref(self, _leased.discard))

    def _mmap(self, address: int, size: int, protection: int, flags: int, fd: int = -1) -> int:
        try:
            return libc.mmap(address, size, protection, flags, fd)
        except OSError as error:
            raise OutOfSpaceError(
                f"cannot map {format_size(self.size)}: {error.strerror}; check 'ulimit -v', "
                "vm.max_map_count and vm.overcommit_memory"
            ) from None

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return array_interface(self.address, self.size)

    def private_changes(self, offset: int, nbytes: int) -> Patch:
        """The pages of a range that this process has written to, which no other process sees."""
        if self.mode != "copy_on_write":
            return []
        patch, stop = [], offset + nbytes
        for first, last in _private_pages(self.address + offset, nbytes):
            start = max(first - self.address, offset)
            length = min(last - self.address, stop) - start
            patch.append((start, libc.read(self.address + start, length)))
        return patch

    def apply(self, patch: Patch) -> None:
        for offset, data in patch:
            libc.memmove(self.address + offset, data, len(data))


def find(address: int) -> Mapping | None:
    """The leased mapping that contains an address."""
    for reference in _leased.copy():  # other threads and finalizers change it
        if (mapping := reference()) and 0 <= address - mapping.address < mapping.size:
            return mapping
    return None


def _private_pages(address: int, nbytes: int) -> list[tuple[int, int]]:
    """Address ranges that are no longer the file's pages; all of them if /proc will not say."""
    import numpy as np

    first, last = address // mmap.PAGESIZE, -(-(address + nbytes) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            words = os.pread(pagemap.fileno(), 8 * (last - first), 8 * first)
        flags = np.frombuffer(words, np.uint64, last - first) >> np.uint64(61)
        private = (flags != 0) & (flags & 1 == 0)  # present (4) or swapped (2), and not file (1)
    except (OSError, ValueError):
        private = np.ones(last - first, bool)
    edges = np.flatnonzero(np.diff(private, prepend=False, append=False)) + first
    return [
        (start, min(start + _MAX_PIECE, stop))
        for begin, stop in (edges * mmap.PAGESIZE).reshape(-1, 2).tolist()
        for start in range(begin, stop, _MAX_PIECE)
    ]
