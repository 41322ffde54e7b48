"""Giving each reader of a file an opening of its own, and finding what those have locked."""

import fcntl
import os
from collections.abc import Iterator

from shmtensor._os.handles import Handle
from shmtensor._os.linux import F_OFD_GETLK
from shmtensor._os.locks import FLOCK, try_lock


def reopen_alike(fd: int) -> Handle:
    """A new opening of the file, which may write only if this one may."""
    access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    return Handle(os.open(f"/proc/self/fd/{fd}", access))


def marked(fd: int, mark: int, *, writable: bool = False) -> Handle:
    """A new opening of the file, with a read lock on that byte."""
    own = Handle(os.open(f"/proc/self/fd/{fd}", os.O_RDWR if writable else os.O_RDONLY))
    try_lock(own.fd, mark, shared=True)
    return own


def locked_bytes(fd: int, start: int, stop: int) -> Iterator[int]:
    """The first byte of each lock that other openings have in this range, in any order."""
    # The kernel names any one lock in a range, so the parts on both sides of it are searched too.
    ranges = [(start, stop)]
    while ranges:
        low, high = ranges.pop()
        if low < high:
            request = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, low, high - low, 0)
            kind, _, first, length, _ = FLOCK.unpack(fcntl.fcntl(fd, F_OFD_GETLK, request))
            if kind != fcntl.F_UNLCK:
                yield max(first, low)
                ranges += [(low, first), (first + length if length else high, high)]
