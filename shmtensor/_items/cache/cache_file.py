"""One process's use of a cache's file. Values are appended to the log, and then put in the index.

A value that is *set* always takes its key. One that was built on a miss only *fills* it: it is
dropped if the key was set, removed or cleared during the build, since it may be the older one.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from shmtensor._items import items
from shmtensor._items.cache import cache_layout, cache_sizing
from shmtensor._items.cache.cache_growth import Growth
from shmtensor._items.cache.cache_index import NOWHERE, Index
from shmtensor._items.cache.cache_layout import DROPPED, LEVELS, REMOVAL_MARKS, SET_MARKS
from shmtensor._items.cache.cache_locks import Own, WritersOpening, order_accesses
from shmtensor._items.cache.cache_log import Log
from shmtensor._items.items import Copy
from shmtensor._os import limits, locks
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.holds import Grant

_MOST_IDLE = 4  # openings that stay open for later writes
_NUM_MARKS = len(SET_MARKS)
_new_hash = hashlib.blake2b(digest_size=8).copy  # twice as fast as its constructor


class Miss(NamedTuple):
    """How a key stood before its value was built."""

    key: bytes
    digest: bytes
    mark: int  # which of the marks is the key's
    removal: int  # what its mark of removals held
    position: int


class CacheFile:
    """A mapped cache. Keys and values are only bytes here."""

    def __init__(self, grant: Grant) -> None:
        self.hold = grant.hold
        (self.handle,) = grant.handles
        fd = self.handle.fd
        with cache_sizing.Sizer(fd) as sizer:
            memory = limits.mapped(fd, cache_sizing.log_start(fd, sizer.header))
        self.header = memoryview(memory).cast("Q")
        self.index = Index(memory)
        self.growth = Growth(grant.hold, fd, self.header)
        self.log = Log(fd, self.header, self.growth)
        self._own: Own | None = None
        self._openings: WeakRegistry[WritersOpening] = WeakRegistry()
        self._idle: deque[WritersOpening] = deque(maxlen=_MOST_IDLE)
        _files.add(self)

    def _open_own(self) -> Own:
        own = Own(self.handle.fd)
        self._own = own
        return own

    def _take_opening(self) -> WritersOpening:
        """Put it back in `_idle` once it has no lock. After an exception, it closes by itself."""
        forks.notice()
        try:
            return self._idle.pop()
        except IndexError:
            pid = os.getpid()
        opening = WritersOpening(self.handle.fd)
        self._openings.add(opening)
        if pid != os.getpid():  # a signal handler forked before the hook could know of it
            opening.renew()
        return opening

    def _leave_the_parents_locks(self) -> None:
        self._own = None
        self._idle.clear()
        for opening in self._openings:  # a signal handler may have forked in the middle of a write
            opening.renew()
            if opening.filling is not None:
                self.log.divert(opening.filling)

    # Reading

    def read(self, key: bytes) -> Copy | None:
        """A copy of the key's item. This counts as a hit or a miss."""
        hashed = _new_hash()
        hashed.update(key)
        position = self.index.position(hashed.digest())
        found = None if position == NOWHERE else self.log.read(position, key)
        own = self._own or self._open_own()
        self.header[own.row + 1 if found is None else own.row] += 1
        return found

    def look(self, key: bytes) -> tuple[Copy | None, Miss]:
        """As `read`, for a caller that may go on to fill the key, and that does the counting."""
        hashed = _new_hash()
        hashed.update(key)
        digest = hashed.digest()
        mark = int.from_bytes(digest) % _NUM_MARKS
        removal = self.header[REMOVAL_MARKS[mark]]
        position = self.index.position(digest)
        found = None if position == NOWHERE else self.log.read(position, key)
        return found, tuple.__new__(Miss, (key, digest, mark, removal, position))

    def tally(self, hits: int, misses: int) -> None:
        own = self._own or self._open_own()
        self.header[own.row] += hits
        self.header[own.row + 1] += misses

    def has(self, key: bytes) -> bool:
        return self.index.position(digest_of(key)) >= self.log.oldest()

    def count(self) -> int:
        return self.index.count(self.log.oldest())

    @property
    def nbytes(self) -> int:
        """The bytes in use, of the index and of the log."""
        return cache_layout.level_start(self.header[LEVELS]) + self.log.nbytes

    # Writing

    def clear(self) -> None:
        self.growth.clear()

    def remove(self, key: bytes) -> None:
        self._remove(digest_of(key))

    def _remove(self, digest: bytes) -> None:
        self.index.move(digest, NOWHERE)
        self._mark(digest, NOWHERE, REMOVAL_MARKS, time.monotonic_ns())

    def set(self, key: bytes, item: items.Item) -> bool:
        """Returns False if the cache is too full for it."""
        opening = self._take_opening()
        is_stored = self._set(opening, key, item)
        self._idle.append(opening)
        return is_stored

    def _set(self, opening: WritersOpening, key: bytes, item: items.Item) -> bool:
        position = self.log.append(key, item, opening)
        if position == NOWHERE:
            return False
        digest = digest_of(key)
        is_final = False
        while True:
            try:
                is_added = self.index.add_if_new(opening.file.fd, digest, position)
                is_added = is_added or self._add(opening, digest, position, is_final)
            finally:
                opening.unlock()
            if is_added:
                self._mark(digest, position, SET_MARKS, position + 1)
            if is_added or is_final:
                return is_added
            is_final = not self.growth.grow_index()

    def _mark(self, digest: bytes, position: int, marks: list[int], stamp: int) -> None:
        """Call this after moving a key, since a fill may be about to write the key's place.

        If it does so before we move the key again, that undoes it. If later, it sees the new mark.
        """
        order_accesses()
        self.header[marks[int.from_bytes(digest) % _NUM_MARKS]] = stamp
        locks.fence()
        self.index.move(digest, position)

    def fill(self, misses: Sequence[Miss], values: Sequence[items.Item], since: int) -> bool:
        """Store what was built. The log ended at `since` before the build began.

        Returns False if the cache is too full for some of them.
        """
        if self._has_lost(since):
            return True
        opening = self._take_opening()
        pairs = [(miss.key, item) for miss, item in zip(misses, values, strict=True)]
        positions = self.log.append_many(pairs, opening)
        left = [each for each in zip(misses, positions, strict=True) if each[1] != NOWHERE]
        # A clear that comes after this check also takes the positions that we have now.
        if self.log.shape().floor > since:
            left = []
        left = self._index_all(opening, left, is_final=False)
        while left and self.growth.grow_index():
            left = self._index_all(opening, left, is_final=False)
        if left:
            left = self._index_all(opening, left, is_final=True)
        self._idle.append(opening)
        return not left and NOWHERE not in positions

    def _has_lost(self, since: int) -> bool:
        """Whether it was cleared since then, or may have dropped a value that was set."""
        return self.log.oldest() > since or self.header[DROPPED] > since

    def _index_all(
        self, opening: WritersOpening, stored: list[tuple[Miss, int]], *, is_final: bool
    ) -> list[tuple[Miss, int]]:
        """Index those whose keys have not changed. Returns those for which there is no place."""
        header = self.header
        index = self.index
        fd = opening.file.fd
        added = []
        left = []
        try:
            for miss, position in stored:
                _, digest, mark, removal, seen = miss
                last_set = header[SET_MARKS[mark]]
                if header[REMOVAL_MARKS[mark]] != removal:
                    continue
                if not index.add_if_new(fd, digest, position):
                    if index.position(digest) not in (seen, NOWHERE):
                        continue
                    if not self._add(opening, digest, position, is_final):
                        left.append((miss, position))
                        continue
                added.append((miss, last_set))
        finally:
            opening.unlock()
        locks.fence()
        for miss, last_set in added:
            self._give_way(miss, last_set)
        return left

    def _give_way(self, miss: Miss, last_set: int) -> None:
        """Undo a fill if the key's marks have changed, since it may have hidden a newer value."""
        key, digest, mark, removal, _ = miss
        while self.header[REMOVAL_MARKS[mark]] == removal:
            latest = self.header[SET_MARKS[mark]]
            if latest == last_set:
                return
            if self.log.read(latest - 1, key) is None:  # another key has been set since
                break
            self.index.move(digest, latest - 1)
            locks.fence()
            last_set = latest
        self._remove(digest)

    def _add(self, opening: WritersOpening, digest: bytes, position: int, is_final: bool) -> bool:
        """If the index `is_final`, a cache that evicts gives up the oldest key in the way."""
        oldest = self.log.oldest()
        if is_final and self.log.evicts:
            oldest = max(self.index.oldest_rival(digest) + 1, oldest)
            self.header[DROPPED] = max(self.header[DROPPED], oldest)
        return self.index.add(opening.file.fd, digest, position, oldest)

    def take_values_of(self, other: CacheFile) -> None:
        """Copy another cache's values, oldest first, to the keys that have none here."""
        for position in other.index.positions(other.log.oldest()):
            key = other.log.key_at(position)
            since = self.log.end()
            ours, miss = self.look(key)
            theirs = other.log.read(position, key)
            if ours is None and theirs is not None:
                self.fill([miss], [items.Item.stored(theirs)], since)


def digest_of(key: bytes) -> bytes:
    hashed = _new_hash()
    hashed.update(key)
    return hashed.digest()


_files: WeakRegistry[CacheFile] = WeakRegistry()


@forks.in_child
def _leave_all_locks_to_the_parent() -> None:
    for file in _files:
        file._leave_the_parents_locks()
