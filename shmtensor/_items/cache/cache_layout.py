"""The shared memory of a cache. The library uses it, and the daemon reads it and lets it grow.

It is one sparse file, of which only the parts in use have pages:

    header | rows of counters | the index's levels | the log of values

The index is a series of hash tables, each four times as large as the one before. A bucket holds 32
hashes of keys, and then the 32 positions of their values in the log. The index and the log both
grow, within the cache's `max_bytes`. Only the daemon writes the words that say how far they have.
"""

import mmap
from typing import NamedTuple

from shmtensor._units import KIB, MIB

# The header's 64-bit words. Their numbers are stored data. A cache of an earlier release has zeros
# from SERIAL on, which are right for it.
MAX_BYTES = 0
EVICTS = 1
LEVELS = 2
LOG_SIZE = 3
IS_GROWN = 4  # whether the log has stopped growing, so that it wraps if the cache evicts
WARNED = 5  # names the last `CachedDataset` that has warned of a failure
SERIAL = 6  # of the log's `Shape`. It is odd while that is being changed
LOG_START = 7  # the log's offset in the file, or 0 for half the file's size
FLOOR = 10  # this and the next two are the fields of the `Shape`
BASE = 11
OLD_RING = 12
IS_CRAMPED = 13  # whether it stopped growing short of MAX_BYTES, and so should ask again
DROPPED = 14  # about the latest position that a full index has given up, plus one

# Each process counts its hits and misses in the first two words of a row of its own, which is a
# line of the CPU's cache. No process takes the first row, whose other words are the header's.
ROW = 64
NUM_ROWS = 127
INDEX = ROW * (1 + NUM_ROWS)
OWN_ROWS = range(2 * ROW, INDEX, ROW)

# The other words of those rows are *marks*. Each is shared by the keys whose hashes lead to it,
# and changes whenever one of them is set, or removed. A set leaves its position there, plus one.
SET_MARKS = [row // 8 + word for row in OWN_ROWS for word in (2, 3, 4)]
REMOVAL_MARKS = [word + 3 for word in SET_MARKS]

BUCKET = 512  # bytes
WAYS = 32  # keys in a bucket
_FIRST_LEVEL = 16 * KIB
_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 * MIB
MIN_BYTES = 16 * _PAGE

_LARGEST_STEP = 64 * MIB
_MIN_LOG_START = 1536 * MIB  # an index of 80 million keys fits before it, if max_bytes is raised


class Shape(NamedTuple):
    """Where positions lie in the log. A *position* counts the bytes ever appended before a value.

    Those below `floor` are gone. `base` lies at the log's first byte. If a ring has grown, the
    positions from `floor` to `base` are of the lap before, when its size was `old_ring`.
    """

    serial: int
    floor: int
    base: int
    old_ring: int


def level_start(level: int) -> int:
    """The offset of a level, which is also the end of all those before it."""
    return INDEX + _FIRST_LEVEL * ((1 << 2 * level) - 1) // 3


def log_start(max_bytes: int) -> int:
    """The offset of a new cache's log."""
    return max(in_huge_pages(max_bytes), _MIN_LOG_START)


def in_huge_pages(nbytes: int) -> int:
    return nbytes + -nbytes % _HUGE_PAGE


def counted(header: memoryview) -> int:
    """The bytes that the index and the log may use now."""
    return level_start(header[LEVELS]) + header[LOG_SIZE]


def max_bytes(header: memoryview) -> int:
    """As the user gave it. One page of that is left for the cache's record in the daemon."""
    return header[MAX_BYTES] + _PAGE


def has_room_for(header: memoryview, levels: int) -> bool:
    """Whether an index of this many levels fits beside the log as that is now."""
    size = level_start(levels)
    return size + header[LOG_SIZE] <= header[MAX_BYTES] and size <= (header[LOG_START] or size)


def largest_log(header: memoryview) -> int:
    """How far the log may grow. The index keeps a little room, in case later values are smaller."""
    levels = header[LEVELS]
    while level_start(levels + 1) <= header[MAX_BYTES] // 64:
        levels += 1
    return (header[MAX_BYTES] - level_start(levels)) // _PAGE * _PAGE


def next_log_size(header: memoryview, needed: int) -> int:
    """It grows by an eighth at a time, so that few writes have to ask the daemon."""
    size = needed + min(needed // 8, _LARGEST_STEP)
    step = _HUGE_PAGE if header[MAX_BYTES] >= 16 * _HUGE_PAGE else 4 * _PAGE
    return max(min(size + -size % step, largest_log(header)), header[LOG_SIZE])


def hits_and_misses(start: memoryview) -> tuple[int, int]:
    """`start` holds the file's 64-bit words, at least up to the index."""
    rows = start[ROW // 8 : INDEX // 8]
    step = ROW // 8
    return sum(rows[::step]), sum(rows[1::step])
