"""One process's use of a cache's file. Values are appended to a log, and then put in the index.

A *position* counts the bytes that were ever appended before a value. This package's docstring tells
why the order of the steps here is safe.
"""

from __future__ import annotations

import hashlib
import mmap
import os

import numpy as np

from shmtensor._items import items
from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.cache_index import NOWHERE, Index
from shmtensor._items.cache.cache_layout import EVICTS, IS_GROWN, LEVELS, LOG_SIZE
from shmtensor._os import headroom, libc, locks, unpatched
from shmtensor._os.handles import Handle
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._segments.mapping import HUGE_PAGE, MappedSegment
from shmtensor._session import forks
from shmtensor._session.holds import Grant
from shmtensor._tree.leaves import Buffer
from shmtensor._wire.commands import Grow
from shmtensor.errors import OutOfSpaceError

_MOST_TRIES = 8  # for a range of a ring that no one has locked


class Own:
    """What a process must not share with its children: its locks, and its row of counters."""

    def __init__(self, fd: int) -> None:
        self.file: Handle = locks.reopen(fd)
        self.lock = unpatched.Lock()  # a lock on the file does not keep our own threads apart
        rows = range(cache_layout.ROW, cache_layout.INDEX, cache_layout.ROW)
        row = next((row for row in rows if locks.try_lock(self.file.fd, row)), rows[-1])
        self.row = row // 8  # the word that counts our hits; the next one counts our misses


