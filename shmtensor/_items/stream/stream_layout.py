"""The shared memory of a stream. The library uses it, and the daemon reads it.

A stream has four segments: a queue's header, the log, a queue's bell, and a pipe that wakes the
subscribers. This package's docstring tells how they work together.
"""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from shmtensor._items.queue.queue_layout import FIRST_HAND, MAX_ITEMS, TOTALS, Header
from shmtensor._os import locks

DEFAULT_MAXSIZE = 8
MAX_SEATS = 2048
# No subscriber is further behind. The daemon must not read without end if a cursor says otherwise.
_MOST_READ = 2 * MAX_ITEMS

# A note in the log: where the item lies (as in a queue's note), what it counts for in `max_bytes`,
# and its slot's generation. Its size divides a page's, so it is never seen half written.
NOTE = struct.Struct("8sQQ8x")
GENERATION = struct.Struct("Q")  # the last bytes of each slot

# The seats take the words in which a queue has its totals. Each of these is followed by one word
# for each seat. The header's flags say which seats may be in use.
CURSORS = TOTALS
PIDS = CURSORS + MAX_SEATS
IS_LATEST = PIDS + MAX_SEATS

# Locks on the header's bytes, one for each seat. The second is taken once the seat is filled in.
TAKEN = FIRST_HAND
READY = TAKEN + MAX_SEATS

HELD = 256  # and up: a lock on an arena's byte for each slot, shared by those who hold its item


class Seat(NamedTuple):
    """A subscriber, as the others see it."""

    cursor: int  # the position in the log of the first item that it has neither got nor skipped
    is_latest: bool
    pid: int


class NoteLog:
    """A stream's items, and how far each subscriber has come. The two fds must stay open."""

    def __init__(self, header: Header, header_fd: int, fd: int) -> None:
        self._header = header
        self._header_fd = header_fd
        self._fd = fd

    def end(self) -> int:
        """The position that the next item will have."""
        return os.lseek(self._fd, 0, os.SEEK_END) // NOTE.size

    def notes(self, start: int, stop: int) -> Iterator[tuple[bytes, int, int]]:
        """Those that have been given back to the kernel are all zeros."""
        start = max(start, stop - _MOST_READ)
        size = max(stop - start, 0) * NOTE.size
        return NOTE.iter_unpack(os.pread(self._fd, size, start * NOTE.size))

    def seats(self) -> list[Seat]:
        """The subscribers that are alive."""
        words = self._header.words
        return [
            Seat(words[CURSORS + seat], bool(words[IS_LATEST + seat]), words[PIDS + seat])
            for seat in self._flagged()
            if self._is_live(seat)
        ]

    def first_needed(self, end: int, *, with_latest: bool = True) -> int:
        """No subscriber will get an item before this position. `end` must have been read first."""
        words = self._header.words
        behind = []
        for seat in self._flagged():
            cursor = words[CURSORS + seat]
            if words[IS_LATEST + seat]:
                cursor = max(cursor, end - 1) if with_latest else end
            if cursor < end:
                behind.append((cursor, seat))
        for cursor, seat in sorted(behind):
            if self._is_live(seat):
                return cursor
        return end

    def places(self, start: int, stop: int) -> set[bytes]:
        """Where the items at these positions lie."""
        return {place for place, _, _ in self.notes(start, stop)} if start < stop else set()

    def sizes(self, start: int, stop: int) -> list[int]:
        """What the items at these positions count for in `max_bytes`."""
        return [size for _, size, _ in self.notes(start, stop)] if start < stop else []

    def _flagged(self) -> list[int]:
        flags = self._header.flags.tobytes()
        return [seat for seat in range(flags.rfind(1) + 1) if flags[seat]]

    def _is_live(self, seat: int) -> bool:
        return locks.is_locked(self._header_fd, READY + seat, 1)
