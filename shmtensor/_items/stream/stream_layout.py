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

    number: int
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

    def seats(self, behind: int) -> Iterator[Seat]:
        """The live subscribers whose cursor is before this position."""
        words = self._header.words
        flags = self._header.flags.tobytes()
        number = flags.find(1)
        while number >= 0:
            if words[CURSORS + number] < behind and self._is_live(number):
                is_latest = bool(words[IS_LATEST + number])
                yield Seat(number, words[CURSORS + number], is_latest, words[PIDS + number])
            number = flags.find(1, number + 1)

    def first_needed(self, end: int) -> int:
        """No subscriber will get an item before this position. `end` must have been read first."""
        cursors = [end - 1 if seat.is_latest else seat.cursor for seat in self.seats(end)]
        return min([end, *cursors])

    def needed(self) -> set[bytes]:
        """Where the items lie that some subscriber may yet get."""
        end = self.end()
        return {place for place, _, _ in self.notes(self.first_needed(end), end)}

    def _is_live(self, seat: int) -> bool:
        return locks.is_locked(self._header_fd, READY + seat, 1)
