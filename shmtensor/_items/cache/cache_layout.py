"""The shared memory of a cache. The library uses it, and the daemon reads it and lets it grow.

It is one sparse file, of which only the parts in use have pages:

    header | rows of counters | the index's levels | the log of values

The index is a series of hash tables, each four times as large as the one before. A bucket holds 32
hashes of keys, and then the 32 positions of their values in the log. The index and the log both
grow, within the cache's `max_bytes`. Only the daemon writes the words that say how far they have.
"""

import mmap

from shmtensor._units import KIB, MIB

# The header's 64-bit words.
# IS_GROWN says that LOG_SIZE is final. WARNED names the last `CachedDataset` that has warned of a
# failure.
MAX_BYTES, EVICTS, LEVELS, LOG_SIZE, IS_GROWN, WARNED = range(6)

# Each process counts its hits and misses in a row of its own, which is a line of the CPU's cache.
ROW = 64
NUM_ROWS = 127
INDEX = ROW * (1 + NUM_ROWS)

BUCKET = 512  # bytes
WAYS = 32  # keys in a bucket
_FIRST_LEVEL = 16 * KIB
_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 * MIB
MIN_BYTES = 16 * _PAGE

_LARGEST_STEP = 64 * MIB


def level_start(level: int) -> int:
    """The offset of a level, which is also the end of all those before it."""
    return INDEX + _FIRST_LEVEL * ((1 << 2 * level) - 1) // 3


def log_start(max_bytes: int) -> int:
    """The offset of the log, which is also half the size of the file."""
    return max_bytes + -max_bytes % _HUGE_PAGE  # the index can never reach it


def has_room_for(header: memoryview, levels: int) -> bool:
    """Whether an index of this many levels fits beside the log as that is now."""
    return level_start(levels) + header[LOG_SIZE] <= header[MAX_BYTES]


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
