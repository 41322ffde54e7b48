"""A cache's index: from the hash of a key to the position of its value. `cache_layout` lays it out.

A reader takes no lock. It may see a hash beside another key's position, and so must check the key
that is stored with the value. A writer locks a free place to take it, and takes another if that is
locked, so a stopped writer holds nobody up. Two writers of a new key may thus give it two places.
A later writer changes both.
"""

import mmap
import sys
from typing import Any

import numpy as np

from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.cache_layout import BUCKET, LEVELS, WAYS
from shmtensor._os import locks

NOWHERE = -1  # a place holds a position plus one, so that an untouched one holds none

_HASHES = 8 * WAYS  # the bytes of a bucket that hold hashes
_UNTOUCHED = bytes(8)


class Index:
    """A *place* is the number of a hash's word in the file. Positions below `oldest` are gone."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._find = memory.find
        self._words = memoryview(memory).cast("Q")
        # Each level's offset, and which bits of a hash choose its bucket; the newest level first.
        self._levels: list[tuple[int, int, int]] = []

    def _read_levels(self) -> list[tuple[int, int, int]]:
        """Catch up with the levels that the daemon has added."""
        levels = []
        for level in reversed(range(self._words[LEVELS])):
            start = cache_layout.level_start(level)
            num_buckets = (cache_layout.level_start(level + 1) - start) // BUCKET
            levels.append((start, 2 * level, num_buckets - 1))
        self._levels = levels  # in one step, since other threads read it
        return levels

    def _buckets(self, digest: bytes) -> list[int]:
        """The offset of the key's bucket in each level."""
        levels = self._levels
        if len(levels) != self._words[LEVELS]:
            levels = self._read_levels()
        number = int.from_bytes(digest)
        return [start + (number >> shift & mask) * BUCKET for start, shift, mask in levels]

    def position(self, digest: bytes) -> int:
        """Where the key's value is, or NOWHERE. For speed, this does the work of `_buckets` too."""
        levels = self._levels
        if len(levels) != self._words[LEVELS]:
            levels = self._read_levels()
        number = int.from_bytes(digest)
        for start, shift, mask in levels:
            start += (number >> shift & mask) * BUCKET
            at = self._find(digest, start, start + _HASHES)
            if at >= 0:
                return self._words[at // 8 + WAYS] - 1
        return NOWHERE

    def move(self, digest: bytes, position: int, buckets: list[int] | None = None) -> bool:
        """Change the position of a key, and return whether it has a place."""
        is_found = False
        for start in buckets or self._buckets(digest):
            stop = start + _HASHES
            at = self._find(digest, start, stop)
            while at >= 0:
                self._words[at // 8 + WAYS] = position + 1
                is_found = True
                at = self._find(digest, at + 8, stop)
        return is_found

    def add(self, lock_fd: int, digest: bytes, position: int, oldest: int) -> bool:
        """Take the key's own place, or else one whose position is below `oldest`, if any is.

        The caller must then end the locks of `lock_fd`, which one call does for a whole batch.
        """
        buckets = self._buckets(digest)
        if self.move(digest, position, buckets):
            return True
        for start in buckets:
            held = self._words[start // 8 + WAYS : start // 8 + 2 * WAYS].tolist()
            while True:
                least = 0 if 0 in held else min(held)  # the search is faster than `min`
                if least > oldest:
                    break
                way = held.index(least)
                if self._take(lock_fd, start // 8 + way, least, digest, position):
                    return True
                held[way] = oldest + 1  # another writer was first, so try the next
        return False

    def add_if_new(self, lock_fd: int, digest: bytes, position: int) -> bool:
        """As `add`, but quicker, if the key has no place and there is an untouched one."""
        levels = self._levels
        if len(levels) != self._words[LEVELS]:
            levels = self._read_levels()
        number = int.from_bytes(digest)
        find = self._find
        free = -1
        for start, shift, mask in levels:
            start += (number >> shift & mask) * BUCKET
            if find(digest, start, start + _HASHES) >= 0:
                return False
            if free < 0:
                free = find(_UNTOUCHED, start, start + _HASHES)
        return free % 8 == 0 and self._take(lock_fd, free // 8, 0, digest, position)

    def oldest_rival(self, digest: bytes) -> int:
        """The earliest position in any of the key's buckets."""
        held = (self._words[start // 8 + WAYS :][:WAYS] for start in self._buckets(digest))
        return min(map(min, held)) - 1

    def _take(self, lock_fd: int, place: int, seen: int, digest: bytes, position: int) -> bool:
        """Give the place to this key, unless it is locked or has changed from what was `seen`."""
        words = self._words
        if not locks.try_lock(lock_fd, 8 * place) or words[place + WAYS] != seen:
            return False
        words[place + WAYS] = 0  # in case we are killed before the last step
        words[place] = int.from_bytes(digest, sys.byteorder)
        words[place + WAYS] = position + 1
        return True

    def _table(self) -> Any:
        """Each bucket's hashes, and its positions plus one."""
        stop = cache_layout.level_start(self._words[LEVELS])
        return np.asarray(self._words[cache_layout.INDEX // 8 : stop // 8]).reshape(-1, 2, WAYS)

    def positions(self, oldest: int) -> list[int]:
        """Those of all its keys, in order."""
        held = self._table()[:, 1]
        found: list[int] = (np.unique(held[held > oldest]) - 1).tolist()
        return found

    def count(self, oldest: int) -> int:
        """How many keys it has. This reads the whole index."""
        table = self._table()
        hashes = np.sort(table[:, 0][table[:, 1] > oldest])
        return hashes.size and 1 + int(np.count_nonzero(np.diff(hashes)))
