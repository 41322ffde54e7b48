"""A cache's index: from the hash of a key to the position of its value. `_wire.caches` lays it out.

A reader takes no lock. It may see a hash beside another key's position, and so must check the key
that is stored with the value. A writer locks the one place that it changes, and takes another if
that is locked, so a stopped writer holds nobody up. A key may thus be in two places, of which the
later position counts.
"""

import mmap
import sys

import numpy as np

from shmtensor._os import locks
from shmtensor._wire import caches
from shmtensor._wire.caches import BUCKET, LEVELS, WAYS

NOWHERE = -1  # a place holds a position plus one, so that an untouched one holds none


class Index:
    """A *place* is the number of a hash's word in the file. Positions below `oldest` are gone."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._find, self._words = memory.find, memoryview(memory).cast("Q")
        self._levels: list[tuple[int, int, int]] = []

    def _buckets(self, digest: bytes) -> list[int]:
        """The offset of the key's bucket in each level. The newest level comes first."""
        if len(self._levels) != (count := self._words[LEVELS]):
            starts = [caches.level_start(level) for level in range(count + 1)]
            self._levels = [
                (starts[n], 2 * n, (starts[n + 1] - starts[n]) // BUCKET - 1) for n in range(count)
            ][::-1]
        number = int.from_bytes(digest)
        return [start + (number >> shift & mask) * BUCKET for start, shift, mask in self._levels]

    def _places(self, digest: bytes) -> list[int]:
        places, find = [], self._find
        for start in self._buckets(digest):
            at, stop = start - 8, start + 8 * WAYS
            while (at := find(digest, at + 8, stop)) >= 0:
                places.append(at // 8)
        return places

    def position(self, digest: bytes) -> int:
        latest = 0
        for place in self._places(digest):
            latest = max(latest, self._words[place + WAYS])
        return latest - 1

    def remove(self, digest: bytes) -> None:
        for place in self._places(digest):
            self._words[place + WAYS] = 0

    def add(self, lock_fd: int, digest: bytes, position: int, oldest: int) -> bool:
        """Take the key's own place, or else one whose position is below `oldest`, if any is."""
        words, number = self._words, int.from_bytes(digest, sys.byteorder)
        for place in self._places(digest):
            if self._set(lock_fd, place, words[place + WAYS], number, position, is_own=True):
                return True
        for start in self._buckets(digest):
            held = words[start // 8 + WAYS : start // 8 + 2 * WAYS].tolist()
            while (least := min(held)) <= oldest:
                way = held.index(least)
                if self._set(lock_fd, start // 8 + way, least, number, position, is_own=False):
                    return True
                held[way] = oldest + 1
        return False

    def oldest_rival(self, digest: bytes) -> int:
        """The earliest position in any of the key's buckets."""
        held = (self._words[start // 8 + WAYS :][:WAYS] for start in self._buckets(digest))
        return min(map(min, held)) - 1

    def _set(
        self, lock_fd: int, place: int, seen: int, number: int, position: int, *, is_own: bool
    ) -> bool:
        words = self._words
        try:
            if not locks.try_lock(lock_fd, 8 * place):
                return False
            if is_own and words[place] == number:
                words[place + WAYS] = max(words[place + WAYS], position + 1)
                return True
            if is_own or words[place + WAYS] != seen:
                return False
            words[place + WAYS] = 0  # in case we are killed before the last step
            words[place] = number
            words[place + WAYS] = position + 1
            return True
        finally:
            locks.unlock(lock_fd, 8 * place)

    def count(self, oldest: int) -> int:
        """How many keys it has. This reads the whole index."""
        stop = caches.level_start(self._words[LEVELS])
        table = np.asarray(self._words[caches.INDEX // 8 : stop // 8]).reshape(-1, 2, WAYS)
        hashes = np.sort(table[:, 0][table[:, 1] > oldest])
        return hashes.size and 1 + int(np.count_nonzero(np.diff(hashes)))