class CacheFile:
    """A mapped cache. Keys and values are only bytes here."""

    def __init__(self, grant: Grant) -> None:
        self.hold = grant.hold
        (self._file,) = grant.handles
        self._start = os.fstat(self._file.fd).st_size // 2  # of the log
        memory = mmap.mmap(self._file.fd, self._start)
        self.header = memoryview(memory).cast("Q")
        self._index = Index(memory)
        mapping = MappedSegment(2 * self._start)
        mapping.map(self._file.fd, "shared")
        self._log: Buffer = np.asarray(mapping)[self._start :]
        self._bytes = self._log.data
        self._address = mapping.address + self._start
        self._evicts = bool(self.header[EVICTS])
        self._own: Own | None = None
        _files.add(self)

    def _open_own(self) -> Own:
        own = Own(self._file.fd)
        self._own = own
        return own

    def _append(self, nbytes: int) -> int:
        """Take the next `nbytes` of the log, atomically, and return its new end."""
        return os.lseek(self._file.fd, nbytes, os.SEEK_CUR)

    def _oldest(self) -> int:
        """The first position that has not been overwritten."""
        if not self._evicts:
            return 0
        locks.fence()
        end = self._append(0)
        return max(end - self.header[LOG_SIZE], 0) if self.header[IS_GROWN] else 0

    def _spans(self, position: int, size: int) -> list[tuple[int, int]]:
        """A value's offset and size in the log, or its two parts' if the ring ends in it."""
        ring = self.header[LOG_SIZE]
        offset = position % ring
        first = ring - offset
        return [(offset, size)] if first >= size else [(offset, first), (0, size - first)]

    # Reading

    def read(self, key: bytes) -> Buffer | None:
        """A copy of the key's item. The key, which states its own length, is stored after it."""
        buffer = None
        # The value's address depends on the position, so no CPU reads the value too early.
        position = self._index.position(_digest(key))
        if position == NOWHERE:
            pass
        elif self._evicts:
            buffer = self._read_ring(position, key)
        elif position < self.header[LOG_SIZE]:
            stop = position + items.HEAD.unpack_from(self._bytes, position)[1]
            if self._bytes[stop : stop + len(key)] == key:
                buffer = self._log[position:stop].copy()
        own = self._own or self._open_own()
        self.header[own.row + 1 if buffer is None else own.row] += 1
        return buffer

    def _read_ring(self, position: int, key: bytes) -> Buffer | None:
        """Copy first, and then check that no writer took the range in the meantime."""
        locks.fence()
        ring = self.header[LOG_SIZE]
        _, size = items.HEAD.unpack_from(self._bytes, position % ring)
        if size + len(key) > ring or position < self._oldest():  # it is another value's bytes
            return None
        spans = self._spans(position, size + len(key))
        buffer = np.concatenate([self._log[offset : offset + length] for offset, length in spans])
        return buffer if buffer.data[size:] == key and position >= self._oldest() else None

    def has(self, key: bytes) -> bool:
        return self._index.position(_digest(key)) >= self._oldest()

    def count(self) -> int:
        return self._index.count(self._oldest())

    @property
    def nbytes(self) -> int:
        """The bytes in use, of the index and of the log."""
        log_size = min(self._append(0), self.header[LOG_SIZE])
        return cache_layout.level_start(self.header[LEVELS]) + log_size

    # Writing

    def could_hold(self, key: bytes, item: items.Item) -> bool:
        """Whether the value would fit if the log were empty, and as large as it may grow."""
        size = _size(key, item)
        return size <= self.header[LOG_SIZE] or size <= cache_layout.largest_log(self.header)

    def remove(self, key: bytes) -> None:
        self._index.move(_digest(key), NOWHERE)

    def clear(self) -> None:
        self._index.clear()

    def write(self, key: bytes, item: items.Item) -> bool:
        """Returns False if the cache is too full for it."""
        forks.notice()
        position = self._store(key, item)
        if position == NOWHERE:
            return False
        digest = _digest(key)
        own = self._own or self._open_own()
        locks.fence()  # the value must be whole before the index names it
        while True:
            with own.lock:
                if self._index.add(own.file.fd, digest, position, self._oldest()):
                    return True
            if not self._grow_index():
                break
        # The index is full for good. A cache that evicts gives up the oldest key in the way.
        with own.lock:
            oldest = self._index.oldest_rival(digest) + 1
            return self._evicts and self._index.add(own.file.fd, digest, position, oldest)

    def _store(self, key: bytes, item: items.Item) -> int:
        """Put the item and its key in the log, and return their position."""
        size = _size(key, item)
        for _ in range(_MOST_TRIES):
            # A value that will not fit must not use up the room that smaller ones could have.
            end = self._append(0) + size
            if end > self.header[LOG_SIZE] and not (
                self.could_hold(key, item) and self._reaches(end) and size <= self.header[LOG_SIZE]
            ):
                break
            end = self._append(size)
            if end > self.header[LOG_SIZE] and not self._reaches(end):
                break
            position = end - size
            if (position - 1) // HUGE_PAGE != (end - 1) // HUGE_PAGE:
                self._allocate(position, end)
            if not self._evicts:
                self._copy(position, key, item)
                return position
            if self._write_ring(position, key, item):
                return position
        return NOWHERE

    def _allocate(self, start: int, end: int) -> None:
        """The writer whose range enters a new huge page gets that page for all who follow."""
        for low in range(start + -start % HUGE_PAGE, min(end, self.header[LOG_SIZE]), HUGE_PAGE):
            size = min(HUGE_PAGE, self.header[LOG_SIZE] - low)
            try:
                # As in `HostWriter`: only a range that has a page already can be collapsed.
                os.posix_fallocate(self._file.fd, self._start + low, 1)
                if size == HUGE_PAGE:
                    libc.madvise(self._address + low, size, libc.MADV_COLLAPSE)
                os.posix_fallocate(self._file.fd, self._start + low, size)
            except OSError as error:
                raise OutOfSpaceError(f"no memory for the cache: {error.strerror}") from None

    def _copy(self, offset: int, key: bytes, item: items.Item) -> None:
        stop = offset + item.size
        item.write(self._bytes[offset:stop], self._address + offset)
        self._bytes[stop : stop + len(key)] = key

    def _write_ring(self, position: int, key: bytes, item: items.Item) -> bool:
        """Returns False if another writer has part of the range, or has lapped us."""
        spans = self._spans(position, _size(key, item))
        own = self._own or self._open_own()
        with own.lock:
            try:
                if not all(locks.try_lock(own.file.fd, self._start + at, n) for at, n in spans):
                    return False
                if position < self._oldest():
                    return False
                if len(spans) == 1:
                    self._copy(spans[0][0], key, item)
                else:
                    offset, first = spans[0]
                    data = item.copy().tobytes() + key
                    self._bytes[offset : offset + len(data[:first])] = data[:first]
                    self._bytes[: len(data[first:])] = data[first:]
                return True
            finally:
                locks.unlock(own.file.fd, self._start, 0)

    def _reaches(self, end: int) -> bool:
        """Whether the log can hold a value that ends there. It is grown if need be."""
        header = self.header
        while end > header[LOG_SIZE] and not header[IS_GROWN]:
            size = cache_layout.next_log_size(header, end)
            self._grow(Grow(self.hold.version_id, log_size=end), size - header[LOG_SIZE])
        if end <= header[LOG_SIZE]:
            return True
        locks.fence()  # the size is final only if we read it after the flag
        return self._evicts or end <= header[LOG_SIZE]

    def _grow_index(self) -> bool:
        """Ask the daemon for another level. Returns False if there is no room for one."""
        levels = self.header[LEVELS] + 1
        if not cache_layout.has_room_for(self.header, levels):
            return False
        more = cache_layout.level_start(levels) - cache_layout.level_start(levels - 1)
        self._grow(Grow(self.hold.version_id, levels=levels), more)
        return True

    def _grow(self, command: Grow, nbytes: int) -> None:
        headroom.require(nbytes)
        self.hold.connection.call(command, patience=0)


def _size(key: bytes, item: items.Item) -> int:
    """What a value and its key take in the log."""
    size = item.size + len(key)
    return size + -size % items.HEAD.size  # so that the ring never ends in a head


def _digest(key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=8).digest()


_files: WeakRegistry[CacheFile] = WeakRegistry()


@forks.in_child
def _leave_the_parents_locks() -> None:
    for file in _files:
        file._own = None
