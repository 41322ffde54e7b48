"""Growing, bounding and clearing a cache, while processes go on reading and writing it.

Only one process at a time may do these things, and that is nearly always the daemon. It needs no
help from the others: a reader or a writer that finds SERIAL changed begins again.
"""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from typing import Self

from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.cache_layout import (
    BASE,
    EVICTS,
    FLOOR,
    IS_CRAMPED,
    IS_GROWN,
    LEVELS,
    LOG_SIZE,
    LOG_START,
    MAX_BYTES,
    OLD_RING,
    SERIAL,
)
from shmtensor._os import limits, locks
from shmtensor._units import MIB

_FREED_AT_ONCE = 64 * MIB
_GAP = 16  # positions are multiples of this


def file_size(max_bytes: int) -> int:
    """The file can never change its size, so its log has room for any later `max_bytes`."""
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return cache_layout.log_start(max_bytes) + cache_layout.in_huge_pages(max(max_bytes, memory))


def log_start(fd: int, header: memoryview) -> int:
    return header[LOG_START] or os.fstat(fd).st_size // 2


class Sizer:
    """A context manager. `fd` is the opening of the cache's file that all its processes share."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._memory = limits.mapped(fd, cache_layout.INDEX)
        self.header = memoryview(self._memory).cast("Q")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.header.release()
        self._memory.close()

    def set_up(self, max_bytes: int, *, evicts: bool) -> None:
        self.header[LOG_START] = cache_layout.log_start(max_bytes)
        self.header[EVICTS] = evicts
        self.header[LEVELS] = 1
        self.bound(max_bytes)

    def repair(self) -> None:
        """If a crash cut a change of shape short, nothing tells where the values are."""
        if self.header[SERIAL] % 2:
            self.clear()

    def grow(self, levels: int, log_size: int, reserve: Callable[[int], object]) -> None:
        """Add a level if there are fewer, or else enlarge the log, as far as `max_bytes` allows.

        `reserve` is first given the new size of the two. If it raises, nothing changes.
        """
        header = self.header
        if levels > header[LEVELS] and cache_layout.has_room_for(header, header[LEVELS] + 1):
            reserve(cache_layout.level_start(header[LEVELS] + 1) + header[LOG_SIZE])
            header[LEVELS] += 1
        elif log_size > header[LOG_SIZE] and (header[IS_CRAMPED] or not header[IS_GROWN]):
            size = min(cache_layout.next_log_size(header, log_size), self._capacity())
            reserve(cache_layout.level_start(header[LEVELS]) + size)
            if header[IS_GROWN] and size > header[LOG_SIZE]:
                with self._reshaping() as end:
                    self._unwrap(end)
                    header[LOG_SIZE] = size
            else:
                header[LOG_SIZE] = size
        locks.fence()
        if header[LOG_SIZE] >= min(cache_layout.largest_log(header), self._capacity()):
            header[IS_CRAMPED] = 0
            header[IS_GROWN] = 1

    def make_do(self) -> None:
        """Let the log wrap at its present size, until there is room for it to grow again."""
        self.header[IS_CRAMPED] = 1
        self.header[IS_GROWN] = 1

    def bound(self, max_bytes: int) -> None:
        """The values stay, unless they take more than the new `max_bytes`."""
        header = self.header
        with self._reshaping() as end:
            header[MAX_BYTES] = max_bytes - mmap.PAGESIZE
            largest = cache_layout.largest_log(header)
            if min(end - header[BASE], header[LOG_SIZE]) > largest:
                self._empty(end)
            elif largest <= header[LOG_SIZE]:
                header[LOG_SIZE] = largest
                header[IS_CRAMPED] = 0
                header[IS_GROWN] = 1
            elif header[EVICTS] and header[IS_GROWN]:
                header[IS_CRAMPED] = 1
            else:
                header[IS_GROWN] = 0

    def clear(self) -> None:
        with self._reshaping() as end:
            self._empty(end)

    def free_the_rest(self, counted: int) -> Iterator[None]:
        """Free the pages past the log's size, a step at a time. It once `counted` for this much."""
        start = log_start(self._fd, self.header)
        top = min(cache_layout.in_huge_pages(counted), self._capacity())
        while top > self.header[LOG_SIZE]:  # which may grow between two steps
            bottom = max(top - _FREED_AT_ONCE, self.header[LOG_SIZE])
            self._free(start + bottom, start + top)
            top = bottom
            yield

    @contextlib.contextmanager
    def _reshaping(self) -> Iterator[int]:
        """Yields the log's end. No value is written past that in the old shape."""
        self.header[SERIAL] |= 1
        locks.fence()
        yield os.lseek(self._fd, 0, os.SEEK_CUR)
        locks.fence()
        self.header[SERIAL] += 1

    def _empty(self, end: int) -> None:
        header = self.header
        # The floor must rise even if the cache is empty, since a slow miss tells a clear by that.
        os.lseek(self._fd, _GAP, os.SEEK_CUR)
        header[FLOOR] = end + _GAP
        header[BASE] = end + _GAP
        index_end = cache_layout.level_start(header[LEVELS])
        header[LEVELS] = 1
        for word in (LOG_SIZE, OLD_RING, IS_GROWN, IS_CRAMPED):
            header[word] = 0
        self._free(cache_layout.INDEX, index_end)

    def _unwrap(self, end: int) -> None:
        """Move the end of a ring to its last byte, so that the next values go into new room."""
        header = self.header
        ring = header[LOG_SIZE]
        laps = (end - header[BASE] - 1) // ring
        if laps > 0:
            header[FLOOR] = end - ring
            header[BASE] += laps * ring
            header[OLD_RING] = ring
            os.lseek(self._fd, header[BASE] + ring - end, os.SEEK_CUR)
        header[IS_GROWN] = 0
        header[IS_CRAMPED] = 0

    def _capacity(self) -> int:
        return os.fstat(self._fd).st_size - log_start(self._fd, self.header)

    def _free(self, start: int, stop: int) -> None:
        """Free the pages between these offsets, which then read as zeros."""
        start += -start % mmap.PAGESIZE
        if stop > start:
            with limits.mapped(self._fd, stop - start, offset=start) as pages:
                pages.madvise(mmap.MADV_REMOVE)
