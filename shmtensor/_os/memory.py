"""This process's own memory, by address."""

from __future__ import annotations

import mmap
import os
import re
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from shmtensor._os.late_imports import np
from shmtensor._units import MIB

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_RANGE = 256 * MIB  # a caller reads each range with ctypes, which takes less than 2 GiB
_REGION = rb"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^Anonymous: +(\d+).*?^Swap: +(\d+)"  # in smaps


def array_interface(address: int, nbytes: int) -> dict[str, Any]:
    """An `__array_interface__`, through which NumPy views an object as these bytes."""
    return {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}


def bytes_at(address: int, nbytes: int) -> NDArray[np.uint8]:
    """These bytes as an array. The caller must keep the memory alive while it uses the array."""
    return np.asarray(SimpleNamespace(__array_interface__=array_interface(address, nbytes)))


def private_pages(address: int, nbytes: int) -> list[tuple[int, int]]:
    """The start and end of each range of a copy-on-write mapping that has been written to.

    A process that has changed its user may not read its page map. Then the whole range counts as
    written, unless the kernel's totals show that nothing in its mapping is.
    """
    first = address // mmap.PAGESIZE
    last = (address + nbytes + mmap.PAGESIZE - 1) // mmap.PAGESIZE  # one past the last page
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            words = os.pread(pagemap.fileno(), 8 * (last - first), 8 * first)
        flags = np.frombuffer(words, np.uint64, last - first) >> np.uint64(61)
        private = (flags != 0) & (flags & 1 == 0)  # present (4) or swapped (2), and not file (1)
    except (OSError, ValueError):
        private = np.full(last - first, _copied_in_mappings(address, nbytes) > 0)
    # The pages at which `private` changes are, in turn, the start and the end of each range.
    edges = np.flatnonzero(np.diff(private, prepend=False, append=False)) + first
    return [
        (start, min(start + _MAX_RANGE, stop))
        for begin, stop in (edges * mmap.PAGESIZE).reshape(-1, 2).tolist()
        for start in range(begin, stop, _MAX_RANGE)
    ]


def private_bytes(address: int, nbytes: int) -> int:
    """How many of these bytes of a copy-on-write mapping lie in pages that have been written to."""
    ranges = private_pages(address, nbytes)
    total = sum(min(stop, address + nbytes) - max(start, address) for start, stop in ranges)
    if total and not os.access("/proc/self/pagemap", os.R_OK, effective_ids=True):
        return min(total, _copied_in_mappings(address, nbytes))
    return total


def whole_pages(address: int, nbytes: int) -> tuple[int, int]:
    """The address and the size of the pages that lie wholly within a range."""
    start = address + -address % mmap.PAGESIZE
    return start, max(address + nbytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE


class MappedFile(NamedTuple):
    """A range of addresses at which a file is mapped."""

    start: int
    stop: int
    is_written_through: bool  # whether a write changes the file, and so other processes see it


def mapped_files() -> list[MappedFile]:
    """In order of address."""
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split() for line in maps]
    found = []
    for addresses, permissions, _, _, inode, *_ in rows:
        if inode != b"0":
            start, stop = addresses.split(b"-")
            is_written_through = b"w" in permissions and b"s" in permissions
            found.append(MappedFile(int(start, 16), int(stop, 16), is_written_through))
    return found


def _copied_in_mappings(address: int, nbytes: int) -> int:
    """The bytes that the kernel counts as copied, in all the mappings that this range touches."""
    try:
        with open("/proc/self/smaps", "rb") as smaps:
            regions = re.findall(_REGION, smaps.read())
    except OSError:
        return nbytes
    copied = [
        int(anonymous) + int(swapped)
        for start, stop, anonymous, swapped in regions
        if int(start, 16) < address + nbytes and address < int(stop, 16)
    ]
    return 1024 * sum(copied) if copied else nbytes
