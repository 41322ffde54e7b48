"""The locks that one process has on a cache's file."""

import contextlib
import fcntl
import os

from shmtensor._items.cache import cache_layout
from shmtensor._os import locks
from shmtensor._os.linux import F_OFD_GETLK, F_OFD_SETLK
from shmtensor._segments.mapping import MappedSegment
from shmtensor.errors import OutOfSpaceError

_UNLOCK_ALL = locks.FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, cache_layout.INDEX, 0, 0)

# Keeps two reads, or two writes, of shared memory in order. x86 does that by itself, and a fence
# would take a tenth of a small hit's time.
order_accesses = tuple if os.uname().machine == "x86_64" else locks.fence


class Own:
    """A process's row of counters, which it must not share with its children."""

    def __init__(self, fd: int) -> None:
        rows = cache_layout.OWN_ROWS
        row = rows[-1]  # which all share who can have none of their own
        with contextlib.suppress(OutOfSpaceError):  # a hit must not fail for want of an fd
            self._file = locks.reopen(fd)
            row = next((each for each in rows if locks.try_lock(self._file.fd, each)), row)
        self.row = row // 8  # the word that counts our hits; the next one counts our misses


class WritersOpening:
    """An opening of the file that one write at a time uses for its locks.

    So another thread's write, or a signal handler's, is kept apart just as another process's is.
    """

    def __init__(self, fd: int) -> None:
        self.file = locks.reopen(fd)
        self.filling: MappedSegment | None = None  # the mapping that a value is being copied to

    def unlock(self) -> None:
        """End its locks on the index and the log."""
        fcntl.fcntl(self.file.fd, F_OFD_SETLK, _UNLOCK_ALL)

    def renew(self) -> None:
        """In a forked child: leave the locks to the parent, and go on under the same fd."""
        with locks.reopen(self.file.fd) as fresh:
            os.dup2(fresh.fd, self.file.fd, inheritable=False)


def in_the_way(fd: int, start: int, length: int = 1) -> range:
    """The bytes of another opening's lock that overlaps these. Empty if there is none."""
    request = locks.FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    kind, _, first, count, _ = locks.FLOCK.unpack(fcntl.fcntl(fd, F_OFD_GETLK, request))
    return range(0) if kind == fcntl.F_UNLCK else range(first, first + count)
