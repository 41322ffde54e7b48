"""One process's use of a cache's file. Values are appended to a log, and then put in the index.

A *position* counts the bytes that were ever appended before a value. A cache that evicts wraps its
log into a ring, so the oldest values are overwritten first. Three things keep that safe:

- Every process has the same opening of the file, from the daemon. `lseek` on it adds to its offset
  atomically, and that is how a writer takes a range of the log with no lock.
- A reader checks, after it has copied a value, that no writer has taken that range since.
- A writer locks its range of a ring, and others pass over a range that is locked. So one that was
  stopped for a whole lap cannot overwrite newer values when it goes on.
"""

from __future__ import annotations

import hashlib
import mmap
import os
from functools import cached_property

import numpy as np

from shmtensor._items import items
from shmtensor._items.cache_index import NOWHERE, Index
from shmtensor._os import headroom, locks, unpatched
from shmtensor._os.handles import Handle
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.holds import Leased
from shmtensor._tree.leaves import Buffer
from shmtensor._wire import caches
from shmtensor._wire.caches import EVICTS, IS_GROWN, LEVELS, LOG_SIZE
from shmtensor._wire.commands import Grow
from shmtensor.errors import OutOfSpaceError
from shmtensor.sizes import GIB

_LARGEST_VALUE = GIB
_MOST_TRIES = 8  # for a range of a ring that no one has locked


class Own:
    """What a process must not share with its children: its locks, and its row of counters."""

    def __init__(self, fd: int) -> None:
        self.file: Handle = locks.reopen(fd)
        self.lock = unpatched.Lock()  # a lock on the file does not keep our own threads apart
        rows = range(caches.ROW, caches.INDEX, caches.ROW)
        self.row = next((row for row in rows if locks.try_lock(self.file.fd, row)), rows[-1]) // 8


class CacheFile:
    def __init__(self, leased: Leased) -> None:
        self.hold, (self._file,) = leased.hold, leased.handles
        self._log = os.fstat(self._file.fd).st_size // 2
        memory = mmap.mmap(self._file.fd, self._log)
        self.header, self._index = memoryview(memory).cast("Q"), Index(memory)
        self._evicts = bool(self.header[EVICTS])
        _files.add(self)

    @cached_property
    def _own(self) -> Own:
        return Own(self._file.fd)

    def _append(self, nbytes: int) -> int:
        """Returns the end of the log."""
        return os.lseek(self._file.fd, nbytes, os.SEEK_CUR)

    def _oldest(self) -> int:
        """The first position that has not been overwritten."""
        if not self._evicts:
            return 0
        locks.fence()
        end = self._append(0)
        return max(end - self.header[LOG_SIZE], 0) if self.header[IS_GROWN] else 0

    def _spans(self, position: int, size: int) -> list[tuple[int, int, int]]:
        """A value's parts, each with its offset in the file and its range in the value."""
        offset = position % (ring := self.header[LOG_SIZE])
        if (first := ring - offset) >= size:
            return [(self._log + offset, 0, size)]
        return [(self._log + offset, 0, first), (self._log, first, size)]

    # Reading

    def read(self, key: bytes) -> Buffer | None:
        """A copy of the key's item. The key, which states its own length, is stored after it."""
        buffer = None
        if (position := self._index.position(_digest(key))) != NOWHERE:
            locks.fence()
            fd, ring = self._file.fd, self.header[LOG_SIZE]
            _, stop = items.HEAD.unpack(os.pread(fd, items.HEAD.size, self._log + position % ring))
            if stop + len(key) <= ring and position >= self._oldest():
                view = (buffer := np.empty(stop + len(key), np.uint8)).data
                for offset, low, high in self._spans(position, len(view)):
                    os.preadv(fd, [view[low:high]], offset)
                if view[stop:] != key or position < self._oldest():
                    buffer = None
        self.header[self._own.row + (buffer is None)] += 1
        return buffer

    def has(self, key: bytes) -> bool:
        return self._index.position(_digest(key)) >= self._oldest()

    def count(self) -> int:
        return self._index.count(self._oldest())

    @property
    def nbytes(self) -> int:
        return caches.level_start(self.header[LEVELS]) + min(self._append(0), self.header[LOG_SIZE])

    # Writing

    def could_hold(self, nbytes: int) -> bool:
        return nbytes <= _LARGEST_VALUE and (
            nbytes <= self.header[LOG_SIZE] or nbytes <= caches.largest_log(self.header)
        )

    def remove(self, key: bytes) -> None:
        self._index.remove(_digest(key))

    def write(self, key: bytes, data: memoryview) -> bool:
        """`data` is an item and then its key. Returns False if the cache is too full for it."""
        forks.notice()
        digest, size = _digest(key), len(data) + -len(data) % items.HEAD.size
        for _ in range(_MOST_TRIES):
            # The first check keeps a large value from using up the room that small ones could have.
            if not (
                self._reaches(self._append(0) + size) and self._reaches(end := self._append(size))
            ):
                return False
            with (own := self._own).lock:
                if self._copy(own.file.fd, end - size, data):
                    break
        else:
            return False
        while True:
            with own.lock:
                if self._index.add(own.file.fd, digest, end - size, self._oldest()):
                    return True
            if not self._grow_index():
                break
        with own.lock:
            oldest = self._index.oldest_rival(digest) + 1
            return self._evicts and self._index.add(own.file.fd, digest, end - size, oldest)

    def _copy(self, lock_fd: int, position: int, data: memoryview) -> bool:
        spans = self._spans(position, len(data))
        try:
            if self._evicts and not (
                all(locks.try_lock(lock_fd, offset, high - low) for offset, low, high in spans)
                and position >= self._oldest()
            ):
                return False
            for offset, low, high in spans:
                if os.pwrite(self._file.fd, data[low:high], offset) < high - low:
                    raise OutOfSpaceError("the machine has no memory left for the cache")
            return True
        except OSError as error:
            raise OutOfSpaceError(f"cannot write to the cache: {error.strerror}") from None
        finally:
            if self._evicts:
                locks.unlock(lock_fd, self._log, 0)

    def _reaches(self, end: int) -> bool:
        """Whether the log can hold a value that ends there. It is grown if need be."""
        header = self.header
        while end > header[LOG_SIZE] and not header[IS_GROWN]:
            size = caches.next_log_size(header, end)
            self._grow(Grow(self.hold.version_id, log_size=end), size - header[LOG_SIZE])
        if end <= header[LOG_SIZE]:
            return True
        locks.fence()  # the size is final only if we read it after the flag
        return self._evicts or end <= header[LOG_SIZE]

    def _grow_index(self) -> bool:
        if not caches.has_room_for(self.header, levels := self.header[LEVELS] + 1):
            return False
        more = caches.level_start(levels) - caches.level_start(levels - 1)
        self._grow(Grow(self.hold.version_id, levels=levels), more)
        return True

    def _grow(self, command: Grow, nbytes: int) -> None:
        headroom.require(nbytes)
        self.hold.connection.call(command, patience=0)


def _digest(key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=8).digest()


_files: WeakRegistry[CacheFile] = WeakRegistry()


@forks.in_child
def _leave_the_parents_locks() -> None:
    for file in _files:
        vars(file).pop("_own", None)
